package api

import (
	"bytes"
	"context"
	"sync"

	"google.golang.org/grpc/peer"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
)

// firstMadeUp is beyond every true position.
const firstMadeUp = 1 << 32

var errFollowersFull = fault.Overloaded("followers")

func (s *registryService) FollowSteps(req *pb.FollowStepsRequest, stream pb.Registry_FollowStepsServer) error {
	ctx := stream.Context()
	if !s.followers.TryAcquire(1) {
		s.overloads.Inc()
		return errFollowersFull
	}
	defer s.followers.Release(1)
	c, err := s.catalog.Fresh(ctx)
	if err != nil {
		return err
	}
	position, history := req.GetAfter(), req.GetHistory()
	// offset is added to the positions that are sent.
	var offset uint64
	if len(history) == 0 && (position >= firstMadeUp || s.lost.has(ctx, position)) {
		// A follower of the first release never starts again, and ignores any position
		// up to its own. It skips the revisions that it has, so it can be sent them all.
		// That leaves it wrong only about those whose numbers were used again.
		s.log.Warn("a client of an earlier release holds agreements from before a restore; restart it", "client", followerAt(ctx, position).addr)
		position, offset = 0, max(position, firstMadeUp)
	}
	for known := uint64(len(c.Log)); ; c = s.catalog.Now() {
		if position > uint64(len(c.Log)) || len(history) > 0 && !bytes.Equal(history, c.Histories[position][:]) {
			if len(req.GetHistory()) == 0 {
				s.lost.add(ctx, position+offset)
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

// lostFollowers holds those that sent no history, and were told to follow from 0.
type lostFollowers struct {
	limit int
	mu    sync.Mutex
	told  map[follower]bool
}

type follower struct {
	addr     string
	position uint64
}

func followerAt(ctx context.Context, position uint64) follower {
	f := follower{position: position}
	if p, ok := peer.FromContext(ctx); ok {
		f.addr = p.Addr.String()
	}
	return f
}

func (l *lostFollowers) add(ctx context.Context, position uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.told == nil || len(l.told) >= l.limit {
		l.told = map[follower]bool{}
	}
	l.told[followerAt(ctx, position)] = true
}

func (l *lostFollowers) has(ctx context.Context, position uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.told[followerAt(ctx, position)]
}
