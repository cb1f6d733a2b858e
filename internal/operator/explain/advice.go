package explain

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/ledger"
)

// Advice is what somebody on call should do about an operation.
type Advice struct {
	// Paragraphs say where the operation stands and what to look at.
	Paragraphs []string
	// Actions are the commands that the ledger would accept now.
	Actions []Action
	// Verdicts are all that the ledger would accept now, if need be with force.
	Verdicts []Option
}

// Option is a verdict that can be given.
type Option struct {
	Kind       pb.VerdictKind
	NeedsForce bool
}

var verdictOrder = []pb.VerdictKind{
	pb.VerdictKind_VERDICT_KIND_COMPLETED, pb.VerdictKind_VERDICT_KIND_NOT_APPLIED, pb.VerdictKind_VERDICT_KIND_FAILED, pb.VerdictKind_VERDICT_KIND_CANCELLED,
}

// Action is a command, and when to run it.
type Action struct {
	When    string
	Command Command
}

// Advise says what to do about op, which began under the agreement a and was
// read at the store's time now. The children are the operations that its handler made.
func Advise(op *pb.Operation, a *pb.Agreement, now time.Time, children ...*pb.Operation) Advice {
	ad := adviser{op: op, agreement: a, now: now, children: children}
	for _, kind := range verdictOrder {
		if accepts := ad.accepts(kind, false); accepts || ad.accepts(kind, true) {
			ad.Verdicts = append(ad.Verdicts, Option{kind, !accepts})
		}
	}
	if protocol.Contradicted(op) {
		ad.say("An effect was reported after it had been denied, so the work may have applied twice, or although "+
			"a caller was told otherwise. Count the effects at %s, and correct them there.", a.GetReceiver())
		if parent := op.GetParent(); parent != nil {
			ad.say("This does not change its parent, %s, whose caller may still be told that nothing applied.", Key(parent))
			ad.offer("To see what became of the parent", Show(parent))
		}
	}
	// The operation may count as not applied only because a child did, and that child has since reported an effect.
	found := slices.IndexFunc(children, protocol.Contradicted)
	childApplied := found >= 0 && !protocol.Contradicted(op) && (protocol.Idle(op) || op.GetState() == pb.State_STATE_FAILED)
	if childApplied {
		ad.say("It is %s, but its handler called %s, which was later found to have applied. "+
			"Do not send it again under a new ID, which would repeat that call.", State(op), Key(children[found].GetKey()))
		if ad.accepts(pb.VerdictKind_VERDICT_KIND_COMPLETED, false) {
			ad.offerVerdict("If all of the work applied", pb.VerdictKind_VERDICT_KIND_COMPLETED, "found at "+a.GetReceiver())
		}
	}
	if op.GetSuccessor() != "" && (childApplied || !protocol.Superseded(op)) {
		if childApplied {
			ad.say("The work also went on as %s, which would apply it again. Cancel that, unless it has already run.", op.GetSuccessor())
		} else {
			ad.say("%s", wentOn(op.GetSuccessor()))
		}
		ad.offer("To see what became of it", Show(protocol.SuccessorKey(op)))
	}
	if childApplied {
		return ad.Advice
	}
	if op.GetDuplicateOf() != "" && protocol.Idle(op) && !protocol.Superseded(op) && !ad.observed() {
		ad.duplicate()
		return ad.Advice
	}
	switch op.GetState() {
	case pb.State_STATE_UNCERTAIN:
		ad.uncertain()
	case pb.State_STATE_PENDING:
		ad.pending()
	case pb.State_STATE_PROCESSING:
		ad.say("Wait: a claim holds a live lease and is running the work. If it stops without a report, " +
			"the operation becomes UNCERTAIN when the lease lapses.")
		ad.offer("To look again", Show(op.GetKey()))
	case pb.State_STATE_NOT_APPLIED:
		ad.notApplied()
	case pb.State_STATE_COMPLETED:
		ad.settled("The work applied.", "reply")
	case pb.State_STATE_FAILED:
		if protocol.Contradicted(op) {
			ad.settled("The work applied, although FAILED is final, so do not send it again under a new ID.", "error")
		} else {
			ad.settled("The work was rejected for good; a corrected request needs a new ID.", "error")
		}
	}
	if op.GetState() != pb.State_STATE_UNCERTAIN && !protocol.Contradicted(op) && ad.accepts(pb.VerdictKind_VERDICT_KIND_COMPLETED, false) {
		ad.offerVerdict("If you find that it applied after all", pb.VerdictKind_VERDICT_KIND_COMPLETED, "found at "+a.GetReceiver())
	}
	return ad.Advice
}

type adviser struct {
	Advice
	op        *pb.Operation
	agreement *pb.Agreement
	now       time.Time
	children  []*pb.Operation
}

func (ad *adviser) say(format string, args ...any) {
	ad.Paragraphs = append(ad.Paragraphs, fmt.Sprintf(format, args...))
}

func (ad *adviser) offer(when string, c Command) {
	ad.Actions = append(ad.Actions, Action{when, c})
}

func (ad *adviser) offerVerdict(when string, kind pb.VerdictKind, why string) {
	flags := []string{"--version", strconv.FormatInt(ad.op.GetVersion(), 10), "--as", Verdict(kind), "--why", why}
	ad.offer(when, Command{Verb: "resolve", Key: ad.op.GetKey(), Flags: flags})
}

func (ad *adviser) observed() bool { return protocol.Observed(ad.agreement) }

func (ad *adviser) uncertain() {
	if ad.observed() {
		ad.say("The step is only observed, so nobody waits for a verdict, and the record goes at keep_log. Once it is enforced, a call that ends like this will need one.")
	}
	receiver, key := ad.agreement.GetReceiver(), "the ID "+Quote(ad.op.GetKey().GetId())
	if ad.agreement.GetExternal() {
		key = "the request, which was sent with no idempotency key,"
		if sent := protocol.ProviderKey(ad.op); sent != "" {
			key = "the idempotency key " + Quote(sent)
		}
	}
	ad.say("The work may or may not have applied, so do not send it again under a new ID. Look for %s in the records of %s, "+
		"then give a verdict, with your evidence in --why.", key, receiver)
	if n := ad.op.GetInspection().GetCount(); n > 0 {
		ad.say("A verifier has looked %s without reaching a verdict. Its next turn is due at %s.",
			Count(n, "time"), Time(ad.op.GetInspection().GetNextAt().AsTime()))
	} else if slices.ContainsFunc(ad.op.GetAttempts(), func(a *pb.Attempt) bool { return a.GetClaim().GetVerifier() }) {
		ad.say("The claimant has a verifier, which may settle this by itself.")
	}
	if when, ok := ad.nextRound(); ok {
		ad.say("The work may be run again, so a new call from %s with the same ID may also settle it, %s.", ad.agreement.GetSender(), when)
	}

	ad.offerVerdict("If it applied (add --reply JSON to give callers a reply)", pb.VerdictKind_VERDICT_KIND_COMPLETED, "found at "+receiver)
	switch denial := ad.try(pb.VerdictKind_VERDICT_KIND_NOT_APPLIED, false).GetAnswer(); denial.GetReason() {
	case pb.Reason_REASON_UNSPECIFIED:
		ad.offerVerdict("If nothing applied, and it may be tried again", pb.VerdictKind_VERDICT_KIND_NOT_APPLIED, "not found at "+receiver)
		ad.offerVerdict("If nothing applied, and it must never run", pb.VerdictKind_VERDICT_KIND_FAILED, "rejected at "+receiver)
	case pb.Reason_REASON_EFFECT_REPORTED:
		ad.say("A claim has reported an effect, so the only verdict that the ledger accepts is completed.")
	case pb.Reason_REASON_CHILD_STANDS:
		ad.say("Without force, the ledger accepts neither not-applied nor failed. %s", standingChild(denial))
	default:
		// With no duration, run_timeout has passed but the sweeper has yet to write that.
		wait := denial.GetDuration().AsDuration()
		ad.offer(fmt.Sprintf("If you find nothing, that proves nothing yet, as a claim may still act. Start again after %s", endOfWait(ad.now, wait)),
			Show(ad.op.GetKey()))
	}
}

func (ad *adviser) duplicate() {
	key, twin := ad.op.GetKey(), ad.op.GetDuplicateOf()
	ad.say("Nothing has applied under this ID, but the work may have: it was refused as a duplicate of %s. "+
		"While that may have applied, this ID will not run. Use a new ID only if the work is wanted a second time.", Quote(twin))
	ad.offer("To see what became of that one", Show(&pb.OperationKey{Step: key.GetStep(), Scope: key.GetScope(), Id: twin}))
	if ad.op.GetCancelled() {
		ad.say("This ID is cancelled, which does not stop the other.")
	} else {
		ad.offerCancel()
	}
}

func (ad *adviser) pending() {
	if ad.observed() {
		ad.say("The step is only observed, so the ledger cannot tell whether the work applied.")
		return
	}
	next := Owner(ad.agreement) + " may try again while the round lasts. Unless a claim comes first, it then becomes NOT_APPLIED"
	if protocol.FromAnyone(ad.agreement) {
		next = "the next request with this ID will run"
	}
	ad.say("Nothing has applied so far, but that is not final: %s.", next)
	ad.offerCancel()
}

func (ad *adviser) notApplied() {
	const sealed = "Nothing sent so far has applied, or ever can."
	when, ok := ad.nextRound()
	switch {
	case protocol.Superseded(ad.op):
		ad.say("This ID will not run, but the work may have applied all the same: no round was left, so %s carried on with it as %s. "+
			"Do not send it again under a new ID.", ad.agreement.GetSender(), ad.op.GetSuccessor())
		ad.offer("To see what became of it", Show(protocol.SuccessorKey(ad.op)))
	case ad.op.GetCancelled():
		ad.say("%s The operation is cancelled, so this ID will not run.", sealed)
	case len(ad.op.GetRounds()) == 0:
		ad.say("Nothing was sent, as the step was paused. Once it is resumed, a new call from %s with the same ID opens the first round.", ad.agreement.GetSender())
		ad.offerCancel()
	case ok:
		ad.say("%s A new call from %s with the same ID opens another round, %s.", sealed, ad.agreement.GetSender(), when)
		ad.offerCancel()
	default:
		ad.say("%s No further round may open. If the work is still wanted, it is safe to send it under a new ID. "+
			"Cancel it first if it may be in an outbox, which would do the same.", sealed)
		ad.offerCancel()
	}
}

func (ad *adviser) offerCancel() {
	ad.offerVerdict("If it must never run", pb.VerdictKind_VERDICT_KIND_CANCELLED, "no longer wanted")
}

func (ad *adviser) settled(outcome, result string) {
	var repeat string
	switch {
	case ad.observed():
		repeat = "The step is only observed, so a repeat would run again."
	case ad.op.GetBody() == pb.Body_BODY_STORED:
		repeat = fmt.Sprintf("A repeat with this ID does not run, and gets the stored %s.", result)
	default:
		repeat = fmt.Sprintf("A repeat with this ID does not run. It learns the outcome but not the %s, which is %s.", result, Body(ad.op.GetBody()))
	}
	ad.say("No verdict is needed. %s %s", outcome, repeat)
}

// try returns the ledger's answer to a verdict on the operation as it stands.
// It is nil for a record that these rules cannot read, which is for the server to judge.
func (ad *adviser) try(kind pb.VerdictKind, force bool) *pb.ResolveResponse {
	req := &pb.ResolveRequest{
		Key: ad.op.GetKey(), Token: trialToken, Kind: kind, ExaminedVersion: ad.op.GetVersion(), By: "trial", Why: "trial", Force: force,
	}
	return ad.decide(&pb.BatchItem{Request: &pb.BatchItem_Resolve{Resolve: req}}).GetResolve()
}

// accepts reports whether the ledger would log a verdict.
func (ad *adviser) accepts(kind pb.VerdictKind, force bool) bool {
	resp := ad.try(kind, force)
	return resp.GetAnswer().GetDecision() != pb.Decision_DECISION_REFUSED && resp.GetStanding() == nil
}

// nextRound says when a new call may open another round, if it ever may.
func (ad *adviser) nextRound() (string, bool) {
	req := &pb.RecordAttemptRequest{
		Key: ad.op.GetKey(), Service: ad.agreement.GetSender(), Revision: ad.op.GetRevision(), Token: trialToken, Intent: pb.Intent_INTENT_WATCH,
	}
	answer := ad.decide(&pb.BatchItem{Request: &pb.BatchItem_RecordAttempt{RecordAttempt: req}}).GetRecordAttempt().GetAnswer()
	switch wait := answer.GetDuration(); {
	case wait == nil || answer.GetDecision() == pb.Decision_DECISION_WAIT:
		return "", false
	case wait.AsDuration() == 0:
		return "from now on", true
	default:
		return "from " + endOfWait(ad.now, wait.AsDuration()), true
	}
}

var trialToken = []byte("explain-trial")

// decide runs the ledger's own rules on a copy, so that the advice cannot
// drift from them. It returns nil for a request that they do not take.
func (ad *adviser) decide(item *pb.BatchItem) *pb.BatchResult {
	command, err := ledger.NewCommand(item)
	if err != nil {
		return nil
	}
	_, result, err := ledger.Decide(ledger.Record{Operation: ad.op}, ad.agreement, command.WithChildren(ad.children), ledger.Moment{Now: ad.now})
	if err != nil {
		return nil
	}
	return result
}

// endOfWait names the end of a wait, rounded up so that nobody comes back early.
func endOfWait(now time.Time, wait time.Duration) string {
	const almost = time.Second - 1
	return fmt.Sprintf("%s (in %s)", Time(now.Add(wait+almost)), Span(max(wait+almost, time.Second).Truncate(time.Second)))
}
