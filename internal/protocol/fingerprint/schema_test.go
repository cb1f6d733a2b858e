package fingerprint_test

import (
	"context"
	"math"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/bufbuild/protocompile"
	"github.com/bufbuild/protocompile/linker"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/dynamicpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
)

const (
	method  = "/vectors.Service/Call"
	request = "vectors.Request"
	older   = "vectors.Older"
	legacy  = "legacy.Request"
)

var schema = sync.OnceValue(func() linker.Resolver {
	sources := &protocompile.SourceResolver{ImportPaths: []string{"../../../docs", "testdata"}}
	compiler := protocompile.Compiler{Resolver: protocompile.WithStandardImports(sources)}
	files, err := compiler.Compile(context.Background(), "protocol-vectors.proto", "legacy.proto")
	if err != nil {
		panic(err)
	}
	// Only a registered type is looked into when an Any holds it.
	if err := protoregistry.GlobalTypes.RegisterMessage(dynamicpb.NewMessageType(files[0].Messages().ByName("Request"))); err != nil {
		panic(err)
	}
	return files.AsResolver()
})

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func empty(t testing.TB, name string) *dynamicpb.Message {
	t.Helper()
	kind, err := schema().FindMessageByName(protoreflect.FullName(name))
	must(t, err)
	return dynamicpb.NewMessage(kind.Descriptor())
}

func decode(t testing.TB, name string, wire []byte) *dynamicpb.Message {
	t.Helper()
	m := empty(t, name)
	must(t, proto.UnmarshalOptions{Resolver: schema()}.Unmarshal(wire, m))
	return m
}

func parse(t testing.TB, name, text string) *dynamicpb.Message {
	t.Helper()
	m := empty(t, name)
	must(t, prototext.UnmarshalOptions{Resolver: schema()}.Unmarshal([]byte(text), m))
	return m
}

func marshal(t testing.TB, m proto.Message) []byte {
	t.Helper()
	wire, err := proto.MarshalOptions{Deterministic: true}.Marshal(m)
	must(t, err)
	return wire
}

func sum(m proto.Message, ignore ...string) string {
	return string(digestOf(m, ignore...).Sum)
}

func digestOf(m proto.Message, ignore ...string) fingerprint.Digest {
	return fingerprint.GRPC{Method: method, Message: m}.Digest(&pb.Agreement{IgnoreFields: ignore})
}

// same compares two requests as the ledger does.
func same(a, b fingerprint.Digest) bool {
	stored := func(d fingerprint.Digest) *pb.Fingerprint {
		return &pb.Fingerprint{Digest: d.Sum, CanonicalDigest: d.Canonical, WholeDigest: d.Whole}
	}
	return !protocol.Differs(stored(a), stored(b))
}

// fill sets about one field in sparsity. Values come from short lists, so that
// two messages are often nearly equal.
func fill(r *rand.Rand, m protoreflect.Message, sparsity int) protoreflect.Message {
	fields := m.Descriptor().Fields()
	for i := range fields.Len() {
		field := fields.Get(i)
		switch {
		case r.IntN(sparsity) > 0:
		case field.IsMap():
			entries := m.Mutable(field).Map()
			for range r.IntN(4) {
				entries.Set(value(r, field.MapKey(), sparsity).MapKey(), value(r, field.MapValue(), sparsity))
			}
		case field.IsList():
			list := m.Mutable(field).List()
			for range r.IntN(4) {
				list.Append(value(r, field, sparsity))
			}
		default:
			m.Set(field, value(r, field, sparsity))
		}
	}
	return m
}

func value(r *rand.Rand, field protoreflect.FieldDescriptor, sparsity int) protoreflect.Value {
	switch field.Kind() {
	case protoreflect.MessageKind, protoreflect.GroupKind:
		return protoreflect.ValueOfMessage(fill(r, dynamicpb.NewMessage(field.Message()), 4*sparsity))
	case protoreflect.BoolKind:
		return oneOf(r, false, true)
	case protoreflect.EnumKind:
		return oneOf[protoreflect.EnumNumber](r, 0, 1, -1)
	case protoreflect.StringKind:
		return oneOf(r, "", "a", "b", "\x00", "\x08\x01", "😀", string(make([]byte, 130)))
	case protoreflect.BytesKind:
		return oneOf(r, []byte{}, []byte{0}, []byte{8, 1}, []byte{0xff})
	case protoreflect.FloatKind:
		return oneOf[float32](r, 0, 1, -1.5, math.MaxFloat32)
	case protoreflect.DoubleKind:
		return oneOf(r, 0, 1, math.Nextafter(1, 2), math.Inf(-1))
	case protoreflect.Int32Kind, protoreflect.Sint32Kind, protoreflect.Sfixed32Kind:
		return oneOf[int32](r, 0, 1, -1, math.MinInt32, math.MaxInt32)
	case protoreflect.Uint32Kind, protoreflect.Fixed32Kind:
		return oneOf[uint32](r, 0, 1, math.MaxUint32)
	case protoreflect.Uint64Kind, protoreflect.Fixed64Kind:
		return oneOf[uint64](r, 0, 1, 1<<32+1, math.MaxUint64)
	default:
		return oneOf[int64](r, 0, 1, -1, 1<<53, 1<<53+1, math.MinInt64)
	}
}

func oneOf[T any](r *rand.Rand, values ...T) protoreflect.Value {
	return protoreflect.ValueOf(values[r.IntN(len(values))])
}
