package ledger

import (
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// An operation keeps the revision that it began under, but services may be renamed or
// replaced while it lasts. So today's receiver acts as the operation's receiver, under
// the old name, and likewise the sender. A service that neither revision names is refused.

// WithCurrent gives a command the step's current agreement, which may be newer than the
// operation's. Without it, only the services that the operation's own revision names may act.
func (c Command) WithCurrent(a *pb.Agreement) Command {
	c.current = a
	return c
}

// asPartyOf returns the command and the agreement in which the asker has its part.
func (c Command) asPartyOf(a *pb.Agreement) (Command, *pb.Agreement) {
	switch sends := c.service == c.current.GetSender(); {
	case c.service == "" || protocol.Party(a, c.service) || !protocol.Party(c.current, c.service):
	case c.service == c.current.GetReceiver():
		c = c.from(a.GetReceiver())
	case sends && !protocol.FromAnyone(a):
		c = c.from(a.GetSender())
	case sends && c.current.GetExternal():
		// It would be told to send without a permit, to a receiver that no longer asks the ledger.
	default:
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
