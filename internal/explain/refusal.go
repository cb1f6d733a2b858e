package explain

import (
	"fmt"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/rpcerr"
)

// Refusal says why the ledger, at the time now, refused a verdict of this kind.
func Refusal(kind pb.VerdictKind, answer *pb.Answer, now time.Time) string {
	switch answer.GetReason() {
	case pb.Reason_REASON_OUTDATED:
		if answer.GetVersion() == 0 {
			return NotFound
		}
		return "It has changed since the version that you examined, so what you saw may no longer hold. " +
			"Read it again, then check the real world again."
	case pb.Reason_REASON_CLAIM_NOT_OVER:
		return fmt.Sprintf("A claim may still act until %s, so finding nothing proves nothing yet. "+
			"After that, read it again, then check the real world again.", moment(now, answer.GetDuration().AsDuration()))
	case pb.Reason_REASON_EFFECT_REPORTED:
		return "A claim has reported an effect, which this verdict would deny. Only completed is accepted."
	case pb.Reason_REASON_WRONG_STATE:
		return wrongState(kind == pb.VerdictKind_VERDICT_KIND_CANCELLED, answer.GetState())
	default:
		return fmt.Sprintf("The ledger's reason is %s.", rpcerr.Name(answer.GetReason()))
	}
}

func wrongState(cancel bool, state pb.State) string {
	switch {
	case state == pb.State_STATE_COMPLETED || state == pb.State_STATE_FAILED:
		return fmt.Sprintf("It is already %s, and that is final.", State(state))
	case state == pb.State_STATE_PROCESSING:
		return "It is PROCESSING: a claim is running the work. Wait for its report, or for its lease to lapse."
	case !cancel:
		return fmt.Sprintf("It is %s, and only an UNCERTAIN operation takes this verdict.", State(state))
	case state == pb.State_STATE_UNCERTAIN:
		return "It is UNCERTAIN, and cancelling would claim that nothing applied. Find out first: " +
			"if nothing did, the verdict failed keeps it from ever running."
	default:
		return "Its step is only observed, so the ledger cannot keep it from running."
	}
}
