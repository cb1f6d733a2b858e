package fingerprint_test

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/fieldmaskpb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
)

func TestMapOrderDoesNotMatterEvenInsideAny(t *testing.T) {
	t.Parallel()
	var entries [][]byte
	for i := range 20 {
		entries = append(entries, marshal(t, &structpb.Struct{Fields: map[string]*structpb.Value{fmt.Sprint(i): structpb.NewNumberValue(float64(i))}}))
	}
	r := rand.New(rand.NewPCG(1, 1))
	plain, packed := map[string]bool{}, map[string]bool{}
	for range 100 {
		r.Shuffle(len(entries), func(i, j int) { entries[i], entries[j] = entries[j], entries[i] })
		wire, m := slices.Concat(entries...), &structpb.Struct{}
		must(t, proto.Unmarshal(wire, m))
		plain[sum(m)] = true
		packed[sum(&anypb.Any{TypeUrl: "type.googleapis.com/google.protobuf.Struct", Value: wire})] = true
	}
	if len(plain) != 1 || len(packed) != 1 {
		t.Errorf("got %d digests, and %d inside an Any; want 1 of each", len(plain), len(packed))
	}
}

func TestDigestsAreEqualExactlyWhenMessagesAre(t *testing.T) {
	t.Parallel()
	r := rand.New(rand.NewPCG(2, 2))
	byDigest, byWire := map[string]string{}, map[string]string{}
	const count = 3000
	for i := range count {
		m := fill(r, empty(t, request), 2+i%30).Interface()
		wire, digest := string(marshal(t, m)), sum(m)
		if other, ok := byDigest[digest]; ok && other != wire {
			t.Fatalf("%x and %x have one digest", wire, other)
		}
		if other, ok := byWire[wire]; ok && other != digest || sum(decode(t, request, []byte(wire))) != digest {
			t.Fatalf("%x has two digests", wire)
		}
		byDigest[digest], byWire[wire] = wire, digest
	}
	if len(byWire) < count/2 || len(byWire) == count {
		t.Errorf("%d of %d messages were distinct, which leaves one side untested", len(byWire), count)
	}
}

// The library's deterministic output is the canonical form, but for writing a oneof last.
func TestEveryKindIsWrittenAsTheWireFormatHasIt(t *testing.T) {
	t.Parallel()
	r := rand.New(rand.NewPCG(3, 3))
	for _, name := range []string{request, legacy} {
		fields := empty(t, name).Descriptor().Fields()
		for i := range 50 * fields.Len() {
			m, field := empty(t, name), fields.Get(i%fields.Len())
			if full := fill(r, empty(t, name), 1); full.Has(field) {
				m.Set(field, full.Get(field))
			}
			clearOneofsBelow(m)
			if want := fingerprint.Hash("grpc", method, string(marshal(t, m))); sum(m) != string(want) {
				t.Fatalf("%s is not hashed as %x", m, marshal(t, m))
			}
		}
	}
}

func clearOneofsBelow(m protoreflect.Message) {
	visit := func(v protoreflect.Value) {
		if inner, ok := v.Interface().(protoreflect.Message); ok {
			if choice := inner.Descriptor().Oneofs().ByName("choice"); choice != nil && inner.WhichOneof(choice) != nil {
				inner.Clear(inner.WhichOneof(choice))
			}
			clearOneofsBelow(inner)
		}
	}
	for field, v := range m.Range {
		switch {
		case field.IsMap():
			for _, entry := range v.Map().Range {
				visit(entry)
			}
		case field.IsList():
			for i := range v.List().Len() {
				visit(v.List().Get(i))
			}
		default:
			visit(v)
		}
	}
}

func TestBuildThatLacksFieldsAgreesWithOneThatHasThem(t *testing.T) {
	t.Parallel()
	r := rand.New(rand.NewPCG(4, 4))
	for range 300 {
		m := fill(r, empty(t, request), 2)
		// Unknown fields are hashed as they came, so they must have come in canonical form.
		clearOneofsBelow(m)
		wire := marshal(t, m.Interface())
		if sum(decode(t, older, wire)) != sum(m.Interface()) {
			t.Fatalf("the builds disagree on %x", wire)
		}
	}
}

func TestWhatASenderWritesIsOneRequestUnderEverySchema(t *testing.T) {
	t.Parallel()
	r := rand.New(rand.NewPCG(5, 5))
	fields := empty(t, request).Descriptor().Fields()
	for range 300 {
		m := fill(r, empty(t, request), 2)
		m.Set(fields.ByName("double"), oneOf(r, math.NaN(), 1))
		m.Set(fields.ByName("float"), oneOf(r, math.Float32frombits(0xffc00001), 1))
		// The library writes a oneof last, so what this Any holds is often out of order.
		holder := m.Mutable(fields.ByName("any")).Message()
		holder.Set(holder.Descriptor().Fields().ByName("type_url"), protoreflect.ValueOfString(request))
		holder.Set(holder.Descriptor().Fields().ByName("value"), protoreflect.ValueOfBytes(marshal(t, fill(r, empty(t, request), 2).Interface())))

		wire := fingerprint.Wire(m.Interface())
		newer, old := decode(t, request, wire), decode(t, older, wire)
		if !bytes.Equal(marshal(t, newer), marshal(t, m.Interface())) {
			t.Fatalf("%x is not the message %v", wire, m)
		}
		if !same(digestOf(newer), digestOf(old)) || !same(digestOf(newer, "int64"), digestOf(old, "int64")) {
			t.Fatalf("the builds disagree on %x", wire)
		}
	}
}

func TestUnknownFieldIsNeverGuessedToBeAMapOrANaN(t *testing.T) {
	t.Parallel()
	for _, pair := range [][2]string{
		{`sfixed64: -1`, `sfixed64: -2`},
		{`sfixed32: -1`, `sfixed32: -2`},
		{`children {int32: 1 int64: 5} children {int32: 2 int64: 6}`, `children {int32: 2 int64: 6} children {int32: 1 int64: 5}`},
	} {
		a, b := decode(t, older, marshal(t, parse(t, request, pair[0]))), decode(t, older, marshal(t, parse(t, request, pair[1])))
		if same(digestOf(a), digestOf(b)) {
			t.Errorf("%q is taken for %q", pair[0], pair[1])
		}
	}
}

func TestBuildThatLacksAnIgnoredFieldStillKnowsAnUnchangedRequest(t *testing.T) {
	t.Parallel()
	m := parse(t, request, `int64: 1 uint64: 1700000000`)
	if !same(digestOf(m, "uint64"), digestOf(decode(t, older, marshal(t, m)), "uint64")) {
		t.Error("the builds disagree")
	}
}

func TestSendingKeepsTheLastWordOfAnUnknownField(t *testing.T) {
	t.Parallel()
	m := parse(t, request, `text: "known"`)
	m.SetUnknown(marshal(t, parse(t, request, `number: 1`)))
	if got, want := fingerprint.Wire(m), marshal(t, m); !bytes.Equal(got, want) {
		t.Errorf("got %x, want %x", got, want)
	}
}

func TestOnlyIgnoredFieldsMayDiffer(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		name, ignore, a, b string
		same               bool
	}{
		{request, "int64", `int64: 1 int32: 1`, `int32: 1`, true},
		{request, "int64", `int64: 1 int32: 1`, `int64: 1 int32: 2`, false},
		{request, "int64", `child {int64: 1}`, `child {int64: 2}`, false},
		{request, "child", `child {int64: 1}`, ``, true},
		{request, "child", `children {int64: 1}`, `children {int64: 2}`, false},
		{request, "child.int64", `child {int64: 1}`, `child {int64: 2}`, true},
		{request, "child.int64", `child {int64: 1}`, ``, false},
		{request, "child.int64", `int64: 1`, `int64: 2`, false},
		{request, "child.int64", `child {child {int64: 1}}`, `child {child {int64: 2}}`, false},
		{request, "child.child.int64", `child {child {int64: 1}}`, `child {child {int64: 2}}`, true},
		{request, "children.int64", `children {int64: 1}`, `children {int64: 2}`, true},
		{request, "children.int64", `children {int64: 1}`, `children {} children {}`, false},
		{request, "child_by_int.int64", `child_by_int {key: 1 value {int64: 1}}`, `child_by_int {key: 1 value {int64: 2}}`, true},
		{request, "child_by_int.key", `child_by_int {key: 1}`, `child_by_int {key: 2}`, false},
		{request, "no_such_field", `int64: 1`, `int64: 2`, false},
		{legacy, "line.count", `Line {count: 1}`, `Line {count: 2}`, true},
		{legacy, "sent_at", `sent_at: 1`, `sent_at: 2`, true},
		{legacy, "sent_at", `[legacy.sent_at]: 1`, `[legacy.sent_at]: 2`, false},
	} {
		a, b := parse(t, c.name, c.a), parse(t, c.name, c.b)
		if same := sum(a, c.ignore) == sum(b, c.ignore); same != c.same {
			t.Errorf("ignoring %s, %q and %q: same is %t, want %t", c.ignore, c.a, c.b, same, c.same)
		}
		if whole := digestOf(a, c.ignore).Whole; string(whole) != sum(a) || string(whole) == sum(b) {
			t.Errorf("ignoring %s, the whole digest of %q leaves something out", c.ignore, c.a)
		}
	}
}

func TestMethodIsPartOfTheDigest(t *testing.T) {
	t.Parallel()
	m := empty(t, request)
	if bytes.Equal(fingerprint.GRPC{Method: "/s/Charge", Message: m}.Digest(nil).Sum, fingerprint.GRPC{Method: "/s/Refund", Message: m}.Digest(nil).Sum) {
		t.Error("two methods have one digest")
	}
}

func TestGeneratedAndDynamicMessagesAgree(t *testing.T) {
	t.Parallel()
	generated, err := structpb.NewStruct(map[string]any{"a": []any{1, "x", nil}, "b": map[string]any{"nan": math.NaN()}})
	must(t, err)
	dynamic := dynamicpb.NewMessage(generated.ProtoReflect().Descriptor())
	must(t, proto.Unmarshal(marshal(t, generated), dynamic))
	if sum(generated) != sum(dynamic) || sum((*structpb.Struct)(nil)) != sum(&structpb.Struct{}) {
		t.Error("one message has two digests")
	}
}

func TestBrokenUnknownBytesAreStillHashed(t *testing.T) {
	t.Parallel()
	a, b := empty(t, request), empty(t, request)
	a.SetUnknown([]byte{0x0a, 0x05, 1})
	b.SetUnknown([]byte{0x0a, 0x05, 2})
	if sum(a) == sum(b) {
		t.Error("different bytes have one digest")
	}
}

var keyRepeatedWithWrongType = []byte("\xd2\x01\x0b\x08\x01\x0900000000")

func TestAnyThatPanicsTheDecoderStaysAsItIs(t *testing.T) {
	t.Parallel()
	schema()
	m := &anypb.Any{TypeUrl: request, Value: keyRepeatedWithWrongType}
	if want := fingerprint.Hash("grpc", method, string(marshal(t, m))); sum(m) != string(want) {
		t.Errorf("%v is not hashed as it came", m)
	}
}

// Not parallel, because it counts the whole process's allocations.
func TestDeepNestingDoesNotMultiplyTheWork(t *testing.T) {
	const size = 1 << 20
	deep := structpb.NewStringValue(strings.Repeat("x", size))
	for range 500 {
		deep = structpb.NewListValue(&structpb.ListValue{Values: []*structpb.Value{deep}})
	}
	want := fingerprint.Hash("grpc", method, string(marshal(t, deep)))

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	got := sum(deep)
	runtime.ReadMemStats(&after)
	if copies := (after.TotalAlloc - before.TotalAlloc) / size; copies > 20 || got != string(want) {
		t.Errorf("got %x after %d copies of the request, want %x after a few", got, copies, want)
	}
}

// Not parallel, because it counts the whole process's allocations.
func TestLargeMessagesTakeMemoryInProportion(t *testing.T) {
	const size = 320_000
	members := map[string]*structpb.Value{}
	for i := range size / 13 {
		members[fmt.Sprintf("%05x", i)] = structpb.NewBoolValue(true)
	}
	var unknown structpb.ListValue
	unknown.ProtoReflect().SetUnknown(bytes.Repeat([]byte{0x10, 1}, size/2))
	for name, m := range map[string]proto.Message{
		"empty messages": &structpb.ListValue{Values: slices.Repeat([]*structpb.Value{{}}, size/2)},
		"small messages": &structpb.ListValue{Values: slices.Repeat([]*structpb.Value{structpb.NewBoolValue(true)}, size/4)},
		"numbers":        &descriptorpb.SourceCodeInfo_Location{Path: slices.Repeat([]int32{300}, size/2)},
		"strings":        &fieldmaskpb.FieldMask{Paths: slices.Repeat([]string{"ab"}, size/4)},
		"map":            &structpb.Struct{Fields: members},
		"unknown fields": &unknown,
	} {
		want := fingerprint.Hash("grpc", method, string(marshal(t, m)))
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		got := sum(m)
		runtime.ReadMemStats(&after)
		copies := (after.TotalAlloc - before.TotalAlloc) / size
		if copies > 16 || got != string(want) {
			t.Errorf("%s: got %x after %d copies of the request, want %x after a few", name, got, copies, want)
		}
	}
}

func FuzzDigestSurvivesReencodingButNotANewField(f *testing.F) {
	for _, v := range readVectors(f).GRPC {
		f.Add([]byte(v.Wire))
	}
	f.Add(keyRepeatedWithWrongType)
	f.Fuzz(func(t *testing.T, wire []byte) {
		m := empty(t, request)
		if !fingerprint.Decodes(wire, m) {
			return
		}
		again, err := proto.Marshal(m)
		must(t, err)
		if sum(decode(t, request, again)) != sum(m) {
			t.Errorf("%x and %x are one message with two digests", wire, again)
		}
		// No build knows field 2000.
		if sum(decode(t, request, append(again, 0x80, 0x7d, 0))) == sum(m) {
			t.Errorf("%x has the same digest with a field added", wire)
		}
	})
}
