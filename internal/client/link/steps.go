package link

import (
	"crypto/sha256"
	"maps"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// Steps is every revision of every step, as of one moment. It never changes.
type Steps struct {
	// loaded is false until the ledger has answered.
	loaded bool
	// replaced is closed when the link has newer steps.
	replaced chan struct{}
	position uint64
	// history is the ledger's digest of the revisions up to position.
	history   [sha256.Size]byte
	revisions map[string][]*pb.Agreement
	// forgotten holds the steps that the ledger lacks: those that a restore lost, and those known only
	// from a file. They still bind their calls, which are refused, as they would otherwise run unguarded.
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
	if list := s.Revisions(step); len(list) > 0 {
		return list[len(list)-1]
	}
	return nil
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
	if list := s.Revisions(step); revision >= 1 && int64(revision) <= int64(len(list)) && protocol.Registered(list[0]) {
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

// Loaded reports whether the ledger has answered. Until then every step is from a file.
func (s *Steps) Loaded() bool { return s.loaded }

// Replaced is closed once the link has newer steps than these.
func (s *Steps) Replaced() <-chan struct{} { return s.replaced }

// fromFile is what is known before the ledger has answered.
func fromFile(agreements []*pb.Agreement) *Steps {
	s := &Steps{forgotten: map[string][]*pb.Agreement{}}
	for _, a := range agreements {
		s.forgotten[a.GetStep()], s.names = []*pb.Agreement{a}, append(s.names, a.GetStep())
	}
	return s.index()
}

func (s *Steps) with(news *pb.FollowStepsResponse) *Steps {
	next := &Steps{
		loaded:    true,
		position:  news.GetPosition(),
		history:   [sha256.Size]byte(news.GetHistory()),
		forgotten: s.forgotten,
		revisions: make(map[string][]*pb.Agreement, len(s.revisions)),
		names:     slices.Clone(s.names),
	}
	maps.Copy(next.revisions, s.revisions)
	for _, a := range news.GetAgreements() {
		if known := next.revisions[a.GetStep()]; int(a.GetRevision()) == len(known)+1 {
			if len(known) == 0 {
				if next.forgotten[a.GetStep()] != nil {
					// The order breaks ties between bindings, so it must be the ledger's.
					next.names = slices.DeleteFunc(next.names, func(name string) bool { return name == a.GetStep() })
				}
				next.names = append(next.names, a.GetStep())
			}
			next.revisions[a.GetStep()] = append(slices.Clip(known), a)
		}
	}
	return next.index()
}

// index completes steps that have their revisions and names.
func (s *Steps) index() *Steps {
	s.replaced, s.byMethod, s.idHeaders = make(chan struct{}), map[string][]protocol.Binding{}, []string{protocol.DefaultIDHeader}
	var forgotten []protocol.Binding
	for _, step := range slices.Backward(s.names) {
		a := s.Current(step)
		s.current = append(s.current, a)
		if header := protocol.IDHeader(a); !slices.Contains(s.idHeaders, header) {
			s.idHeaders = append(s.idHeaders, header)
		}
		if revisions := s.revisions[step]; len(revisions) > 0 {
			s.bindings = append(s.bindings, protocol.Bindings(revisions)...)
		} else {
			forgotten = append(forgotten, protocol.Bindings(s.forgotten[step])...)
		}
	}
	slices.SortStableFunc(s.bindings, protocol.Precedence)
	slices.SortStableFunc(forgotten, protocol.Precedence)
	s.bindings = append(s.bindings, forgotten...)
	for _, b := range s.bindings {
		if b.GRPC != "" {
			s.byMethod[b.GRPC] = append(s.byMethod[b.GRPC], b)
		}
	}
	return s
}

// restarted is the position 0 of a ledger that no longer has the history of s.
func (s *Steps) restarted() *Steps {
	forgotten := map[string][]*pb.Agreement{}
	maps.Copy(forgotten, s.forgotten)
	maps.Copy(forgotten, s.revisions)
	return &Steps{forgotten: forgotten, names: s.names}
}
