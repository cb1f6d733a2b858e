package link

import (
	"context"
	"crypto/sha256"
	"errors"
	"maps"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// Steps is every revision of every step, as of one moment. It never changes.
type Steps struct {
	position uint64
	// history is the ledger's digest of the revisions up to position.
	history   [sha256.Size]byte
	revisions map[string][]*pb.Agreement
	// forgotten holds the steps that a restored ledger lacks. They still bind their
	// calls, which the ledger then refuses, as those would otherwise run unguarded.
	forgotten map[string][]*pb.Agreement
	// names is every step, in the order in which they were first registered.
	names     []string
	current   []*pb.Agreement
	bindings  []protocol.Binding
	byMethod  map[string][]protocol.Binding
	idHeaders []string
}

// Current is the step's newest revision, or nil.
func (s *Steps) Current(step string) *pb.Agreement {
	return s.Revision(step, uint32(len(s.Revisions(step))))
}

// Revisions is all of the step's, oldest first.
func (s *Steps) Revisions(step string) []*pb.Agreement {
	if list := s.revisions[step]; len(list) > 0 {
		return list
	}
	return s.forgotten[step]
}

// Revision is one revision of the step, or nil.
func (s *Steps) Revision(step string, revision uint32) *pb.Agreement {
	if list := s.Revisions(step); revision >= 1 && int64(revision) <= int64(len(list)) {
		return list[revision-1]
	}
	return nil
}

// All is the newest revision of each step, the retired ones included.
func (s *Steps) All() []*pb.Agreement { return s.current }

// Bindings is all that the steps guard, by [protocol.Precedence], and then the newest step first.
func (s *Steps) Bindings() []protocol.Binding { return s.bindings }

// Method is the part of Bindings that is on a gRPC method.
func (s *Steps) Method(method string) []protocol.Binding { return s.byMethod[method] }

// IDHeaders is every header in which some step has its key.
func (s *Steps) IDHeaders() []string { return s.idHeaders }

func (s *Steps) with(news *pb.FollowStepsResponse) *Steps {
	next := &Steps{
		position:  news.GetPosition(),
		history:   [sha256.Size]byte(news.GetHistory()),
		forgotten: s.forgotten,
		revisions: make(map[string][]*pb.Agreement, len(s.revisions)),
		names:     slices.Clip(s.names),
		byMethod:  map[string][]protocol.Binding{},
		idHeaders: []string{protocol.DefaultIDHeader},
	}
	maps.Copy(next.revisions, s.revisions)
	for _, a := range news.GetAgreements() {
		if known := next.revisions[a.GetStep()]; int(a.GetRevision()) == len(known)+1 {
			if len(next.Revisions(a.GetStep())) == 0 {
				next.names = append(next.names, a.GetStep())
			}
			next.revisions[a.GetStep()] = append(slices.Clip(known), a)
		}
	}
	var forgotten []protocol.Binding
	for _, step := range slices.Backward(next.names) {
		a := next.Current(step)
		next.current = append(next.current, a)
		if header := protocol.IDHeader(a); !slices.Contains(next.idHeaders, header) {
			next.idHeaders = append(next.idHeaders, header)
		}
		if revisions := next.revisions[step]; len(revisions) > 0 {
			next.bindings = append(next.bindings, protocol.Bindings(revisions)...)
		} else {
			forgotten = append(forgotten, protocol.Bindings(next.forgotten[step])...)
		}
	}
	slices.SortStableFunc(next.bindings, protocol.Precedence)
	next.bindings = append(next.bindings, forgotten...)
	for _, b := range next.bindings {
		if b.GRPC != "" {
			next.byMethod[b.GRPC] = append(next.byMethod[b.GRPC], b)
		}
	}
	return next
}

// restarted is the position 0 of a ledger that no longer has the history of s.
func (s *Steps) restarted() *Steps {
	forgotten := map[string][]*pb.Agreement{}
	maps.Copy(forgotten, s.forgotten)
	maps.Copy(forgotten, s.revisions)
	return &Steps{forgotten: forgotten, names: s.names}
}

// Steps is what the link knows of the agreements now.
func (l *Link) Steps() *Steps { return l.steps.Load() }

// Refresh catches up with the ledger's agreements.
func (l *Link) Refresh(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return l.read(ctx, true)
}

// Refused is the ledger's refusal of the token, or nil. While it stands the
// agreements cannot be followed, so an observed step may be enforced by now.
func (l *Link) Refused() error {
	if err := l.refusal.Load(); err != nil {
		return *err
	}
	return nil
}

func (l *Link) follow() {
	for {
		// After any other error the last agreements stand, and the ledger corrects a stale one.
		if err := l.read(l.life, false); status.Code(err) == codes.Unauthenticated && l.refusal.Swap(&err) == nil {
			l.log.Error("the ledger refuses this service's access token, so guarded requests are refused, observed ones too", "error", err)
		}
		if !Pause(l.life) {
			return
		}
	}
}

var (
	errOldServer = status.Error(codes.FailedPrecondition, "the ledger's server is of an earlier release than this client, "+
		"and lacks rules that the client relies on: upgrade every server first")
	errOvertaken = errors.New("another reader has changed the agreements")
)

func (l *Link) read(ctx context.Context, once bool) error {
	for {
		known := l.Steps()
		err := l.readFrom(ctx, known, known, once)
		if rpcerr.Reason(err) == pb.Reason_REASON_OUTDATED {
			known = l.Steps()
			err = l.readFrom(ctx, known, known.restarted(), once)
		}
		if !errors.Is(err, errOvertaken) {
			return err
		}
	}
}

// readFrom extends steps, and puts the result in the place of known. Two readers
// may be on different databases, so neither builds on what the other has read.
func (l *Link) readFrom(ctx context.Context, known, steps *Steps, once bool) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := l.registry.FollowSteps(ctx, &pb.FollowStepsRequest{After: steps.position, History: steps.history[:]})
	if err != nil {
		return err
	}
	for {
		news, err := stream.Recv()
		if err != nil {
			return err
		}
		if len(news.GetHistory()) != sha256.Size {
			return errOldServer
		}
		if steps != known || news.GetPosition() > steps.position {
			steps = steps.with(news)
		}
		if !news.GetCaughtUp() {
			continue
		}
		if !l.steps.CompareAndSwap(known, steps) {
			current := l.Steps()
			if current.history != steps.history {
				return errOvertaken
			}
			steps = current
		}
		if known = steps; once {
			return nil
		}
		if l.refusal.Swap(nil) != nil {
			l.log.Info("the ledger accepts this service's access token again")
		}
	}
}
