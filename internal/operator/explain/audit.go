package explain

import (
	"fmt"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

// AuditCheck is one of a step's three checks, with what it sets out to show.
type AuditCheck struct {
	Title string
	*pb.AuditCheck
}

// AuditChecks lists a step's checks.
func AuditChecks(step *pb.StepAudit) []AuditCheck {
	return []AuditCheck{
		{"No overlapping retries", step.GetRetries()},
		{"Complete logs, matching IDs, unchanged payloads", step.GetLogs()},
		{"The thread says who retries", step.GetThread()},
	}
}

// auditSentences has {layer} and {detail} where an entry's go.
var auditSentences = map[pb.AuditKind]string{
	pb.AuditKind_AUDIT_KIND_PASSIVE_RETRY:          "{layer} retried, or asked to, though it is not the owner",
	pb.AuditKind_AUDIT_KIND_UNDECLARED_RETRY:       "{layer} resent a request under a permit that had arrived already",
	pb.AuditKind_AUDIT_KIND_OVERLAP:                "{layer} started an attempt while another was open or running",
	pb.AuditKind_AUDIT_KIND_TOO_MANY_ATTEMPTS:      "{layer} went beyond max_attempts or max_rounds",
	pb.AuditKind_AUDIT_KIND_APPLIED_TWICE:          "an attempt by {layer} applied work that another attempt applied too",
	pb.AuditKind_AUDIT_KIND_UNENFORCED_RERUN:       "{layer} repeated an ID from the observed period after enforcing began, and the work ran again",
	pb.AuditKind_AUDIT_KIND_PAYLOAD_CHANGED:        "{layer} sent a different payload under a known ID",
	pb.AuditKind_AUDIT_KIND_NO_PERMIT:              "{layer} sent a request that was never logged",
	pb.AuditKind_AUDIT_KIND_UNGUARDED_RECEIVER:     "{layer} did the work without claiming it",
	pb.AuditKind_AUDIT_KIND_CONTRADICTION:          "an effect at {layer} was reported after it had been denied",
	pb.AuditKind_AUDIT_KIND_BROKEN_LOG:             "the stored attempt log has a hole",
	pb.AuditKind_AUDIT_KIND_ID_MISMATCH:            "the log is stored under another ID than the one in it",
	pb.AuditKind_AUDIT_KIND_NO_ID:                  "{layer} let through a request that had no ID",
	pb.AuditKind_AUDIT_KIND_BAD_ID:                 "{layer} let through a request whose ID was repeated, malformed or unreadable",
	pb.AuditKind_AUDIT_KIND_BAD_REQUEST:            "{layer} let through a request with no valid scope, or with a body that cannot be guarded",
	pb.AuditKind_AUDIT_KIND_CLIENT_TOO_OLD:         "the SDK or proxy of {layer} does not understand a field that the step sets",
	pb.AuditKind_AUDIT_KIND_MISSING_POST:           "{detail} has no post",
	pb.AuditKind_AUDIT_KIND_WRONG_POST:             "the post of {detail} does not name its owner",
	pb.AuditKind_AUDIT_KIND_BROKEN_THREAD:          "{detail}",
	pb.AuditKind_AUDIT_KIND_LATE_ARRIVAL:           "a send by {layer} arrived after its permit became void",
	pb.AuditKind_AUDIT_KIND_UNWITNESSED_END:        "{layer} never logged the end of an attempt, which closed at its deadline",
	pb.AuditKind_AUDIT_KIND_LAPSED_LEASE:           "{layer} let a lease end with no report",
	pb.AuditKind_AUDIT_KIND_IGNORED_FIELDS_CHANGED: "attempts by {layer} differed, but only in ignored fields",
	pb.AuditKind_AUDIT_KIND_REPEATED_EFFECT:        "an attempt by {layer} applied again, as a repeatable step allows",
	pb.AuditKind_AUDIT_KIND_FOLDED_ATTEMPTS:        "{layer} outgrew the log, so some attempts are only counted",
	pb.AuditKind_AUDIT_KIND_OTHER_KEY:              "{layer} changed its fingerprint key, so two payloads cannot be compared",
	pb.AuditKind_AUDIT_KIND_RERUN_IN_DOUBT:         "{layer} retried work that may have applied, which enforcing would leave uncertain",
	pb.AuditKind_AUDIT_KIND_RERUN_AFTER_REJECTION:  "{layer} succeeded after a rejection, which enforcing would have replayed",
	pb.AuditKind_AUDIT_KIND_DUPLICATE:              "{layer} gave a new ID to a request whose earlier call had no answer",
}

// AuditEntry says what happened and who did it, as a clause.
func AuditEntry(e *pb.AuditEntry) string {
	sentence, known := auditSentences[e.GetKind()]
	if !known {
		sentence = "{layer} did something that only a newer release can name"
	}
	layer := e.GetLayer()
	if layer == protocol.Anyone || layer == "" {
		layer = "an unnamed layer"
	}
	return strings.NewReplacer("{layer}", layer, "{detail}", e.GetDetail()).Replace(sentence)
}

// AuditGaps says, in sentences, what a step's audit cannot show, and what enforcing would change.
func AuditGaps(step *pb.StepAudit) []string {
	var gaps []string
	if t := step.GetPurgedBefore(); t != nil {
		gaps = append(gaps, fmt.Sprintf("Partly purged: operations that began before %s may have passed keep_log.", Time(t.AsTime())))
	}
	if step.GetObserved() {
		gaps = append(gaps, "Only observed, for some or all of the period: nothing was enforced, and a call may have gone unlogged.")
	}
	if n := step.GetSuspects().GetUncompared(); n > 0 {
		gaps = append(gaps, fmt.Sprintf("Not checked for suspects: %s could not be compared with earlier requests that had no answer, "+
			"as after an old SDK, a change of keys or a change of the fields that are compared.", Tally(n, "operation")))
	}
	if f := step.GetForecast(); f != nil {
		gaps = append(gaps, forecast(f))
	}
	if step.GetCounts().GetOperations() == 0 {
		gaps = append(gaps, "No operation is on record. Either none was made, or the calls bypass the guards.")
	}
	return gaps
}

// AuditSuspects introduces a step's suspects.
func AuditSuspects(s *pb.AuditSuspects) string {
	text := Tally(s.GetCount(), "operation") + " had the scope and request of an earlier one, whose caller cannot have known its outcome."
	if listed := uint64(len(s.GetListed())); listed < s.GetCount() {
		text += fmt.Sprintf(" These are the first %d; audit a shorter period for the rest.", listed)
	}
	return text
}

func forecast(f *pb.AuditForecast) string {
	observed := Tally(f.GetOperations(), "observed operation")
	if f.GetRefused() == 0 {
		return fmt.Sprintf("Enforcing would have refused nothing in %s.", observed)
	}
	var kinds []string
	for _, e := range f.GetRefusals() {
		kinds = append(kinds, enum.Word(e.GetKind())+" in "+Number(e.GetOperations()))
	}
	return fmt.Sprintf("Enforcing would have refused or held back a request in %s of %s: %s.", Number(f.GetRefused()), observed, strings.Join(kinds, ", "))
}

// AuditDeliveries says how often a step's operations were delivered:
// "90 delivered once; 1 delivered twice".
func AuditDeliveries(step *pb.StepAudit) string {
	var spread []string
	for n, operations := range step.GetByDeliveries() {
		if operations == 0 {
			continue
		}
		times := fmt.Sprintf("delivered %d times", n)
		if words := []string{"never delivered", "delivered once", "delivered twice"}; n < len(words) {
			times = words[n]
		} else if n == len(step.GetByDeliveries())-1 {
			times += " or more"
		}
		spread = append(spread, Number(operations)+" "+times)
	}
	return strings.Join(spread, "; ")
}

// AuditMeanDeliveries is the number of deliveries per operation, or a dash if there is no operation.
func AuditMeanDeliveries(c *pb.AuditCounts) string {
	if c.GetOperations() == 0 {
		return "–"
	}
	return fmt.Sprintf("%.3f", float64(c.GetDeliveries())/float64(c.GetOperations()))
}

// AuditSummary is a report's result, in a sentence or two.
func AuditSummary(report *pb.AuditReport) string {
	steps := func(applies func(*pb.StepAudit) bool) (n uint64) {
		for _, step := range report.GetSteps() {
			if applies(step) {
				n++
			}
		}
		return n
	}
	breached := steps(func(s *pb.StepAudit) bool { return s.GetResult() == pb.AuditResult_AUDIT_RESULT_BREACHED })
	purged := steps(func(s *pb.StepAudit) bool { return s.GetPurgedBefore() != nil })
	observed := steps((*pb.StepAudit).GetObserved)
	empty := steps(func(s *pb.StepAudit) bool { return s.GetCounts().GetOperations() == 0 })
	operations := Tally(report.GetCounts().GetOperations(), "operation")
	var suspects, uncompared uint64
	for _, step := range report.GetSteps() {
		suspects, uncompared = suspects+step.GetSuspects().GetCount(), uncompared+step.GetSuspects().GetUncompared()
	}
	var summary string
	switch report.GetResult() {
	case pb.AuditResult_AUDIT_RESULT_CLEAN:
		summary = fmt.Sprintf("Clean: no breach in %s.", operations)
	case pb.AuditResult_AUDIT_RESULT_PARTIAL:
		summary = fmt.Sprintf("Partial: no breach in the %s on record, but they cannot vouch for the whole period.", operations)
	case pb.AuditResult_AUDIT_RESULT_EMPTY:
		return "Empty: the period holds no operation, so nothing was checked."
	default:
		summary = fmt.Sprintf("Breached: in %s of %d, over %s.", Tally(breached, "step"), len(report.GetSteps()), operations)
	}
	for _, part := range []struct {
		label, noun string
		n           uint64
	}{
		{"Suspected of repeating another under a new ID", "operation", suspects},
		{"Not checked for suspects", "operation", uncompared},
		{"Unreadable", "row", report.GetUnreadableRows()},
		{"Partly purged", "step", purged},
		{"Only observed", "step", observed},
		{"With no operation", "step", empty},
	} {
		if part.n > 0 {
			summary += fmt.Sprintf(" %s: %s.", part.label, Tally(part.n, part.noun))
		}
	}
	return summary
}
