package protocol

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// revisionOf reads "sender receiver route", followed by any flags.
func revisionOf(text string) *pb.Agreement {
	words := strings.Fields(text)
	has := func(flag string) bool { return slices.Contains(words[3:], flag) }
	a := &pb.Agreement{
		Sender: words[0], Receiver: words[1], Binding: &pb.Agreement_Http{Http: words[2]},
		External: has("external"), Retired: has("retired") || has("unguarded"), Unguarded: has("unguarded"),
	}
	if has("observed") {
		a.Mode = pb.Mode_MODE_OBSERVE
	}
	if has("via-b") {
		a.Passive = []string{"b"}
	}
	return a
}

func TestBindingsSayWhatIsStillGuarded(t *testing.T) {
	for name, c := range map[string]struct{ history, want string }{
		"other fields changed":      {"a b /1, a b /1", "a b /1"},
		"moved twice":               {"a b /1, a b /2, a b /3", "a b /3, a b /2, a b /1"},
		"moved back":                {"a b /1, a b /2, a b /1", "a b /1, a b /2"},
		"renamed and moved":         {"a b /1, a c /2", "a c /2, a b /2, a c /1, a b /1"},
		"sender renamed":            {"a b /1, c b /1", "c b /1, a b /1"},
		"anyone is no name":         {"* b /1, a b /1", "a b /1"},
		"only observed":             {"a b /1 observed, a b /2", "a b /2"},
		"observed now":              {"a b /1, a b /2 observed", "a b /2, a b /1"},
		"external now":              {"a b /1, a b /2 external", "a b /2"},
		"external then":             {"a b /1 external, a b /2", "a b /2"},
		"external all along":        {"a b /1 external, a b /2 external", "a b /2, a b /1"},
		"retired":                   {"a b /1, a b /2, a b /2 retired", "a b /2, a b /1"},
		"unguarded":                 {"a b /1, a b /2, a b /2 unguarded", ""},
		"registered after that":     {"a b /1, a b /1 unguarded, a b /2, a b /3", "a b /3, a b /2"},
		"the receiver is now a hop": {"a b /1, a c /1 via-b", "a c /1"},
		"the receiver now sends":    {"a b /1, b c /1", "b c /1, a c /1"},
		"a service was split":       {"a a /1, a b /1", "a b /1, a a /1"},
	} {
		var revisions []*pb.Agreement
		for text := range strings.SplitSeq(c.history, ",") {
			revisions = append(revisions, revisionOf(text))
		}
		var got []string
		for i, b := range Bindings(revisions) {
			got = append(got, fmt.Sprint(b.Sender, " ", b.Receiver, " ", b.HTTP))
			if b.Former != (i > 0) || b.Agreement != revisions[len(revisions)-1] {
				t.Errorf("%s: binding %d is %+v", name, i, b)
			}
		}
		if got := strings.Join(got, ", "); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

func TestPrecedence(t *testing.T) {
	var order []Binding
	for _, standing := range []string{"", "former", "retired"} {
		for _, text := range []string{"* b /1", "a b /1", "* b /1 observed", "a b /1 observed"} {
			order = append(order, Binding{Agreement: revisionOf(text + " " + standing), Former: standing == "former"})
		}
	}
	for i := 1; i < len(order); i++ {
		if Precedence(order[i-1], order[i]) >= 0 {
			t.Errorf("%+v does not come before %+v", order[i-1], order[i])
		}
	}
}
