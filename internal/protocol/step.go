package protocol

import (
	"cmp"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// Anyone is the sender of a step whose callers hold no permits, and bring only an ID.
const Anyone = "*"

// DefaultIDHeader carries the ID beside every permit, and the key on a step that sets no id_header.
const DefaultIDHeader = "idempotency-key"

// IDHeader is the header or metadata that holds the key on step a.
func IDHeader(a *pb.Agreement) string { return cmp.Or(a.GetIdHeader(), DefaultIDHeader) }

// ProviderKey is the key that op's external receiver was first sent. It is empty if it was sent none.
func ProviderKey(op *pb.Operation) string {
	if op.SentKey != nil {
		return op.GetSentKey()
	}
	return ident.DerivedKey(op.GetKey())
}
