package ledger

import (
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// Party reports whether the agreement names the service.
func Party(a *pb.Agreement, service string) bool { return protocol.Party(a, service) }

func repeatable(a *pb.Agreement) bool { return a.GetRepeatable() != nil }

// retryable reports whether the owner tries again after a status. An attempt
// that ended without one, without any reply, or with its work unfinished, always counts.
func retryable(a *pb.Agreement, status string) bool {
	return status == "" || status == protocol.Timeout || status == protocol.Disconnected || status == protocol.Unfinished ||
		slices.Contains(a.GetRetryOn().GetNames(), status)
}

// checkUnderstood refuses a client that would ignore a field of the step.
// Observing only logs it.
func (d *decision) checkUnderstood(service string, understands []string, token []byte) error {
	for _, field := range protocol.Needs(d.agreement) {
		switch {
		case slices.Contains(understands, field), field == protocol.EffectsField && service != protocol.Claimant(d.agreement):
		case field == protocol.DuplicatesField && service != protocol.Opener(d.agreement):
		case protocol.Observed(d.agreement):
			d.logFinding(pb.FindingKind_FINDING_KIND_CLIENT_TOO_OLD, service, 0, token)
		case field == protocol.EffectsField:
			return errorf(pb.Reason_REASON_CLIENT_TOO_OLD, "step %s sets effects, but %s cannot vouch for what its handler does: "+
				"its SDK is too old, or it is behind the proxy, which does not see its calls", d.agreement.GetStep(), service)
		default:
			return errorf(pb.Reason_REASON_CLIENT_TOO_OLD,
				"step %s sets %s, which the SDK or proxy of %s does not understand: upgrade it, or remove the field", d.agreement.GetStep(), field, service)
		}
	}
	return nil
}
