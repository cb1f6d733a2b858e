package guard

import (
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// Ticket is what the guard adds to one send.
type Ticket struct {
	// IDHeader is where the step has its key.
	IDHeader string
	// Key goes in each of KeyHeaders, in place of what the request has there.
	Key        string
	KeyHeaders []string
	// Permit and Scope go in their headers, which are removed if these are empty.
	Permit, Scope string
	// Observed means that the send must behave as it would without the guard.
	Observed bool
	External bool
	// Watched means that it matters whether an observed request left at all.
	Watched bool
	// AsIs means that no header may change but those named here.
	AsIs bool
}

// ticket is the ticket of a send on step a. On an external step with send_key:
// as_is, firstKey is the key that the operation was first sent under.
func (call Call) ticket(a *pb.Agreement, name protocol.Name, permit, firstKey string) Ticket {
	t := Ticket{
		IDHeader: protocol.IDHeader(a),
		Observed: protocol.Observed(a),
		External: a.GetExternal(),
		AsIs:     a.GetSendKey() == pb.SendKey_SEND_KEY_AS_IS,
	}
	headers := []string{t.IDHeader}
	switch {
	case t.External && t.Observed:
		return t
	case t.AsIs:
		t.Key = firstKey
	case t.External:
		t.Key = ident.DerivedKey(name.Key)
	case !protocol.FromAnyone(a):
		if t.Key, t.Permit = name.Key.GetId(), permit; headers[0] != IDHeader {
			headers = append(headers, IDHeader)
		}
	case t.Observed && name.Source == pb.IdSource_ID_SOURCE_GENERATED:
		// The receiver is to find out that this call has no key.
	default:
		if t.Key, t.Scope = name.Key.GetId(), call.sendersScope; name.Key.GetScope() != "" {
			t.Scope = ident.ScopeTag(name.Key)
		}
	}
	for _, header := range headers {
		key, carried, err := protocol.Clues{Keys: call.Keys}.Key(header)
		if own := carried || err != nil; t.Key != "" && key != t.Key && (!own || !t.Observed) {
			t.KeyHeaders = append(t.KeyHeaders, header)
		}
	}
	return t
}

// ownKey is the key that the request would bring an external receiver by
// itself. It is nil if the step sends the derived one.
func (call Call) ownKey(a *pb.Agreement) (*string, error) {
	observed := protocol.Observed(a)
	if !a.GetExternal() || !observed && a.GetSendKey() != pb.SendKey_SEND_KEY_AS_IS {
		return nil, nil
	}
	key, _, err := protocol.Clues{Keys: call.Keys}.Key(protocol.IDHeader(a))
	if err == nil {
		err = ident.CheckText("the request's "+protocol.IDHeader(a), key)
	}
	switch {
	case err == nil:
		return &key, nil
	case observed:
		return new(""), nil
	}
	return nil, Refusal(pb.Reason_REASON_BAD_ID, "step %s: %v", a.GetStep(), err).Err()
}
