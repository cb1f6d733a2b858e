package protocol

import (
	"cmp"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// Anyone is the sender of a step whose callers hold no permits, and bring only an ID.
const Anyone = "*"

// DefaultIDHeader carries the ID beside every permit, and the key on a step that sets no id_header.
const DefaultIDHeader = "idempotency-key"

// A step's retry_ratio counts over the last RatioSeconds, and leaves RetriesAlwaysAllowed in each second.
const (
	RatioSeconds         = 10
	RetriesAlwaysAllowed = 10
)

// FromAnyone reports a step whose sender is [Anyone].
func FromAnyone(a *pb.Agreement) bool { return a.GetSender() == Anyone }

// Observed reports a step on which breaches are logged, and nothing is refused.
func Observed(a *pb.Agreement) bool { return a.GetMode() == pb.Mode_MODE_OBSERVE }

// ReceiverOwns reports a step whose receiver retries, and whose sender sends once.
func ReceiverOwns(a *pb.Agreement) bool { return a.GetOwner() == pb.Owner_OWNER_RECEIVER }

// MayRunAgain reports a step on which another claim can be granted while one is in
// doubt. Only there must a handler stop when its lease ends.
func MayRunAgain(a *pb.Agreement) bool { return a.GetRepeatable() != nil || GuardedEffects(a) }

// Registered reports an agreement that came from the ledger. One that a client read from a file has no revision.
func Registered(a *pb.Agreement) bool { return a.GetRevision() > 0 }

// GuardedEffects reports an enforced step whose handler changes nothing but through its guarded calls and its receipt.
func GuardedEffects(a *pb.Agreement) bool {
	return a.GetEffects() == pb.Effects_EFFECTS_GUARDED && !Observed(a)
}

// Owner is the one service that may retry.
func Owner(a *pb.Agreement) string {
	if ReceiverOwns(a) {
		return a.GetReceiver()
	}
	return a.GetSender()
}

// Claimant is the service that claims the work and reports its outcome. A third
// party never calls the ledger, so its sender does that for it.
func Claimant(a *pb.Agreement) string {
	if a.GetExternal() {
		return a.GetSender()
	}
	return a.GetReceiver()
}

// Opener is the service that brings a new operation to the ledger, and so is the nearest to its caller.
func Opener(a *pb.Agreement) string {
	if FromAnyone(a) {
		return a.GetReceiver()
	}
	return a.GetSender()
}

// Hop reports a service that the step lists as passive: it passes requests on, and may not retry them.
func Hop(a *pb.Agreement, service string) bool { return slices.Contains(a.GetPassive(), service) }

// Party reports whether the step names the service.
func Party(a *pb.Agreement, service string) bool {
	return service != Anyone && (service == a.GetSender() || service == a.GetReceiver() || Hop(a, service))
}

// IDHeader is the header or metadata that holds the key on step a.
func IDHeader(a *pb.Agreement) string { return cmp.Or(a.GetIdHeader(), DefaultIDHeader) }

// ProviderKey is the key that op's external receiver was first sent. It is empty if it was sent none.
func ProviderKey(op *pb.Operation) string {
	if op.SentKey != nil {
		return op.GetSentKey()
	}
	return ident.DerivedKey(op.GetKey())
}
