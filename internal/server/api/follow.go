package api

import (
	"bytes"
	"sync"
	"sync/atomic"

	"google.golang.org/grpc/peer"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
)

// firstMadeUpPosition is beyond every true position.
const firstMadeUpPosition = 1 << 32

func (s *registryService) FollowSteps(req *pb.FollowStepsRequest, stream pb.Registry_FollowStepsServer) error {
	ctx := stream.Context()
	if !s.followers.TryAcquire(1) {
		s.overloads.Inc()
		return fault.Overloaded("followers")
	}
	defer s.followers.Release(1)
	c, err := s.catalog.Fresh(ctx)
	if err != nil {
		return err
	}
	position, history := req.GetAfter(), req.GetHistory()
	var addr string
	if p, ok := peer.FromContext(ctx); ok {
		addr = p.Addr.String()
	}
	// offset is added to the positions that are sent.
	var offset uint64
	if len(history) == 0 && (position >= firstMadeUpPosition || s.lost.has(follower{addr, position})) {
		// A release 1 client will not follow from 0 when told to, and ignores positions up to
		// its own. So send it every revision under higher, made-up positions. It skips those
		// that it has, and stays wrong only about numbers that were used again after the restore.
		s.log.Warn("a client of an earlier release holds agreements from before a restore; restart it", "client", addr)
		position, offset = 0, max(position, firstMadeUpPosition)
	}
	for known := uint64(len(c.Log)); ; c = s.catalog.Latest() {
		if position > uint64(len(c.Log)) || len(history) > 0 && !bytes.Equal(history, c.Histories[position][:]) {
			if len(req.GetHistory()) == 0 {
				s.lost.add(follower{addr, position + offset})
			}
			return rpcerr.New(pb.Reason_REASON_OUTDATED, "position %d is from another database, or from before a restore: follow from 0", position+offset)
		}
		page := limits.FitPage(c.Log[position:], limits.AgreementsPage)
		position += uint64(len(page))
		history = c.Histories[position][:]
		known = min(known, uint64(len(c.Log)))
		if err := stream.Send(&pb.FollowStepsResponse{Agreements: page, Position: position + offset, CaughtUp: position >= known, History: history}); err != nil {
			return err
		}
		if position < uint64(len(c.Log)) {
			continue
		}
		select {
		case <-c.Outdated:
		case <-s.running.Done():
			return fault.ErrStopping
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

type follower struct {
	addr     string
	position uint64
}

const maxLostFollowers = 4096

// lostFollowers are those that sent no history, as release 1 does not, and were told
// to follow from 0. To stay bounded, the set is emptied after every maxLostFollowers.
type lostFollowers struct {
	set   sync.Map
	added atomic.Uint64
}

func (l *lostFollowers) add(f follower) {
	if l.added.Add(1)%maxLostFollowers == 0 {
		l.set.Clear()
	}
	l.set.Store(f, true)
}

func (l *lostFollowers) has(f follower) bool {
	_, ok := l.set.Load(f)
	return ok
}
