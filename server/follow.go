package server

import (
	"bytes"
	"context"
	"sync"

	"google.golang.org/grpc/peer"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// firstMadeUp is beyond every true position.
const firstMadeUp = 1 << 32

var errFollowersFull = overloaded("followers")

func (s registryService) FollowSteps(req *pb.FollowStepsRequest, stream pb.Registry_FollowStepsServer) error {
	ctx := stream.Context()
	select {
	case s.followers <- struct{}{}:
		defer func() { <-s.followers }()
	default:
		s.metrics.overloads.Inc()
		return errFollowersFull
	}
	if err := s.refreshAgreements(ctx); err != nil {
		return err
	}
	c, position, history := s.agreements.now(), req.GetAfter(), req.GetHistory()
	// offset is added to the positions that are sent.
	var offset uint64
	if len(history) == 0 && (position >= firstMadeUp || s.agreements.lost.has(ctx, position)) {
		// A follower of the first release never starts again, and ignores any position
		// up to its own. It skips the revisions that it has, so it can be sent them all.
		// That leaves it wrong only about those whose numbers were used again.
		s.log.Warn("a client of an earlier release holds agreements from before a restore; restart it", "client", followerAt(ctx, position).addr)
		position, offset = 0, max(position, firstMadeUp)
	}
	for known := uint64(len(c.log)); ; c = s.agreements.now() {
		if !c.continues(position, history) {
			if len(req.GetHistory()) == 0 {
				s.agreements.lost.add(ctx, position+offset, s.limits.followers)
			}
			return rpcerr.New(pb.Reason_REASON_OUTDATED, "position %d is from another database, or from before a restore: follow from 0", position+offset)
		}
		page := fitPage(c.log[position:], maxAgreementsPage)
		position += uint64(len(page))
		history = c.histories[position][:]
		known = min(known, uint64(len(c.log)))
		if err := stream.Send(&pb.FollowStepsResponse{Agreements: page, Position: position + offset, CaughtUp: position >= known, History: history}); err != nil {
			return err
		}
		if position < uint64(len(c.log)) {
			continue
		}
		select {
		case <-c.outdated:
		case <-s.running.Done():
			return errStopping
		case <-ctx.Done():
			return gone(ctx)
		}
	}
}

// continues reports whether c has the position, and the history up to it if that is given.
func (c *catalog) continues(position uint64, history []byte) bool {
	return position <= uint64(len(c.log)) && (len(history) == 0 || bytes.Equal(history, c.histories[position][:]))
}

// lostFollowers holds those that sent no history, and were told to follow from 0.
type lostFollowers struct {
	mu   sync.Mutex
	told map[follower]bool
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

func (l *lostFollowers) add(ctx context.Context, position uint64, limit int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.told == nil || len(l.told) >= limit {
		l.told = map[follower]bool{}
	}
	l.told[followerAt(ctx, position)] = true
}

func (l *lostFollowers) has(ctx context.Context, position uint64) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.told[followerAt(ctx, position)]
}
