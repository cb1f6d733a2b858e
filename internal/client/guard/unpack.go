package guard

import (
	"errors"
	"fmt"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Unpack fills into with a stored reply that is no error.
func Unpack(reply *pb.Reply, into proto.Message) error {
	if raw, ok := into.(*pb.Reply); ok {
		proto.Reset(raw)
		proto.Merge(raw, reply)
		return nil
	}
	if into == nil {
		return errors.New("the reply's type is not linked into this program")
	}
	switch kind := reply.GetKind().(type) {
	case *pb.Reply_Message:
		// The bytes are read as the wire would have them read, whatever this side calls the type.
		if proto.Unmarshal(kind.Message.GetValue(), into) == nil {
			return nil
		}
	case *pb.Reply_Json:
		if protojson.Unmarshal([]byte(kind.Json), into) == nil {
			return nil
		}
	}
	// The decoder's own error would quote the reply.
	return fmt.Errorf("the stored reply is not a %s", proto.MessageName(into))
}
