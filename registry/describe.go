package registry

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// describe puts a revision into plain sentences, one topic a line, for a
// reader who has seen nothing else. previous is nil for a new step.
func describe(previous, next *pb.Agreement) string {
	lines := []string{headline(previous, next)}
	topic := func(label, text string) {
		if text != "" {
			lines = append(lines, label+": "+text)
		}
	}
	topic("What changed", whatChanged(previous, next))
	if next.GetPaused() {
		topic("Paused", "Nothing new is sent or run until the step is resumed, whatever revision an operation began with. "+
			"Work that is running finishes, and replays, reports and verdicts go on. The pause uses up no round or cooldown.")
	}
	if next.GetUnguarded() {
		topic("Unguarded", "The step no longer guards any call that it was bound to. Such a call runs whatever its ID, even one that has run before.")
		return strings.Join(lines, "\n")
	}
	if next.GetRetired() {
		topic("Retired", "The step takes no new operations. Those under way finish under the revision they began with, "+
			"and their IDs still refuse to run again for as long as their logs are kept.")
		return strings.Join(lines, "\n")
	}
	topic("The call", theCall(next))
	if protocol.Observed(next) {
		topic("Only observed", "What follows is agreed but not enforced. Breaches are logged; "+
			"the ledger refuses, retries and replays nothing, and never says that nothing applied.")
	}
	topic("Who retries", whoRetries(next))
	topic("Who is passive", whoIsPassive(next))
	topic("Which ID", whichID(next))
	topic("Status check", statusCheck(next))
	topic("When to stop", whenToStop(next))
	topic("Retry ratio", retryRatio(next))
	topic("In doubt", whenInDoubt(next))
	topic("What is kept", whatIsKept(next))
	// On one line, so that a note cannot pass for another topic.
	topic("Note", strings.Join(strings.Fields(next.GetNote()), " "))
	return strings.Join(lines, "\n")
}

func headline(previous, next *pb.Agreement) string {
	verb := "changed"
	switch {
	case previous == nil:
		verb = "registered"
	case next.GetPaused() && !previous.GetPaused():
		verb = "paused"
	case previous.GetPaused() && !next.GetPaused():
		verb = "resumed"
	case next.GetUnguarded():
		verb = "let go of"
	case next.GetRetired() && !previous.GetRetired():
		verb = "retired"
	case previous.GetRetired() && !next.GetRetired():
		verb = "reopened"
	}
	return fmt.Sprintf("%s %s the step %s. This is revision %d.",
		cmp.Or(authorOf(next), "An unnamed author"), verb, next.GetStep(), next.GetRevision())
}

func whatChanged(previous, next *pb.Agreement) string {
	if previous == nil {
		return ""
	}
	var sentences []string
	for _, c := range Diff(previous, next) {
		switch {
		case c.Field == "retired", c.Field == "unguarded", c.Field == "paused": // other lines say so
		case c.Field == "note" && c.To == "":
			sentences = append(sentences, "The note was removed.")
		case c.Field == "note":
			sentences = append(sentences, "The note is new.")
		case c.From == "":
			sentences = append(sentences, fmt.Sprintf("%s is now %s.", c.Field, c.To))
		case c.To == "":
			sentences = append(sentences, fmt.Sprintf("%s is no longer set; it was %s.", c.Field, c.From))
		default:
			sentences = append(sentences, fmt.Sprintf("%s went from %s to %s.", c.Field, c.From, c.To))
		}
	}
	if len(sentences) == 0 {
		return ""
	}
	return strings.Join(sentences, " ") + " Operations that began earlier keep their own revision."
}

func theCall(a *pb.Agreement) string {
	sender := a.GetSender()
	if protocol.FromAnyone(a) {
		sender = "Any caller"
	}
	var text string
	switch {
	case a.GetFunction():
		text = fmt.Sprintf("Work is handed to a function in %s, by a queue for example.", a.GetReceiver())
	case a.GetGrpc() != "":
		text = fmt.Sprintf("%s calls %s with the gRPC method %s.", sender, a.GetReceiver(), a.GetGrpc())
	default:
		text = fmt.Sprintf("%s calls %s over HTTP with %s.", sender, a.GetReceiver(), a.GetHttp())
	}
	if a.GetParent() != "" {
		text += fmt.Sprintf(" The call is made from the handler of %s.", a.GetParent())
	}
	if a.GetExternal() {
		text += fmt.Sprintf(" %s is a third party that never calls the ledger, so %s records its answers.", a.GetReceiver(), sender)
	}
	return text
}

func whoRetries(a *pb.Agreement) string {
	switch {
	case protocol.FromAnyone(a):
		return "The callers do. They hold no permits, so the ledger logs each arrival but cannot limit how often they come."
	case protocol.ReceiverOwns(a):
		return fmt.Sprintf("Only %s, the receiver, which runs its handler again. %s sends once and then waits.", a.GetReceiver(), a.GetSender())
	}
	return fmt.Sprintf("Only %s, the sender.", a.GetSender())
}

func whoIsPassive(a *pb.Agreement) string {
	other := a.GetReceiver()
	if protocol.ReceiverOwns(a) {
		other = a.GetSender()
	}
	return english.WordSeries(append([]string{other}, a.GetPassive()...), "and") + " must not retry, and nor must anything else on the path."
}

func whichID(a *pb.Agreement) string {
	header := protocol.IDHeader(a) + " metadata"
	if a.GetHttp() != "" {
		header = http.CanonicalHeaderKey(protocol.IDHeader(a)) + " header"
	}
	field := "the request's " + a.GetIdField() + " field"
	var sources []string
	switch {
	case a.GetFunction():
		sources = []string{fmt.Sprintf("the one that %s gives with the work, such as a message's ID", a.GetReceiver())}
	case protocol.FromAnyone(a) && a.GetIdField() != "" && a.GetHttp() != "":
		sources = []string{field}
	case protocol.FromAnyone(a):
		sources = []string{"the one in the caller's " + header}
		if a.GetIdField() != "" {
			sources = append(sources, field)
		}
	default:
		sources = []string{fmt.Sprintf("the one that %s gives with the call", a.GetSender())}
		if a.GetIdField() != "" {
			sources = append(sources, field)
		}
		sources = append(sources, "the key in its "+header)
		if a.GetParent() != "" {
			sources = append(sources, "one derived from the operation of "+a.GetParent())
		}
	}
	missing := "A call with no ID is refused."
	if a.GetGenerateId() {
		missing = "A call with no ID gets a random one, which covers that call only."
	}
	text := fmt.Sprintf("T%s. %s Every attempt carries the same ID and the same request", strings.Join(sources, ", or else ")[1:], missing)
	if headers := a.GetMatchHeaders(); len(headers) > 0 {
		text += ", with the same " + english.WordSeries(headers, "and")
	}
	if ignored := a.GetIgnoreFields(); slices.Contains(ignored, wholeBody) {
		text += ", apart from its body"
	} else if len(ignored) > 0 {
		text += ", apart from " + english.WordSeries(ignored, "and")
	}
	text += "; a different request under a known ID is a conflict."
	if a.GetRefuseDuplicates() {
		text += " A new ID with the same scope and request as an operation that is in flight, is uncertain, or completed with its reply lost " +
			"is refused as a duplicate, and its caller is told uncertain."
	}
	switch {
	case a.GetSendKey() == pb.SendKey_SEND_KEY_AS_IS:
		text += fmt.Sprintf(" %s gets the request as %s built it, with its own key in the %s.", a.GetReceiver(), a.GetSender(), header)
	case a.GetExternal():
		text += fmt.Sprintf(" %s gets an idempotency key derived from the ID, in the %s.", a.GetReceiver(), header)
	}
	return text
}

func statusCheck(a *pb.Agreement) string {
	var check string
	switch {
	case protocol.FromAnyone(a):
		check = a.GetReceiver() + " asks the ledger before it runs any arrival"
	case protocol.ReceiverOwns(a):
		check = a.GetReceiver() + " asks the ledger before every rerun"
	default:
		check = a.GetSender() + " asks the ledger before every resend"
	}
	return fmt.Sprintf("%s, and the recorded state decides. To look without sending, "+
		"call Ledger.Status or run \"retryledger ops show %s ID\".", check, a.GetStep())
}

func whenToStop(a *pb.Agreement) string {
	if protocol.FromAnyone(a) {
		return "Once the outcome is completed or failed; after that a repeat only gets the recorded outcome."
	}
	text := fmt.Sprintf("At a completed or failed outcome, after %s of up to %s, or when the budget of %s is spent.",
		english.Plural(int(a.GetMaxAttempts()), "attempt", ""), showDuration(a.GetAttemptTimeout()), showDuration(a.GetBudget()))
	if a.GetMaxAttempts() > 1 {
		causes := []string{"a timeout", "a broken connection"}
		if protocol.ReceiverOwns(a) {
			causes = nil
		}
		if causes = slices.Concat(causes, a.GetRetryOn().GetNames()); len(causes) == 0 {
			text += " No error is retried."
		} else {
			text += fmt.Sprintf(" Another attempt follows only %s, after a pause that starts at up to %s and grows to at most %s.",
				english.WordSeries(causes, "or"), showDuration(a.GetBackoff().GetInitial()), showDuration(a.GetBackoff().GetMax()))
		}
	}
	if a.GetMaxRounds() == 1 {
		return text + " There is no second round."
	}
	return text + fmt.Sprintf(" Where that is safe, a new call may open another such round after %s, twice as long each time, up to %d rounds in all.",
		showDuration(a.GetCooldown()), a.GetMaxRounds())
}

func retryRatio(a *pb.Agreement) string {
	if a.RetryRatioPercent == nil {
		return ""
	}
	return fmt.Sprintf("Over all senders and servers, retries are held to %s of the first attempts of the last %d seconds; %d a second are always allowed. "+
		"This holds for operations that began earlier too.", showPercent(a.RetryRatioPercent), protocol.RatioSeconds, protocol.RetriesAlwaysAllowed)
}

func whenInDoubt(a *pb.Agreement) string {
	const escalated = "is not run again: it is reported as uncertain until a late reply, a verifier or a person settles it."
	text := "Work that may have applied " + escalated
	switch window := a.GetRepeatable(); {
	case window.GetForever():
		text = "Running twice is declared harmless, so work that may have applied can be run again at any time. Until it is settled, it is reported as uncertain."
	case window != nil:
		text = fmt.Sprintf("Running twice is declared harmless for %s from the first attempt. After that, work that may have applied %s", showPeriod(window), escalated)
	}
	if a.GetEffects() == pb.Effects_EFFECTS_GUARDED {
		text = "The handler's only effects are its guarded calls and its receipt. If none of those has applied, or still may, an error or a crash " +
			"means that nothing applied. Otherwise the work is reported as uncertain, and the handler may run again while the results of its calls are kept."
	}
	if statuses := a.GetNotAppliedOn().GetNames(); len(statuses) > 0 {
		text += fmt.Sprintf(" A status of %s means that the attempt applied nothing.", english.WordSeries(statuses, "or"))
	}
	if statuses := a.GetUncertainOn().GetNames(); len(statuses) > 0 {
		text += fmt.Sprintf(" A status of %s proves nothing, and leaves the attempt uncertain.", english.WordSeries(statuses, "or"))
	}
	if as := a.GetUncertainAs(); as != "" {
		text += fmt.Sprintf(" The application sees %s for an uncertain outcome, and %s when nothing applied.", as, protocol.NotAppliedAs(as))
	}
	return text
}

func whatIsKept(a *pb.Agreement) string {
	result := "The result is kept for " + showDuration(a.GetKeepResult()) + " after the operation ends"
	if !a.GetStoreResult() {
		result = "The outcome is kept but not the result"
	}
	if a.GetKeepLog().GetForever() {
		return result + ", and the log forever."
	}
	return fmt.Sprintf("%s, and the log for %s. After that the ID could run again. An uncertain operation is kept until it is settled.",
		result, showPeriod(a.GetKeepLog()))
}
