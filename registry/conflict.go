package registry

import (
	"fmt"
	"net/http"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// Conflicts returns Problems if a call could belong to two of the steps: one
// sender has the same gRPC method twice, or two HTTP patterns that overlap with
// neither more specific. Where the sender is Anyone, each receiver's steps are
// compared. It expects normalized agreements, skips retired ones, and blames
// the later of two.
func Conflicts(current []*pb.Agreement) error {
	if problems := conflicts(current); len(problems) > 0 {
		return problems
	}
	return nil
}

func conflicts(current []*pb.Agreement) Problems {
	var problems Problems
	groups := map[string]*bindings{}
	for _, a := range current {
		if a.GetRetired() {
			continue
		}
		party := "sender " + a.GetSender()
		if protocol.FromAnyone(a) {
			party = `sender "*" and receiver ` + a.GetReceiver()
		}
		if groups[party] == nil {
			groups[party] = &bindings{methods: map[string]*pb.Agreement{}, mux: http.NewServeMux()}
		}
		rival := groups[party].add(a)
		switch {
		case rival == nil:
		case a.GetGrpc() != "":
			problems = append(problems, Problem{Step: a.GetStep(), Field: "grpc", Message: fmt.Sprintf(
				"grpc %s is already bound for %s, by step %s; a call can belong to only one step",
				a.GetGrpc(), party, rival.GetStep())})
		default:
			problems = append(problems, Problem{Step: a.GetStep(), Field: "http", Message: fmt.Sprintf(
				"http %q overlaps %q, which step %s binds for %s; make one more specific than the other",
				a.GetHttp(), rival.GetHttp(), rival.GetStep(), party)})
		}
	}
	return problems
}

// bindings are the calls that one party has to tell apart.
type bindings struct {
	methods map[string]*pb.Agreement
	mux     *http.ServeMux
	routed  []*pb.Agreement
}

// add binds a's calls, or returns the step that has them already.
func (b *bindings) add(a *pb.Agreement) *pb.Agreement {
	if method := a.GetGrpc(); method != "" {
		if rival := b.methods[method]; rival != nil {
			return rival
		}
		b.methods[method] = a
	}
	if a.GetHttp() == "" {
		return nil
	}
	if handle(b.mux, a.GetHttp()) == nil {
		b.routed = append(b.routed, a)
		return nil
	}
	for _, rival := range b.routed {
		pair := http.NewServeMux()
		if handle(pair, a.GetHttp()) == nil && handle(pair, rival.GetHttp()) != nil {
			return rival
		}
	}
	return nil
}
