package commit

import (
	"testing"

	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// A result that resultIn overlooked would reach its caller as a placeholder.
func TestEveryPlaceForAResultIsKnown(t *testing.T) {
	t.Parallel()
	places := 0
	var visit func(message protoreflect.MessageDescriptor, path []protoreflect.FieldDescriptor)
	visit = func(message protoreflect.MessageDescriptor, path []protoreflect.FieldDescriptor) {
		if len(path) > 20 {
			t.Fatalf("%s contains itself", message.FullName())
		}
		if message.FullName() == "retryledger.v1.Result" {
			answer := new(pb.BatchResult)
			at := answer.ProtoReflect()
			for _, field := range path {
				at = at.Mutable(field).Message()
			}
			if place := resultIn(answer); place == nil || *place != at.Interface() {
				t.Errorf("the result in %v is overlooked", answer)
			}
			places++
		}
		for i := range message.Fields().Len() {
			// A claim that comes with a permit is of unsettled work, which has no result.
			if field := message.Fields().Get(i); field.Message() != nil && field.FullName() != "retryledger.v1.Answer.claim" {
				visit(field.Message(), append(path, field))
			}
		}
	}
	if visit(new(pb.BatchResult).ProtoReflect().Descriptor(), nil); places == 0 {
		t.Error("no answer has a result")
	}
}
