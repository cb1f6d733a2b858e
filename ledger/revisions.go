package ledger

import (
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// An operation keeps the revision that it began under, but services are renamed
// and replaced while it lasts. A name that its revision lacks is looked up in the
// step's other revisions, and then plays the same part under the operation's name for it.

// WithRevisions gives a command all the revisions of its step, oldest first.
// Without them, only the services that the operation's own revision names may act.
func (c Command) WithRevisions(revisions []*pb.Agreement) Command {
	c.revisions = revisions
	return c
}

// asPartyOf returns the command and the agreement in which the asker has its part.
func (c Command) asPartyOf(a *pb.Agreement) (Command, *pb.Agreement) {
	if c.service == "" || Party(a, c.service) {
		return c, a
	}
	switch part := protocol.PartOf(c.revisions, c.service); {
	case part == protocol.Receiver:
		return c.from(a.GetReceiver()), a
	case part == protocol.Sender && !open(a):
		return c.from(a.GetSender()), a
	case part == protocol.Sender && last(c.revisions).GetExternal():
		// It would be told to send without a permit, to a receiver that no longer asks the ledger.
	case part != protocol.Stranger:
		// The revision has no name for this part. Like a hop, the asker gets no permit of its own.
		a = proto.CloneOf(a)
		a.Passive = append(a.Passive, c.service)
	}
	return c, a
}

// from is the same command, from another service.
func (c Command) from(service string) Command {
	c.service, c.item = service, proto.CloneOf(c.item)
	item := c.item.ProtoReflect()
	req := item.Mutable(item.WhichOneof(item.Descriptor().Oneofs().ByName("request"))).Message()
	req.Set(req.Descriptor().Fields().ByName("service"), protoreflect.ValueOfString(service))
	return c
}
