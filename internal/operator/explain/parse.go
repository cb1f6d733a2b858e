package explain

import (
	"fmt"
	"strings"

	"github.com/dustin/go-humanize/english"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// ParseReference reads NAME=VALUE, VALUE, or =VALUE for a value that itself
// looks like NAME=VALUE. The padding of base64 does not make a name. It is nil for "".
func ParseReference(text string) *pb.Reference {
	name, value, _ := strings.Cut(text, "=")
	switch named := (&pb.Reference{Name: name, Value: value}); {
	case text == "":
		return nil
	case strings.Trim(value, "=") != "" && (name == "" || ident.CheckReference(named) == nil):
		return named
	}
	return &pb.Reference{Value: text}
}

// ParseState reads a state's name, in any case and with any separator.
func ParseState(text string) (pb.State, error) { return parse(text, "state", enum.Word[pb.State]) }

// ParseFinding reads the name of a kind of finding, as loosely as [ParseState].
func ParseFinding(text string) (pb.FindingKind, error) {
	return parse(text, "finding", enum.Word[pb.FindingKind])
}

// ParseVerdict reads the name of a kind of verdict, as loosely as [ParseState].
func ParseVerdict(text string) (pb.VerdictKind, error) {
	if enum.Normalize(text) == "canceled" {
		return pb.VerdictKind_VERDICT_KIND_CANCELLED, nil
	}
	return parse(text, "verdict", Verdict)
}

func parse[E enum.Enum](text, what string, name func(E) string) (E, error) {
	var names []string
	for _, value := range enum.Values[E]() {
		if word := enum.Normalize(text); word == enum.Normalize(name(value)) || word == enum.Normalize(value.String()) {
			return value, nil
		}
		names = append(names, name(value))
	}
	return 0, fmt.Errorf("%.40q is not a %s: use %s", text, what, english.WordSeries(names, "or"))
}
