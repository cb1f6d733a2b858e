package enum_test

import (
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

func TestValueIsSpeltWithoutItsPrefixAndReadBack(t *testing.T) {
	kind := pb.VerdictKind_VERDICT_KIND_NOT_APPLIED
	if name, word := enum.Name(kind), enum.Word(kind); name != "NOT_APPLIED" || word != "not_applied" {
		t.Errorf("got %s and %s", name, word)
	}
	reasons := enum.Values[pb.Reason]()
	if len(reasons) != len(pb.Reason_name)-1 || slices.Contains(reasons, 0) {
		t.Errorf("the reasons are %v", reasons)
	}
	for _, reason := range reasons {
		if got := enum.Named[pb.Reason](enum.Name(reason)); got != reason || !enum.Known(reason) {
			t.Errorf("%v reads back as %v; known: %t", reason, got, enum.Known(reason))
		}
	}
}

func TestUnspecifiedAndNewerValuesAreNotKnown(t *testing.T) {
	newer := pb.State(99)
	if enum.Known(newer) || enum.Known(pb.State_STATE_UNSPECIFIED) {
		t.Error("a value that names no state is known")
	}
	if word, named := enum.Word(newer), enum.Named[pb.State]("PAUSED"); word != "99" || named != pb.State_STATE_UNSPECIFIED {
		t.Errorf("got %q and %v", word, named)
	}
}

func TestEveryEnumOfTheAPIStartsWithItsUnspecifiedValue(t *testing.T) {
	protoregistry.GlobalTypes.RangeEnums(func(e protoreflect.EnumType) bool {
		first := string(e.Descriptor().Values().Get(0).FullName())
		if strings.HasPrefix(first, "retryledger.") && !strings.HasSuffix(first, "_UNSPECIFIED") {
			t.Errorf("an enum starts with %s", first)
		}
		return true
	})
}
