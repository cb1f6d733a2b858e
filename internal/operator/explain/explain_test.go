package explain

import (
	"crypto/rand"
	"slices"
	"strings"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/ledger"
	"github.com/retryledger/retryledger/registry"
)

var (
	key    = &pb.OperationKey{Step: "shop/charge", Id: "1"}
	digest = &pb.Fingerprint{Scheme: "v1", Digest: []byte{1}}
)

// story makes a record by the ledger's own rules.
type story struct {
	t         *testing.T
	agreement *pb.Agreement
	record    ledger.Record
	now       time.Time
	permit    string
	claims    [][]byte
}

func newStory(t *testing.T, fields string) *story {
	agreements, err := registry.Parse("shop.yaml", []byte("workflow: shop\nsteps:\n  charge: {sender: orders, receiver: payments, grpc: /shop.Payments/Charge, "+fields+"}"))
	if err != nil {
		t.Fatal(err)
	}
	agreements[0].Revision = 1
	return &story{t: t, agreement: agreements[0], now: time.Date(2026, 3, 1, 6, 0, 0, 0, time.UTC)}
}

func token() []byte { return []byte(rand.Text()) }

func (s *story) do(item *pb.BatchItem) *pb.BatchResult {
	s.t.Helper()
	command, err := ledger.NewCommand(item)
	if err != nil {
		s.t.Fatal(err)
	}
	var result *pb.BatchResult
	if s.record, result, err = ledger.Decide(s.record, s.agreement, command, ledger.Moment{Now: s.now}); err != nil {
		s.t.Fatal(err)
	}
	return result
}

func (s *story) pass(d time.Duration) *story {
	var err error
	s.now = s.now.Add(d)
	if s.record, err = ledger.Advance(s.record, s.agreement, s.now); err != nil {
		s.t.Fatal(err)
	}
	return s
}

func (s *story) send() *story {
	req := &pb.RecordAttemptRequest{Key: key, Service: "orders", Revision: 1, Token: token(), Intent: pb.Intent_INTENT_SEND, Fingerprint: digest}
	s.permit = s.do(&pb.BatchItem{Request: &pb.BatchItem_RecordAttempt{RecordAttempt: req}}).GetRecordAttempt().GetAnswer().GetPermit()
	return s
}

func (s *story) claim() *story {
	req := &pb.ClaimRequest{Key: key, Service: "payments", Revision: 1, Token: token(), Permit: s.permit, Fingerprint: digest}
	s.do(&pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: req}})
	s.claims = append(s.claims, req.Token)
	return s
}

func (s *story) report(claim int, outcome pb.Outcome) *story {
	req := &pb.CompleteRequest{Key: key, Service: "payments", ClaimToken: s.claims[claim], Outcome: outcome, Result: &pb.Result{}}
	s.do(&pb.BatchItem{Request: &pb.BatchItem_Complete{Complete: req}})
	return s
}

func (s *story) verdict(kind pb.VerdictKind, dryRun bool) *pb.ResolveResponse {
	req := &pb.ResolveRequest{Key: key, Token: token(), Kind: kind, ExaminedVersion: s.record.Version(), By: "on-call", Why: "looked", DryRun: dryRun}
	return s.do(&pb.BatchItem{Request: &pb.BatchItem_Resolve{Resolve: req}}).GetResolve()
}

func (s *story) resolve(kind pb.VerdictKind) *story {
	s.verdict(kind, false)
	return s
}

func (s *story) view() *pb.Operation { return ledger.View(s.record.Operation, s.agreement, s.now) }

// contradicted has an effect reported after a verdict denied it, while a second claim is in doubt.
func contradicted(t *testing.T) *story {
	return newStory(t, "").send().claim().pass(time.Minute).resolve(pb.VerdictKind_VERDICT_KIND_NOT_APPLIED).
		send().claim().pass(time.Minute).report(0, pb.Outcome_OUTCOME_COMPLETED)
}

func TestAdviceOffersOnlyVerdictsThatTheLedgerAccepts(t *testing.T) {
	t.Parallel()
	const uncertain = pb.Outcome_OUTCOME_UNCERTAIN
	for name, c := range map[string]struct {
		story          *story
		says, verdicts string
	}{
		"pending":    {newStory(t, "").send(), "not final: orders may try again", "cancelled"},
		"observed":   {newStory(t, "mode: observe").send(), "cannot tell", ""},
		"processing": {newStory(t, "").send().claim(), "Wait", ""},
		"lapsed":     {newStory(t, "").send().claim().pass(15500 * time.Millisecond), "after 2026-03-01 06:01:00 UTC (in 45s)", "completed"},
		"overdue":    {newStory(t, "").send().claim().pass(time.Minute), "records of payments", "completed not-applied failed"},
		"returned":   {newStory(t, "").send().claim().report(0, uncertain), "may or may not", "completed not-applied failed"},
		"repeatable": {newStory(t, "repeatable: 24h").send().claim().report(0, uncertain).pass(10 * time.Second), "run again, so a new call from orders", "completed"},
		"sealed":     {newStory(t, "").send().pass(10 * time.Second), "another round, from 2026-03-01 06:00:32 UTC (in 22s)", "cancelled"},
		"cooled":     {newStory(t, "").send().pass(time.Hour), "another round, from now on", "cancelled"},
		"spent":      {newStory(t, "max_rounds: 1").send().pass(time.Hour), "safe to send it under a new ID", "cancelled"},
		"cancelled":  {newStory(t, "").send().resolve(pb.VerdictKind_VERDICT_KIND_CANCELLED), "will not run", ""},
		"completed":  {newStory(t, "").send().claim().report(0, pb.Outcome_OUTCOME_COMPLETED), "gets the stored reply", ""},
		"expired":    {newStory(t, "").send().claim().report(0, pb.Outcome_OUTCOME_FAILED).pass(25 * time.Hour), "not the error, which is past keep_result", ""},
		"ruled out":  {newStory(t, "").send().claim().pass(time.Minute).resolve(pb.VerdictKind_VERDICT_KIND_NOT_APPLIED), "applied after all", "cancelled completed"},
		"denied":     {contradicted(t), "may have applied twice", "completed"},
	} {
		advice := Advise(c.story.view(), c.story.agreement, c.story.now)
		text, verdicts := strings.Join(advice.Paragraphs, " "), []string{}
		for _, action := range advice.Actions {
			text += " " + action.When
			if i := slices.Index(action.Command.Flags, "--as"); i >= 0 {
				verdicts = append(verdicts, action.Command.Flags[i+1])
				kind, _ := ParseVerdict(action.Command.Flags[i+1])
				if answer := c.story.verdict(kind, true).GetAnswer(); answer.GetDecision() != pb.Decision_DECISION_RECORDED {
					t.Errorf("%s: the ledger refuses %s: %v", name, action.Command.Line(), answer)
				}
			}
		}
		if got := strings.Join(verdicts, " "); !strings.Contains(text, c.says) || got != c.verdicts {
			t.Errorf("%s: offers %q and says %q; want %q and %q", name, got, text, c.verdicts, c.says)
		}
	}
}

func TestEffectAfterAVerdictOfFailedIsAdvisedAsApplied(t *testing.T) {
	t.Parallel()
	failed := func() *story {
		return newStory(t, "").send().claim().pass(time.Minute).resolve(pb.VerdictKind_VERDICT_KIND_FAILED)
	}
	for _, s := range []*story{failed().report(0, pb.Outcome_OUTCOME_COMPLETED), failed().resolve(pb.VerdictKind_VERDICT_KIND_COMPLETED)} {
		text := strings.Join(Advise(s.view(), s.agreement, s.now).Paragraphs, " ")
		if !strings.Contains(text, "The work applied") || strings.Contains(text, "needs a new ID") {
			t.Error(text)
		}
	}
}

func TestAdviceOnADuplicatePointsAtItsTwin(t *testing.T) {
	t.Parallel()
	for _, s := range []*story{
		newStory(t, "max_rounds: 1").send().pass(time.Hour),
		newStory(t, "").send().resolve(pb.VerdictKind_VERDICT_KIND_CANCELLED),
	} {
		op := s.view()
		op.DuplicateOf = "twin"
		advice := Advise(op, s.agreement, s.now)
		text := strings.Join(advice.Paragraphs, " ")
		if !strings.Contains(text, "the work may have") || strings.Contains(text, "safe") || advice.Actions[0].Command.Key.GetId() != "twin" {
			t.Errorf("the advice is %v", advice)
		}
	}
}

func TestAdviceWaitsUntilRunTimeoutIsWritten(t *testing.T) {
	t.Parallel()
	s := newStory(t, "").send().claim()
	s.now = s.now.Add(time.Hour)
	actions := Advise(s.view(), s.agreement, s.now).Actions
	if len(actions) != 2 || actions[1].Command.Verb != "show" {
		t.Errorf("actions = %v, want completed and another look", actions)
	}
}

func TestAdvicePointsAtChildrenThatMatter(t *testing.T) {
	t.Parallel()
	s := newStory(t, "").send().claim().pass(time.Minute)
	for state, want := range map[pb.State]string{
		pb.State_STATE_COMPLETED:   "called shop/child 7, which applied",
		pb.State_STATE_UNCERTAIN:   "called shop/child 7, which is UNCERTAIN and may yet apply",
		pb.State_STATE_NOT_APPLIED: "",
	} {
		advice := Advise(s.view(), s.agreement, s.now, &pb.Operation{Key: &pb.OperationKey{Step: "shop/child", Id: "7"}, State: state})
		deniable := len(advice.Actions) == 3
		if text := strings.Join(advice.Paragraphs, " "); !strings.Contains(text, want) || deniable != (want == "") {
			t.Errorf("%v: %d actions, and %s", state, len(advice.Actions), text)
		}
	}
}

func TestTimelinePutsCauseBeforeEffectWithinOneInstant(t *testing.T) {
	t.Parallel()
	s := newStory(t, "cooldown: 1s").send()
	// With no sweep in between, one write ends round 1 and opens round 2.
	s.now = s.now.Add(time.Minute)
	s.send().claim().claim().report(0, pb.Outcome_OUTCOME_UNCERTAIN).resolve(pb.VerdictKind_VERDICT_KIND_COMPLETED)
	var got []string
	for _, event := range Timeline(s.view(), s.agreement) {
		got = append(got, event.Text)
	}
	want := []string{
		"attempt 1 sent by orders, in round 1",
		"attempt 1 closed with no word from its sender",
		"round 1 ended: no time was left for another attempt",
		"attempt 2 sent by orders, in round 2",
		"attempt 2 claimed by payments",
		"the claim of attempt 2 reported UNCERTAIN",
		"attempt 2 reached the guard and got no claim",
		"attempt 2 ended",
		"finding undeclared_retry: an unnamed layer resent a request under a permit that had already arrived",
		"verdict by on-call: completed",
		"round 2 ended: the operation was settled",
	}
	if !slices.Equal(got, want) {
		t.Errorf("timeline:\n%s\nwant:\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

func TestDenyingAReportedEffectIsRefusedInWords(t *testing.T) {
	t.Parallel()
	s, kind := contradicted(t), pb.VerdictKind_VERDICT_KIND_FAILED
	if got := Refusal(kind, s.verdict(kind, false), s.now); !strings.Contains(got, "Only completed is accepted") {
		t.Error(got)
	}
}

func TestEveryFindingStopReasonAndBodyHasWords(t *testing.T) {
	t.Parallel()
	for n, name := range pb.FindingKind_name {
		if n > 0 && findingSentence(pb.FindingKind(n)) == "" {
			t.Errorf("%s has no words", name)
		}
	}
	for n, name := range pb.StopReason_name {
		if n > 0 && stopReasons[pb.StopReason(n)] == "" {
			t.Errorf("%s has no words", name)
		}
	}
	for n, name := range pb.Body_name {
		if n > 0 && Body(pb.Body(n)) == "" {
			t.Errorf("%s has no words", name)
		}
	}
}

func TestReferenceHasANameOnlyIfOneCanBeMeant(t *testing.T) {
	for text, want := range map[string][2]string{
		"invoice=8472": {"invoice", "8472"}, "8472": {"", "8472"}, "=a=b": {"", "a=b"}, "YQ==": {"", "YQ=="}, "token=YQ==": {"token", "YQ=="},
	} {
		if ref := ParseReference(text); [2]string{ref.GetName(), ref.GetValue()} != want {
			t.Errorf("%s reads as %v, want %q", text, ref, want)
		}
	}
}

func TestAdviceFollowsAChildsContradictionToItsParent(t *testing.T) {
	t.Parallel()
	s := newStory(t, "max_rounds: 1").send().pass(time.Hour)
	parent := s.view()
	child := &pb.Operation{
		Key: &pb.OperationKey{Step: "shop/child", Id: "7"}, Parent: parent.GetKey(), State: pb.State_STATE_COMPLETED,
		Findings: []*pb.Finding{{Kind: pb.FindingKind_FINDING_KIND_CONTRADICTION}},
	}
	says := func(op *pb.Operation, want string, children ...*pb.Operation) {
		t.Helper()
		text := strings.Join(Advise(op, s.agreement, s.now, children...).Paragraphs, " ")
		if !strings.Contains(text, want) || len(children) > 0 && strings.Contains(text, "it is safe") {
			t.Errorf("want %q in: %s", want, text)
		}
	}
	says(parent, "it is safe to send it under a new ID")
	says(parent, "shop/child 7, which was later found to have applied", child)
	says(child, "does not change its parent, "+Key(parent.GetKey()))
	parent.Successor = "next"
	says(parent, "went on as next, which would apply it again", child)
	if text := Contradiction("next"); !strings.Contains(text, "went on as next, which may have applied it again") {
		t.Errorf("a contradiction does not name the successor: %s", text)
	}
}
