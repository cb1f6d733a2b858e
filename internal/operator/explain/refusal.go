package explain

import (
	"fmt"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// Refusal says why the ledger, at the time now, refused a verdict of this kind.
func Refusal(kind pb.VerdictKind, resp *pb.ResolveResponse, now time.Time) string {
	if v := resp.GetStanding(); v != nil {
		return refusal(kind, resp.GetAnswer(), now) + " " + Standing(v)
	}
	return refusal(kind, resp.GetAnswer(), now)
}

// Standing says whose verdict holds.
func Standing(v *pb.Verdict) string {
	return fmt.Sprintf("The verdict that stands is %s, by %s at %s: “%s”.", Verdict(v.GetKind()), v.GetBy(), Time(v.GetTime().AsTime()), v.GetWhy())
}

// Contradiction is what to say of a verdict that was logged as one, on an operation with this successor or none.
func Contradiction(successor string) string {
	const logged = "The work had been denied, so this is logged as a contradiction, and the ID cannot run again. " +
		"It may have applied twice, or although a caller was told otherwise: count the effects at the receiver."
	if successor == "" {
		return logged
	}
	return logged + " " + wentOn(successor)
}

func wentOn(successor string) string {
	return fmt.Sprintf("The work also went on as %s, which may have applied it again. Check that it is settled too.", successor)
}

// WithForce ends each sentence that advises to force a verdict.
const WithForce = "with `ops resolve --force`."

func refusal(kind pb.VerdictKind, answer *pb.Answer, now time.Time) string {
	switch answer.GetReason() {
	case pb.Reason_REASON_OUTDATED:
		if answer.GetVersion() == 0 {
			return NotFound
		}
		return "It has changed since the version that you examined, so what you saw may no longer hold. " +
			"Read it again, then check the real world again."
	case pb.Reason_REASON_CLAIM_NOT_OVER:
		return fmt.Sprintf("The claim of attempt %d may still act until %s, so finding nothing proves nothing yet. "+
			"After that, read it again, then check the real world again.", answer.GetAttempt(), endOfWait(now, answer.GetDuration().AsDuration()))
	case pb.Reason_REASON_EFFECT_REPORTED:
		return fmt.Sprintf("The claim of attempt %d has reported an effect, which this verdict would deny. Only completed is accepted.", answer.GetAttempt())
	case pb.Reason_REASON_CHILD_STANDS:
		return standingChild(answer)
	case pb.Reason_REASON_SUPERSEDED:
		return fmt.Sprintf("Its work goes on as %s, so that is the operation to rule on.", answer.GetSuccessor())
	case pb.Reason_REASON_WRONG_STATE:
		return wrongState(kind, answer.GetState())
	default:
		return fmt.Sprintf("The ledger's reason is %s.", rpcerr.Name(answer.GetReason()))
	}
}

// standingChild names the call that keeps a verdict from denying its parent.
func standingChild(answer *pb.Answer) string {
	const force = "If you have made sure that it did not apply, or have undone it, give the verdict " + WithForce
	switch child, state := answer.GetChild(), answer.GetChildState(); {
	case child == nil:
		return "Its handler made a call that the ledger does not list, and that may have applied. " + force
	case child.GetId() == "":
		return fmt.Sprintf("Its handler made a call on %s that may have applied. %s", child.GetStep(), force)
	case state == pb.State_STATE_UNSPECIFIED:
		return fmt.Sprintf("Its handler called %s, which may have applied: the ledger has no outcome of that call. %s", Key(child), force)
	case state == pb.State_STATE_NOT_APPLIED:
		return fmt.Sprintf("Its handler called %s, which has a successor or a contradiction, and so may have applied. %s", Key(child), force)
	case state == pb.State_STATE_PENDING, state == pb.State_STATE_PROCESSING, state == pb.State_STATE_UNCERTAIN:
		return fmt.Sprintf("Its handler called %s, which is %s and may yet apply. Settle that first. %s", Key(child), enum.Name(state), force)
	default:
		return fmt.Sprintf("Its handler called %s, which applied. If you have undone that, give the verdict %s", Key(child), WithForce)
	}
}

func wrongState(kind pb.VerdictKind, state pb.State) string {
	switch {
	case state == pb.State_STATE_FAILED && kind == pb.VerdictKind_VERDICT_KIND_COMPLETED:
		return "It is already FAILED, and that is final. If the work applied all the same, and no verdict in its log says so yet, record that " + WithForce
	case protocol.Settled(state):
		return fmt.Sprintf("It is already %s, and that is final.", enum.Name(state))
	case state == pb.State_STATE_PROCESSING:
		return "It is PROCESSING: a claim is running the work. Wait for its report, or for its lease to lapse."
	case kind == pb.VerdictKind_VERDICT_KIND_COMPLETED:
		return fmt.Sprintf("It is %s, and only an UNCERTAIN operation takes this verdict. "+
			"If the work applied all the same, as after a restore, record that %s", enum.Name(state), WithForce)
	case kind != pb.VerdictKind_VERDICT_KIND_CANCELLED:
		return fmt.Sprintf("It is %s, and only an UNCERTAIN operation takes this verdict.", enum.Name(state))
	case state == pb.State_STATE_UNCERTAIN:
		return "It is UNCERTAIN, and cancelling would claim that nothing applied. Find out first: " +
			"if nothing did, the verdict failed keeps it from ever running."
	default:
		return "Its step is only observed, so the ledger cannot keep it from running."
	}
}
