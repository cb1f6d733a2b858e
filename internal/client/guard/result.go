package guard

import (
	"cmp"
	"errors"
	"fmt"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/keyring"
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

// encode makes the result to store for a reply, or reports that it is too large.
// What the agreement would not keep never leaves the process.
func (g *Guard) encode(key *pb.OperationKey, a *pb.Agreement, build func() *pb.Reply) (result *pb.Result, tooLarge bool) {
	if build == nil || !a.GetStoreResult() || protocol.Observed(a) {
		return nil, false
	}
	reply := build()
	if reply == nil {
		return nil, true
	}
	result, err := g.config.Keys.Encode(key, reply)
	if err != nil || reply.GetKind() == nil {
		// The outcome matters more than its body.
		g.config.Logger.Error("the reply cannot be stored", "step", key.GetStep(), "id", key.GetId())
		return nil, false
	}
	if len(result.GetData()) > ident.MaxResult {
		return nil, true
	}
	return result, false
}

// stored concludes with a settled operation's own outcome.
func (g *Guard) stored(key *pb.OperationKey, answer *pb.Answer) Conclusion {
	c := Conclusion{Key: key, Outcome: OutcomeOfState(answer.GetState())}
	var err error
	if c.Reply, err = g.decode(key, answer.GetBody(), answer.GetResult()); err != nil {
		refused := failure(key, err)
		c.Reason, c.Message = refused.Reason, refused.Message
	}
	return c
}

func (g *Guard) decode(key *pb.OperationKey, body pb.Body, result *pb.Result) (*pb.Reply, error) {
	if body != pb.Body_BODY_STORED {
		return nil, Refusal(pb.Reason_REASON_NO_RESULT, "%s", cmp.Or(absences[body], "it has no result")).Err()
	}
	reply, err := g.config.Keys.Decode(key, result)
	if err != nil && !errors.Is(err, keyring.ErrMissingKey) {
		return nil, Refusal(pb.Reason_REASON_NO_RESULT, "%v", err).Err()
	}
	return reply, err
}

var absences = map[pb.Body]string{
	pb.Body_BODY_TOO_LARGE:  "its result was too large to store",
	pb.Body_BODY_NOT_STORED: "its result was not stored",
	pb.Body_BODY_EXPIRED:    "its result is no longer kept",
	pb.Body_BODY_ERASED:     "its result was erased",
}

// Encode makes the result that the ledger would store for a reply, or nil if it would store none.
func (g *Guard) Encode(key *pb.OperationKey, a *pb.Agreement, reply *pb.Reply) *pb.Result {
	result, _ := g.encode(key, a, func() *pb.Reply { return reply })
	return result
}

// Decode reads a result from [Guard.Encode].
func (g *Guard) Decode(key *pb.OperationKey, result *pb.Result) (*pb.Reply, error) {
	return g.config.Keys.Decode(key, result)
}
