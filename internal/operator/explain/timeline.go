package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/duration"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

// Kind is what an event is about, in one word.
type Kind string

// The kinds of event.
const (
	KindAttempt Kind = "attempt"
	KindForward Kind = "forward"
	KindClaim   Kind = "claim"
	KindRound   Kind = "round"
	KindFinding Kind = "finding"
	KindVerdict Kind = "verdict"
	KindErasure Kind = "erasure"
)

// Event is one thing that happened to an operation.
type Event struct {
	Time time.Time
	Kind Kind
	// Text says what happened, and stands alone.
	Text  string
	Facts []Fact
}

// Fact is a detail of an event, such as its trace.
type Fact struct{ Name, Value string }

// Timeline lists what happened to op, oldest first. The agreement is the
// revision that op began under.
func Timeline(op *pb.Operation, a *pb.Agreement) []Event {
	// One write can log several things at one instant. They are added cause
	// first, and the sort keeps that order.
	t := timeline{op: op, agreement: a}
	for _, attempt := range op.GetAttempts() {
		t.endRoundsBefore(int(attempt.GetRound()))
		t.attempt(attempt)
	}
	for _, f := range op.GetFindings() {
		t.finding(f)
	}
	for _, v := range op.GetVerdicts() {
		text := fmt.Sprintf("verdict by %s: %s", v.GetBy(), Verdict(v.GetKind()))
		if v.GetForced() {
			text = "forced " + text
		}
		t.add(v.GetTime(), KindVerdict, text, Fact{"why", v.GetWhy()})
	}
	t.endRoundsBefore(len(op.GetRounds()) + 1)
	if e := op.GetErasure(); e != nil {
		t.add(e.GetTime(), KindErasure, "result and references erased by "+e.GetBy(), Fact{"why", e.GetWhy()})
	}
	slices.SortStableFunc(t.events, func(a, b Event) int { return a.Time.Compare(b.Time) })
	return t.events
}

type timeline struct {
	op        *pb.Operation
	agreement *pb.Agreement
	events    []Event
	// rounds is how many rounds have had their end added.
	rounds int
}

// add appends an event, without the facts that have no value.
func (t *timeline) add(at *timestamppb.Timestamp, kind Kind, text string, facts ...Fact) {
	facts = slices.DeleteFunc(facts, func(f Fact) bool { return f.Value == "" })
	t.events = append(t.events, Event{Time: at.AsTime(), Kind: kind, Text: text, Facts: facts})
}

func (t *timeline) attempt(attempt *pb.Attempt) {
	name := fmt.Sprintf("attempt %d", attempt.GetNumber())
	if n := attempt.GetFolded(); n > 0 {
		t.add(attempt.GetStartedAt(), KindAttempt, Count(n, "earlier attempt")+" counted but not listed")
	}
	text := name + " sent by " + attempt.GetLayer()
	if attempt.GetLayer() == protocol.Anyone {
		text = name + " arrived from an unnamed caller"
	}
	if attempt.GetRound() > 0 {
		text += fmt.Sprintf(", in round %d", attempt.GetRound())
	}
	t.add(attempt.GetStartedAt(), KindAttempt, text,
		Fact{"fingerprint", fingerprint(attempt.GetFingerprint().GetDigest())},
		Fact{"with ignored fields", fingerprint(attempt.GetFingerprint().GetWholeDigest())},
		Fact{"trace", attempt.GetTraceId()})
	for _, f := range attempt.GetForwards() {
		t.add(f.GetTime(), KindForward, name+" forwarded by "+f.GetLayer())
	}
	unclaimed := attempt.GetArrivals()
	if c := attempt.GetClaim(); c != nil {
		t.claim(name, c)
		unclaimed -= min(unclaimed, 1)
	}
	if unclaimed > 0 {
		t.add(attempt.GetLastArrivalAt(), KindAttempt, name+" reached the guard and got no claim",
			Fact{"arrivals in all", fmt.Sprint(attempt.GetArrivals())})
	}
	if end := attempt.GetEnd(); end != nil {
		t.end(name, end)
	}
}

// fingerprint shortens a digest to what the eye can compare.
func fingerprint(digest []byte) string { return fmt.Sprintf("%.6x", digest) }

func (t *timeline) end(name string, end *pb.AttemptEnd) {
	text := name + " ended"
	switch {
	case end.GetWitness() == pb.Witness_WITNESS_NOBODY:
		text = name + " closed with no word from its sender"
	case end.GetStatus() != "":
		text += " with " + end.GetStatus()
	}
	if end.GetNoRetry() {
		text += ", and the receiver asked for no retry"
	}
	facts := []Fact{{"elapsed", Span(end.GetElapsed().AsDuration())}}
	if len(t.op.GetRounds()) > 0 {
		facts = append(facts, Fact{"budget left", Span(end.GetRemainingBudget().AsDuration())})
	}
	if pause := end.GetRetryAfter().AsDuration(); pause > 0 {
		facts = append(facts, Fact{"retry after", Span(pause)})
	}
	t.add(end.GetTime(), KindAttempt, text, facts...)
}

func (t *timeline) claim(name string, c *pb.Claim) {
	text := name + " claimed by " + protocol.Claimant(t.agreement)
	if t.agreement.GetExternal() {
		text += " for " + t.agreement.GetReceiver()
	}
	t.add(c.GetGrantedAt(), KindClaim, text, Fact{"instance", c.GetInstance()})
	if c.GetLapsed() {
		text := "the lease of " + name + " lapsed with no report"
		if n := c.GetLateRenewals(); n > 0 {
			text += fmt.Sprintf("; its claimant was still alive (%s)", Count(n, "late renewal"))
		}
		t.add(c.GetLeaseUntil(), KindClaim, text)
	}
	if c.GetOverdue() {
		limit := t.agreement.GetRunTimeout().AsDuration()
		t.add(timestamppb.New(c.GetGrantedAt().AsTime().Add(limit)), KindClaim,
			fmt.Sprintf("%s passed run_timeout (%s), so its work is taken to be over", name, duration.Format(limit)))
	}
	for _, r := range c.GetReports() {
		text := fmt.Sprintf("the claim of %s reported %s", name, enum.Name(r.GetOutcome()))
		if r.GetExplicit() {
			text += ", which it did not infer from the status"
		}
		switch uncertain := r.GetOutcome() == pb.Outcome_OUTCOME_UNCERTAIN; {
		case r.GetUnlessCalled() != pb.Outcome_OUTCOME_UNSPECIFIED && uncertain:
			text = fmt.Sprintf("the handler of %s ended in an error after a call that has applied, or still may, so UNCERTAIN was recorded", name)
		case r.GetCorrected() != pb.Outcome_OUTCOME_UNSPECIFIED && uncertain:
			text = fmt.Sprintf("the claim of %s reported %s, which its status does not prove, so UNCERTAIN was recorded",
				name, enum.Name(r.GetCorrected()))
		case r.GetCorrected() != pb.Outcome_OUTCOME_UNSPECIFIED:
			text = fmt.Sprintf("the handler of %s returned a success after it was fenced, with no call or receipt that applied, so NOT_APPLIED was recorded", name)
		}
		t.add(r.GetTime(), KindClaim, text, Fact{"status", r.GetStatus()})
	}
}

// findingSentences has the findings that a timeline words otherwise than [auditSentences] does.
var findingSentences = map[pb.FindingKind]string{
	pb.FindingKind_FINDING_KIND_PASSIVE_RETRY:      "{layer} tried to send, but does not own the retries",
	pb.FindingKind_FINDING_KIND_UNDECLARED_RETRY:   "{layer} resent a request under a permit that had already arrived",
	pb.FindingKind_FINDING_KIND_PAYLOAD_CHANGED:    "{layer} used this ID with a different payload",
	pb.FindingKind_FINDING_KIND_LATE_ARRIVAL:       "a request from {layer} arrived after its permit became void",
	pb.FindingKind_FINDING_KIND_NO_PERMIT:          "a request from {layer} arrived with no valid permit",
	pb.FindingKind_FINDING_KIND_UNGUARDED_RECEIVER: "{layer} answered with success and never claimed",
	pb.FindingKind_FINDING_KIND_DUPLICATE:          "{layer} gave this ID to the request of another operation, whose caller had no answer",
	pb.FindingKind_FINDING_KIND_UNENFORCED_RERUN:   "{layer} repeated this ID after enforcing began, and the work ran again",
}

// findingSentence is empty for a kind that this release does not know.
func findingSentence(kind pb.FindingKind) string {
	return cmp.Or(findingSentences[kind], auditSentences[enum.Named[pb.AuditKind](enum.Name(kind))])
}

func (t *timeline) finding(f *pb.Finding) {
	layer := f.GetLayer()
	if layer == protocol.Anyone {
		layer = "an unnamed layer"
	}
	var facts []Fact
	if f.GetAttempt() > 0 {
		facts = append(facts, Fact{"attempt", fmt.Sprint(f.GetAttempt())})
	}
	if f.GetCount() > 1 {
		facts = append(facts, Fact{"times", fmt.Sprint(f.GetCount())}, Fact{"latest", Time(f.GetLastAt().AsTime())})
	}
	breach := strings.ReplaceAll(cmp.Or(findingSentence(f.GetKind()), "by {layer}"), "{layer}", layer)
	t.add(f.GetFirstAt(), KindFinding, "finding "+enum.Word(f.GetKind())+": "+breach, facts...)
}

var stopReasons = map[pb.StopReason]string{
	pb.StopReason_STOP_REASON_SETTLED:        "the operation was settled",
	pb.StopReason_STOP_REASON_NOT_RETRYABLE:  "the last status is not in retry_on, or the receiver asked for no retry",
	pb.StopReason_STOP_REASON_ATTEMPTS_SPENT: "max_attempts were made",
	pb.StopReason_STOP_REASON_BUDGET_SPENT:   "no time was left for another attempt",
	pb.StopReason_STOP_REASON_RETRY_AFTER:    "the receiver asked for a pause that outlasts the budget",
	pb.StopReason_STOP_REASON_GAVE_UP:        "the caller gave up",
	pb.StopReason_STOP_REASON_NEVER_CLAIMED:  "the one send never reached the receiver, which owns the retries",
	pb.StopReason_STOP_REASON_CANCELLED:      "the operation was cancelled",
	pb.StopReason_STOP_REASON_UNCERTAIN:      "the work may have applied, so another attempt was not safe",
	pb.StopReason_STOP_REASON_RETRY_RATIO:    "the step's retries had used up its retry_ratio",
	pb.StopReason_STOP_REASON_PAUSED:         "the step, or one that its handler calls, was paused; the round does not count",
}

func (t *timeline) endRoundsBefore(number int) {
	for rounds := t.op.GetRounds(); t.rounds < min(number-1, len(rounds)); t.rounds++ {
		if round := rounds[t.rounds]; round.GetEndedAt() != nil {
			why := cmp.Or(stopReasons[round.GetStopReason()], round.GetStopReason().String())
			t.add(round.GetEndedAt(), KindRound, fmt.Sprintf("round %d ended: %s", t.rounds+1, why))
			if denied := round.GetNextDeniedAt(); denied != nil {
				t.add(denied, KindRound, fmt.Sprintf("a call was denied round %d: %s", t.rounds+2, stopReasons[pb.StopReason_STOP_REASON_RETRY_RATIO]))
			}
		}
	}
}
