package link

import (
	"context"
	"maps"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Steps is every revision of every step, as of one moment. It never changes.
type Steps struct {
	position  uint64
	revisions map[string][]*pb.Agreement
	current   []*pb.Agreement
	byMethod  map[string][]*pb.Agreement
}

// Current is the step's newest revision, or nil.
func (s *Steps) Current(step string) *pb.Agreement {
	return s.Revision(step, uint32(len(s.revisions[step])))
}

// Revision is one revision of the step, or nil.
func (s *Steps) Revision(step string, revision uint32) *pb.Agreement {
	if list := s.revisions[step]; revision >= 1 && int64(revision) <= int64(len(list)) {
		return list[revision-1]
	}
	return nil
}

// All is the newest revision of each step, the retired ones last. A retired
// step still binds its calls, as they would otherwise run unguarded.
func (s *Steps) All() []*pb.Agreement { return s.current }

// Method is the part of All that is bound to a gRPC method.
func (s *Steps) Method(method string) []*pb.Agreement { return s.byMethod[method] }

func (s *Steps) with(news *pb.FollowStepsResponse) *Steps {
	next := &Steps{
		position:  news.GetPosition(),
		revisions: make(map[string][]*pb.Agreement, len(s.revisions)),
		byMethod:  map[string][]*pb.Agreement{},
	}
	maps.Copy(next.revisions, s.revisions)
	for _, a := range news.GetAgreements() {
		if known := next.revisions[a.GetStep()]; int(a.GetRevision()) == len(known)+1 {
			next.revisions[a.GetStep()] = append(slices.Clip(known), a)
		}
	}
	var retired []*pb.Agreement
	for _, step := range slices.Sorted(maps.Keys(next.revisions)) {
		if a := next.Current(step); a.GetRetired() {
			retired = append(retired, a)
		} else {
			next.current = append(next.current, a)
		}
	}
	next.current = append(next.current, retired...)
	for _, a := range next.current {
		if method := a.GetGrpc(); method != "" {
			next.byMethod[method] = append(next.byMethod[method], a)
		}
	}
	return next
}

// Steps is what the link knows of the agreements now.
func (l *Link) Steps() *Steps { return l.steps.Load() }

// Refresh catches up with the ledger's agreements.
func (l *Link) Refresh(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return l.read(ctx, true)
}

func (l *Link) follow() {
	for {
		// Why the stream broke does not matter: the last agreements stand meanwhile,
		// and the ledger corrects a stale one.
		_ = l.read(l.life, false)
		if !Sleep(l.life, jitter(longestPause)) {
			return
		}
	}
}

func (l *Link) read(ctx context.Context, once bool) error {
	stream, err := l.registry.FollowSteps(ctx, &pb.FollowStepsRequest{After: l.Steps().position})
	if err != nil {
		return err
	}
	for {
		news, err := stream.Recv()
		if err != nil {
			return err
		}
		l.stepsMu.Lock()
		if steps := l.Steps(); news.GetPosition() > steps.position {
			l.steps.Store(steps.with(news))
		}
		l.stepsMu.Unlock()
		if once && news.GetCaughtUp() {
			return nil
		}
	}
}
