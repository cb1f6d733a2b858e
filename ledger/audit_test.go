package ledger_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/ledger"
	"github.com/retryledger/retryledger/registry"
)

const day = 24 * time.Hour

// scriptStart is when every script begins.
var scriptStart = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// posts dates the revisions that have no date yet, and posts them all.
func (s *script) posts() []*pb.Post {
	var (
		posts    []*pb.Post
		head     *pb.Post
		previous *pb.Agreement
	)
	for _, a := range s.revisions {
		if a.CreatedAt == nil {
			a.CreatedAt = timestamppb.New(scriptStart)
		}
		head, previous = registry.RevisionPost(head, previous, a), a
		posts = append(posts, head)
	}
	return posts
}

func (s *script) auditOf(from time.Time, posts []*pb.Post, ops ...*pb.Operation) *pb.AuditReport {
	audit := ledger.NewAudit(s.revisions, from, s.now.Add(tick), s.now)
	for _, post := range posts {
		audit.AddPost("checkout", post)
	}
	for _, op := range ops {
		audit.Add(op)
	}
	return audit.Report(s.now)
}

func (s *script) audit() *pb.StepAudit {
	return s.auditOf(scriptStart, s.posts(), s.record.Operation).Steps[0]
}

// entries is a step's breaches, a bar, and what is tolerated, each as "KIND layer".
func entries(step *pb.StepAudit) string {
	list := func(entries []*pb.AuditEntry) string {
		var names []string
		for _, e := range entries {
			names = append(names, strings.TrimSpace(short(e.Kind, "AUDIT_KIND_")+" "+e.Layer+e.Detail))
		}
		return strings.Join(names, ", ")
	}
	return strings.TrimSpace(list(slices.Concat(step.Retries.Breaches, step.Logs.Breaches, step.Thread.Breaches)) + " | " + list(step.Tolerated))
}

func (s *script) succeed(sent reply) { s.complete(s.claim(sent).is("GRANTED"), "COMPLETED") }

// observedFailures makes n sends that each fail before the next.
func (s *script) observedFailures(n int) {
	for range n {
		s.end(s.ask(), "UNAVAILABLE", watching)
	}
}

// reportLate makes two calls 10ms apart, whose reports both come after that.
func (s *script) reportLate(timed option, firstOutcome, secondOutcome string) {
	_, first := s.run()
	s.pass(10 * time.Millisecond)
	_, second := s.run()
	s.pass(10 * time.Millisecond)
	s.complete(first, firstOutcome, timed)
	s.complete(second, secondOutcome, timed)
}

func elapsed(d time.Duration) option { return with("elapsed", d) }

func ignoring(text string) option { return with("fingerprint.whole_digest", []byte(text)) }

func TestAuditTellsBreachesFromTheSystemAtWork(t *testing.T) {
	for name, c := range map[string]struct {
		rules []string
		play  func(s *script)
		want  string
	}{
		"the happy path":                {nil, func(s *script) { s.succeed(s.ask()) }, "|"},
		"every attempt of a round":      {nil, func(s *script) { s.succeed(s.retry(s.retry(s.ask()))) }, "|"},
		"an attempt that is still open": {nil, func(s *script) { s.ask() }, "|"},
		"slow work after a timeout": {nil, func(s *script) {
			s.run()
			s.pass(attemptTimeout)
		}, "|"},
		"a late arrival": {nil, func(s *script) {
			first := s.ask()
			s.retry(first)
			s.claim(first).is("REFUSED VOID_PERMIT")
		}, "| LATE_ARRIVAL orders"},
		"a dead sender": {nil, func(s *script) {
			s.ask()
			s.sweep(budget)
		}, "| UNWITNESSED_END orders"},
		"an end that is logged after the next attempt began": {nil, func(s *script) {
			first := s.ask()
			s.pass(attemptTimeout + maxBackoff)
			s.succeed(s.ask().is("SEND"))
			s.pass(time.Minute)
			s.end(first, "DEADLINE_EXCEEDED")
		}, "|"},
		"a repeat after a lapsed lease": {[]string{patient, "repeatable: 24h"}, func(s *script) {
			sent, claim := s.run()
			s.sweep(lease)
			s.succeed(s.retry(sent))
			s.complete(claim, "COMPLETED")
		}, "| LAPSED_LEASE payments, REPEATED_EFFECT orders"},
		"a change in ignored fields": {nil, func(s *script) {
			s.end(s.ask(ignoring("noon")), "UNAVAILABLE", ignoring("noon"))
			s.pass(maxBackoff)
			s.ask(ignoring("later")).is("SEND")
		}, "| IGNORED_FIELDS_CHANGED orders"},
		"an owning receiver, whose fingerprint is not the sender's": {[]string{"owner: receiver"}, func(s *script) {
			reporting("NOT_APPLIED")(s)
			s.pass(maxBackoff)
			s.succeed(s.ask(from("payments"), payload("amount 100, as received")).is("SEND"))
		}, "|"},
		"callers with no permits, who come often": {[]string{anyone}, func(s *script) {
			for range 105 {
				s.complete(s.claim(noPermit), "NOT_APPLIED")
			}
		}, "| FOLDED_ATTEMPTS *"},
		"a refused retry by the receiver": {nil, func(s *script) {
			s.ask()
			s.ask(from("payments"))
		}, "PASSIVE_RETRY payments |"},

		"observed: a retry while the work runs": {[]string{observe}, func(s *script) {
			sent, _ := s.run()
			s.pass(attemptTimeout)
			s.end(sent, "DEADLINE_EXCEEDED")
		}, "OVERLAP orders |"},
		"observed: a hedge": {[]string{observe}, func(s *script) {
			first := s.ask()
			s.pass(50 * time.Millisecond)
			s.ask()
			s.pass(1500 * time.Millisecond)
			s.end(first, "CANCELLED", watching)
		}, "OVERLAP orders |"},
		"observed: a call whose receiver did without the ledger": {[]string{observe}, func(s *script) {
			s.ask()
			s.pass(50 * time.Millisecond)
			s.succeed(s.ask())
		}, "|"},
		"observed: an end that loses the race with the next send": {[]string{observe}, func(s *script) {
			first := s.ask()
			s.pass(time.Millisecond)
			s.ask()
			s.pass(5 * time.Millisecond)
			s.end(first, "UNAVAILABLE", watching)
		}, "|"},
		"observed: a send that hangs past its deadline": {[]string{observe}, func(s *script) {
			first := s.ask()
			s.pass(2 * attemptTimeout)
			s.succeed(s.ask())
			s.pass(attemptTimeout)
			s.end(first, "DEADLINE_EXCEEDED", watching)
		}, "OVERLAP orders |"},
		"observed: max_attempts in each of two rounds": {[]string{observe}, func(s *script) {
			s.observedFailures(3)
			s.pass(cooldown)
			s.observedFailures(3)
		}, "|"},
		"observed: a fourth attempt within the cooldown": {[]string{observe}, func(s *script) {
			s.observedFailures(3)
			s.pass(cooldown - tick)
			s.observedFailures(1)
		}, "TOO_MANY_ATTEMPTS orders |"},
		"observed: a round too many": {[]string{observe, "max_rounds: 1"}, func(s *script) {
			s.observedFailures(1)
			s.pass(cooldown)
			s.observedFailures(1)
		}, "TOO_MANY_ATTEMPTS orders |"},
		"observed: the sender retries what the receiver owns": {[]string{observe, "owner: receiver"}, func(s *script) {
			s.observedFailures(2)
		}, "PASSIVE_RETRY orders |"},
		"observed: a proxy's resend runs again": {[]string{observe}, func(s *script) {
			sent := s.ask()
			s.succeed(sent)
			s.complete(s.claim(sent, with("resent_by", "envoy")), "COMPLETED")
		}, "UNDECLARED_RETRY envoy, APPLIED_TWICE envoy |"},
		"observed: a report that loses the race with the next call": {[]string{observe, "repeatable: 24h"}, func(s *script) {
			s.reportLate(elapsed(5*time.Millisecond), "COMPLETED", "COMPLETED")
		}, "| REPEATED_EFFECT orders"},
		"observed: the same, from a client that does not time its work": {[]string{observe, "repeatable: 24h"}, func(s *script) {
			s.reportLate(with("elapsed", nil), "COMPLETED", "COMPLETED")
		}, "| REPEATED_EFFECT orders"},
		"observed: work that lasts into the next call": {[]string{observe, "repeatable: 24h"}, func(s *script) {
			s.reportLate(elapsed(11*time.Millisecond), "COMPLETED", "COMPLETED")
		}, "OVERLAP orders | REPEATED_EFFECT orders"},
		"observed: a passive sender repeats a call that is over": {[]string{observe, "owner: receiver", "max_attempts: 1"}, func(s *script) {
			s.reportLate(elapsed(0), "FAILED", "FAILED")
			s.in("FAILED")
			s.found()
		}, "|"},
		"observed: it repeats one that still runs": {[]string{observe, "owner: receiver"}, func(s *script) {
			s.reportLate(elapsed(11*time.Millisecond), "FAILED", "FAILED")
		}, "PASSIVE_RETRY orders, OVERLAP orders |"},
		"observed: a retry after an error that proves nothing": {[]string{observe}, func(s *script) {
			s.reportLate(elapsed(0), "UNCERTAIN", "COMPLETED")
		}, "| RERUN_IN_DOUBT orders"},
		"observed: the same, on a repeatable step": {[]string{observe, "repeatable: 1h"}, func(s *script) {
			s.reportLate(elapsed(0), "UNCERTAIN", "COMPLETED")
		}, "|"},
		"observed: a retry after a release": {[]string{observe}, func(s *script) {
			s.reportLate(elapsed(0), "NOT_APPLIED", "COMPLETED")
		}, "|"},
		"observed: a success after a rejection": {[]string{observe}, func(s *script) {
			s.reportLate(elapsed(0), "FAILED", "COMPLETED")
		}, "| RERUN_AFTER_REJECTION orders"},
		"observed: a client that would ignore a field": {[]string{observe, "id_header: Event-Id"}, func(s *script) {
			s.succeed(s.ask())
		}, "CLIENT_TOO_OLD orders, CLIENT_TOO_OLD payments |"},
		"a stranger who was turned away, with another payload": {[]string{anyone}, func(s *script) {
			s.complete(s.claim(noPermit, payload("forged")), "NOT_APPLIED", status("UNAUTHENTICATED"))
			s.succeed(noPermit)
		}, "|"},
		"observed: a repeat after the window": {[]string{observe, "repeatable: 1h"}, func(s *script) {
			s.succeed(s.ask())
			s.pass(time.Hour)
			s.succeed(s.ask())
		}, "APPLIED_TWICE orders |"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := begin(t, c.rules...)
			c.play(s)
			step := s.audit()
			equal(t, "entries", entries(step), c.want)
			breached := !strings.HasPrefix(c.want, "|")
			equal(t, "breached", step.Result == pb.AuditResult_AUDIT_RESULT_BREACHED, breached)
			equal(t, "counted as breached", step.Counts.Breached == 1, breached)
		})
	}
}

func TestAuditReadsTheLogWhereNoFindingWasWritten(t *testing.T) {
	for want, forge := range map[string]func(op *pb.Operation){
		"PASSIVE_RETRY gateway |": func(op *pb.Operation) {
			op.Attempts[1].Layer, op.Attempts[1].Fingerprint = "gateway", op.ReceiverFingerprint
		},
		"UNDECLARED_RETRY * |":     func(op *pb.Operation) { op.Attempts[2].Arrivals = 2 },
		"OVERLAP orders |":         func(op *pb.Operation) { op.Attempts[0].End.Time = op.Attempts[2].StartedAt },
		"PAYLOAD_CHANGED orders |": func(op *pb.Operation) { op.Attempts[1].Fingerprint = fingerprint("amount 200") },
		"| OTHER_KEY orders": func(op *pb.Operation) {
			op.Attempts[1].Fingerprint.KeyId, op.Attempts[1].Fingerprint.Digest = "k2", []byte("x")
		},
		"NO_PERMIT orders |": func(op *pb.Operation) {
			op.Attempts[2].Deadline, op.Attempts[2].Fingerprint = nil, op.ReceiverFingerprint
		},
		"TOO_MANY_ATTEMPTS orders |": func(op *pb.Operation) { op.Revision = 2 },
		"BROKEN_LOG |, middle":       func(op *pb.Operation) { op.Attempts = slices.Delete(op.Attempts, 1, 2) },
		"BROKEN_LOG |, end":          func(op *pb.Operation) { op.Attempts = op.Attempts[:2] },
		"BROKEN_LOG |, all":          func(op *pb.Operation) { op.Attempts = nil },
		"BROKEN_LOG |, rounds":       func(op *pb.Operation) { op.Rounds = nil },
		"BROKEN_LOG |, fingerprint":  func(op *pb.Operation) { op.Attempts[0].Fingerprint = nil },
	} {
		s := begin(t)
		s.succeed(s.retry(s.retry(s.ask())))
		s.revise("max_attempts: 2")
		forge(s.record.Operation)
		expected, _, _ := strings.Cut(want, ", ")
		equal(t, want, entries(s.audit()), expected)
	}
}

func TestAuditCountsADeliveryToAnUnguardedReceiver(t *testing.T) {
	s := begin(t)
	s.end(s.ask(), "OK", watching, noOutcome)
	step := s.audit()
	equal(t, "deliveries", step.Counts.Deliveries, 1)
	equal(t, "operations delivered once", step.ByDeliveries[1], 1)
}

func TestAuditNeedsEachUsedRevisionPostedInAnIntactChain(t *testing.T) {
	s := begin(t)
	s.revise("owner: receiver")
	s.succeed(s.ask())
	s.revise(anyone)
	posts := s.posts()
	lookalike, err := registry.PersonPost(posts[0], &pb.AddPostRequest{Workflow: "checkout", Author: "mallory", Text: posts[1].Text}, s.now)
	equal(t, "error", err, nil)
	wrong, edited := proto.CloneOf(s.revisions[1]), proto.CloneOf(posts[2])
	wrong.Owner, edited.Text = pb.Owner_OWNER_SENDER, "Nobody retries."
	rehashed := proto.CloneOf(s.revisions[0])
	rehashed.Author = "mallory"

	for want, posts := range map[string][]*pb.Post{
		"|":                         posts[:2],
		"MISSING_POST revision 2 |": {posts[0], lookalike},
		"WRONG_POST revision 2 |":   {posts[0], registry.RevisionPost(posts[0], nil, wrong)},
		"BROKEN_THREAD post 3 was changed or is missing |":            {posts[0], posts[1], edited},
		"BROKEN_THREAD post 2 was changed or is missing |":            {posts[0], nil, posts[1]},
		"BROKEN_THREAD post 1 was changed: post 2 followed another |": {registry.RevisionPost(nil, nil, rehashed), posts[1]},
	} {
		equal(t, "entries", entries(s.auditOf(scriptStart, posts, s.record.Operation).Steps[0]), want)
	}
}

func TestAuditNeverCallsAPurgedObservedOrEmptyPeriodClean(t *testing.T) {
	result := func(r *pb.AuditReport) string { return short(r.Result, "AUDIT_RESULT_") }
	s := begin(t)
	s.succeed(s.ask())
	op, longAgo := s.record.Operation, scriptStart.Add(-400*day)
	equal(t, "no operations", result(s.auditOf(scriptStart, s.posts())), "EMPTY")
	s.pass(keepLog - tick)
	equal(t, "a step younger than keep_log", result(s.auditOf(longAgo, s.posts(), op)), "CLEAN")
	s.pass(day + tick)
	report := s.auditOf(longAgo, s.posts())
	equal(t, "an older step", result(report), "PARTIAL")
	equal(t, "purged before", report.Steps[0].PurgedBefore.AsTime(), scriptStart.Add(day))
	equal(t, "the part that is kept", result(s.auditOf(scriptStart.Add(day+tick), s.posts())), "EMPTY")

	for rule, want := range map[string]string{"keep_log: 2d": "PARTIAL", observe: "PARTIAL", "keep_log: forever": "CLEAN"} {
		s := begin(t, rule)
		s.pass(day)
		s.revise().CreatedAt = timestamppb.New(s.now)
		s.pass(5 * day)
		s.succeed(s.ask())
		equal(t, "since "+rule, result(s.auditOf(scriptStart, s.posts(), s.record.Operation)), want)
		equal(t, "after "+rule, result(s.auditOf(scriptStart.Add(day), s.posts(), s.record.Operation)), "CLEAN")
	}
	equal(t, "an unreadable row", result(s.auditOf(scriptStart, s.posts(), op, nil)), "BREACHED")
}

func TestAuditShowsUncertaintyThatIsOlderThanThePeriod(t *testing.T) {
	s := begin(t)
	s.run()
	s.pass(40 * day)
	step := s.auditOf(s.now.Add(-30*day), s.posts(), s.record.Operation).Steps[0]
	equal(t, "operations", step.Counts.Operations, 0)
	equal(t, "earlier", step.EarlierUnresolved, 1)
	equal(t, "oldest", step.OldestUncertain.GetId(), "order-1")
	equal(t, "since", step.OldestUncertainSince.AsTime(), scriptStart.Add(lease))
}

func TestAuditKeepsFewLayersAndExamplesButCountsAll(t *testing.T) {
	s := begin(t)
	s.claim(noPermit)
	var ops []*pb.Operation
	for i := range 1000 {
		op := proto.CloneOf(s.record.Operation)
		op.Findings[0].Layer = fmt.Sprint("proxy-", i)
		ops = append(ops, op)
	}
	breaches := s.auditOf(scriptStart, s.posts(), ops...).Steps[0].Logs.Breaches
	equal(t, "entries", len(breaches), 17)
	equal(t, "the rest", fmt.Sprint(breaches[0].Layer, breaches[0].Operations, len(breaches[0].Examples)), "*984 3")
}

func TestWorkThatAppliedTwiceIsNotCountedAsRecovered(t *testing.T) {
	s := begin(t, observe)
	s.observedFailures(1)
	s.succeed(s.ask())
	if c := s.audit().Counts; c.Recovered != 1 {
		t.Errorf("after one effect: %v, want 1 recovered", c)
	}
	s.succeed(s.ask())
	if c := s.audit().Counts; c.Recovered != 0 || c.Completed != 1 || c.Breached != 1 {
		t.Errorf("after two effects: %v, want 1 completed and breached, and none recovered", c)
	}
}

// The audit finds a finding's kind by its name.
func TestEveryKindOfFindingHasAnAuditKindOfItsName(t *testing.T) {
	for _, kind := range enum.Values[pb.FindingKind]() {
		if !enum.Known(enum.Named[pb.AuditKind](enum.Name(kind))) {
			t.Errorf("%v has none", kind)
		}
	}
}

func TestLateReportMakesNoOperationASuspectOfItself(t *testing.T) {
	s := begin(t)
	_, paused := s.run()
	s.sweep(runTimeout)
	s.resolve(s.look(), "NOT_APPLIED").is("RECORDED")
	s.sweep(cooldown)
	s.succeed(s.ask().is("SEND"))
	s.pass(time.Second)
	s.complete(paused, "NOT_APPLIED")

	s.posts()
	audit := ledger.NewAudit(s.revisions, scriptStart, s.now.Add(tick), s.now)
	audit.Add(s.record.Operation)
	if err := audit.NameSuspects(func(string, time.Time) ([]*pb.Operation, error) { return nil, nil }); err != nil {
		t.Fatal(err)
	}
	if suspects := audit.Report(s.now).Steps[0].Suspects; suspects != nil {
		t.Errorf("the suspects are %v", suspects)
	}
}
