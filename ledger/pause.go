package ledger

import (
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// While a step is paused, no permit is issued and no claim is granted. A round that this
// cuts short is not counted. As none opens during a pause, each pause adds at most one
// round to an operation's log.

// askAgainAfter is the least wait that is asked of a caller whom a pause or the retry ratio holds back.
const askAgainAfter = time.Second

// Steps tells a command about steps other than its own.
type Steps interface {
	// Current is a step's latest revision, or nil.
	Current(step string) *pb.Agreement
}

// WithSteps lets a handler with guarded effects wait out the pause of a step that it calls.
// Without it, such a handler uses up its rounds as it would in an outage.
func (c Command) WithSteps(steps Steps) Command {
	c.steps = steps
	return c
}

func (c Command) paused(step string) bool {
	return step != "" && c.steps != nil && c.steps.Current(step).GetPaused()
}

// pausedStep is the step whose pause holds op back, or empty.
func (c Command) pausedStep(op *pb.Operation) string {
	if c.current.GetPaused() {
		return c.current.GetStep()
	}
	if called := firstReport(lastClaim(op)).GetPausedStep(); c.paused(called) {
		return called
	}
	return ""
}

// cutShort reports a round that a pause ended.
func cutShort(round *pb.Round) bool { return round.GetStopReason() == pb.StopReason_STOP_REASON_PAUSED }

// roundCutShort takes a round's number, which op need not have.
func roundCutShort(op *pb.Operation, number uint32) bool {
	return number > 0 && uint64(number) <= uint64(len(op.Rounds)) && cutShort(op.Rounds[number-1])
}

// countedRounds is how many of op's rounds count towards max_rounds.
func countedRounds(op *pb.Operation) (n uint32) {
	for _, round := range op.GetRounds() {
		if !cutShort(round) {
			n++
		}
	}
	return n
}

// holdFirstAttempt seals an operation that has had no permit, so that its caller can be certain.
func (d *decision) holdFirstAttempt() *pb.Answer {
	if d.op.State == pb.State_STATE_PENDING {
		d.seal()
	}
	d.noteHeld()
	return d.held(d.stopped(), d.pausedStep)
}

// holdClaim refuses a claim that would have been granted. attempt is nil with sender "*".
func (d *decision) holdClaim(attempt *pb.Attempt, token []byte) *pb.Answer {
	d.noteHeld()
	d.logArrival(attempt, token)
	d.endRound(pb.StopReason_STOP_REASON_PAUSED)
	if d.op.State == pb.State_STATE_UNCERTAIN {
		return d.holdInDoubt()
	}
	return d.held(d.answer(pb.Decision_DECISION_REFUSED), d.pausedStep)
}

// noteHeld ends the screening of an operation that does not start after all.
func (d *decision) noteHeld() {
	if d.heldUnsent = len(d.op.Attempts) == 0; d.heldUnsent {
		d.withdraw()
	}
}

// holdsObserved reports a pause over an operation that began in observe mode. It must be answered
// before STALE, as a client that learns of that revision goes ahead whatever it is told.
func (d *decision) holdsObserved() bool { return d.pausedStep != "" && protocol.Observed(d.agreement) }

func (d *decision) holdInDoubt() *pb.Answer {
	return d.held(d.answer(pb.Decision_DECISION_UNCERTAIN), d.pausedStep)
}

// held has an answer say that a step's pause is why the work does not go on.
func (d *decision) held(answer *pb.Answer, step string) *pb.Answer {
	answer.Reason, answer.PausedStep = pb.Reason_REASON_OVERLOADED, step
	answer.Duration = durationpb.New(max(answer.GetDuration().AsDuration(), askAgainAfter))
	return answer
}

// awaitCalledStep ends the round of a handler that could not finish because a step that it calls is paused.
// The ledger checks that pause itself, or a claimant could have rounds without end.
func (d *decision) awaitCalledStep(c Command, req *pb.CompleteRequest) {
	attempt := claimedWith(d.op, req.ClaimToken)
	if !c.paused(req.PausedStep) || !protocol.GuardedEffects(d.agreement) || settled(d.op) || attempt != lastAttempt(d.op) {
		return
	}
	if r := firstReport(attempt.GetClaim()); r != nil && r.PausedStep == "" {
		d.touch()
		r.PausedStep = req.PausedStep
		d.endRound(pb.StopReason_STOP_REASON_PAUSED)
	}
}
