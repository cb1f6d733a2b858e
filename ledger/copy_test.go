package ledger

import (
	"fmt"
	"slices"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// fill gives every field a value made from n, and every message an unknown
// field. It edits in place, but for the messages that a copy may share.
func fill(m protoreflect.Message, n int) {
	shared := []protoreflect.Name{"OperationKey", "Fingerprint", "Timestamp"}
	value := func(field protoreflect.FieldDescriptor, old protoreflect.Value) protoreflect.Value {
		switch field.Kind() {
		case protoreflect.MessageKind:
			child := old.Message()
			if !child.IsValid() || slices.Contains(shared, field.Message().Name()) {
				child = child.New()
			}
			fill(child, n)
			return protoreflect.ValueOfMessage(child)
		case protoreflect.BoolKind:
			return protoreflect.ValueOfBool(n == 1)
		case protoreflect.EnumKind:
			return protoreflect.ValueOfEnum(protoreflect.EnumNumber(n))
		case protoreflect.StringKind:
			return protoreflect.ValueOfString(string(field.Name()[n:]))
		case protoreflect.BytesKind:
			return protoreflect.ValueOfBytes([]byte(field.Name()[n:]))
		case protoreflect.Int32Kind:
			return protoreflect.ValueOfInt32(int32(n))
		case protoreflect.Uint32Kind:
			return protoreflect.ValueOfUint32(uint32(n) * uint32(field.Number()))
		default:
			return protoreflect.ValueOfInt64(int64(n) * int64(field.Number()))
		}
	}
	for i := range m.Descriptor().Fields().Len() {
		field := m.Descriptor().Fields().Get(i)
		if !field.IsList() {
			m.Set(field, value(field, m.Get(field)))
			continue
		}
		list := m.Mutable(field).List()
		if list.Len() == 0 {
			list.Append(list.NewElement())
		}
		list.Set(0, value(field, list.Get(0)))
	}
	m.SetUnknown(protowire.AppendVarint(protowire.AppendTag(m.GetUnknown()[:0], 1000, protowire.VarintType), uint64(n)))
}

// It fails when a field is added to the record and not to copyOperation.
func TestCopyHasEveryFieldAndLeavesTheOriginalAlone(t *testing.T) {
	op := &pb.Operation{}
	fill(op.ProtoReflect(), 1)
	want := proto.CloneOf(op)

	copied := copyOperation(op)
	if !proto.Equal(copied, want) {
		t.Fatalf("the copy is\n%v\nwant\n%v", copied, want)
	}
	fill(copied.ProtoReflect(), 2)
	if !proto.Equal(op, want) {
		t.Errorf("editing the copy changed the original to\n%v\nwant\n%v", op, want)
	}
}

// BenchmarkCopy sets copyOperation against the library's copy, on the record of a
// call that took one attempt and of one that took ten.
func BenchmarkCopy(b *testing.B) {
	for _, attempts := range []int{1, 10} {
		now, token := timestamppb.Now(), make([]byte, 16)
		fingerprint := &pb.Fingerprint{Scheme: "v1", Digest: make([]byte, 32)}
		op := &pb.Operation{
			Key: &pb.OperationKey{Step: "checkout/charge", Id: "order-1"}, CreatedAt: now, UpdatedAt: now, StateSince: now,
			SenderFingerprint: fingerprint, ReceiverFingerprint: fingerprint, Rounds: []*pb.Round{{StartedAt: now}},
			Attempts: slices.Repeat([]*pb.Attempt{{
				Layer: "orders", StartedAt: now, Deadline: now, LastArrivalAt: now, Fingerprint: fingerprint,
				Token: token, Nonce: token, ArrivalTokens: [][]byte{token},
				Claim: &pb.Claim{Token: token, GrantedAt: now, LeaseUntil: now},
			}}, attempts),
		}
		run := func(name string, clone func(*pb.Operation) *pb.Operation) {
			b.Run(fmt.Sprintf("attempts=%d/with=%s", attempts, name), func(b *testing.B) {
				b.ReportAllocs()
				for b.Loop() {
					clone(op)
				}
			})
		}
		run("copyOperation", copyOperation)
		run("proto.Clone", proto.CloneOf)
	}
}
