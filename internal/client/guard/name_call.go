package guard

import (
	"context"
	"errors"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// nameCall names an outgoing call's operation.
func (g *Guard) nameCall(ctx context.Context, call Call) (protocol.Name, error) {
	a := call.Agreement
	name, err := g.nameOn(a, g.clues(ctx, call.Request), call.References)
	if err == nil {
		_, err = call.ownKey(a)
	}
	if err == nil && !g.isHop(a) {
		err = call.checkOption(a)
	}
	switch {
	case errors.Is(err, protocol.ErrNoID):
		return name, adviseOnID(err, "step %s needs an operation ID: give one with the call (sdk.OperationID, or a key in %s), "+
			"name a request field in the step's id_field and fill it, or set generate_id", a.GetStep(), protocol.IDHeader(a))
	case err != nil:
		return name, adviseOnID(err, "the call on step %s was not sent", a.GetStep())
	case name.Source == pb.IdSource_ID_SOURCE_GENERATED && call.Resent && a.GetGenerateId():
		err = Refusal(pb.Reason_REASON_PASSIVE_RETRY,
			"step %s: a retrier around the guard repeated a call whose ID was generated, which would make a second operation; the first may have applied", a.GetStep()).Err()
		if !protocol.Observed(a) {
			return name, err
		}
		g.WouldRefuse(a, name.Key, err)
	}
	return name, nil
}

// checkOption refuses an ID that an HTTP receiver would pass over for the one in its id_field.
func (call Call) checkOption(a *pb.Agreement) error {
	if call.ID == nil || !protocol.FromAnyone(a) || a.GetHttp() == "" || a.GetIdField() == "" {
		return nil
	}
	if id, err := call.Field(a.GetIdField()); err != nil || id == "" || id == *call.ID {
		return nil
	}
	return Refusal(pb.Reason_REASON_BAD_ID, "the call on step %s was not sent: it has an ID of its own, but the receiver would take another from the field %s",
		a.GetStep(), a.GetIdField()).Err()
}
