package ledger_test

import (
	"bytes"
	"errors"
	"fmt"
	"strconv"
	"testing"
	"time"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/ledger"
)

func TestRetentionCountsFromTheFinalState(t *testing.T) {
	s := begin(t, "budget: 2s", "lease: 2s", "keep_result: 4s", "keep_log: 8s")
	sent, claim := s.run()
	for range 20 {
		s.sweep(time.Second)
		s.renew(claim).is("GRANTED")
	}
	s.complete(claim, "COMPLETED", result("charged"))
	s.sweep(4*time.Second - tick)
	s.claim(sent).replays("charged")
	s.pass(tick)
	s.ask().replaysNoBody("EXPIRED")
	s.sweep(4*time.Second - tick)
	s.in("COMPLETED")
	s.sweep(tick)
	equal(t, "record", s.record, ledger.Record{})
	s.sweep(tick)
	s.status().is("error UNKNOWN_OPERATION").says("does not prove")
}

func TestOnlyWhatIsFinalIsPurged(t *testing.T) {
	inEveryState(t, func(s *script, state string, _, _ reply) {
		s.sweep(keepLog)
		s.in(map[string]string{
			"PENDING": "NOT_APPLIED", "PROCESSING": "UNCERTAIN", "UNCERTAIN": "UNCERTAIN",
			"COMPLETED": "UNSPECIFIED", "FAILED": "UNSPECIFIED", "NOT_APPLIED": "UNSPECIFIED",
		}[state])
	})
}

func TestLogCanBeKeptForever(t *testing.T) {
	s := begin(t, "keep_log: forever")
	reach["COMPLETED"](s)
	s.sweep(100 * keepLog)
	s.ask().replaysNoBody("EXPIRED")
}

func TestReleasedOperationWithoutPermitsAgesFromItsRelease(t *testing.T) {
	s := begin(t, anyone)
	claim := s.claim(noPermit)
	s.pass(time.Hour)
	s.complete(claim, "NOT_APPLIED")
	s.sweep(keepLog - tick)
	s.in("PENDING")
	s.sweep(tick)
	s.in("UNSPECIFIED")
}

func TestLateCancellationIsKeptInFull(t *testing.T) {
	s := begin(t)
	reach["NOT_APPLIED"](s)
	s.pass(keepLog - time.Second)
	s.cancel().is("RECORDED")
	s.sweep(keepLog - tick)
	s.ask().is("NOT_APPLIED CANCELLED")
}

func TestDeadlineBetweenTwoTicksIsDueAtTheLater(t *testing.T) {
	s := begin(t)
	s.agreement().Budget.Nanos = 500
	s.ask()
	equal(t, "due", ledger.Due(s.record.Operation, s.agreement()), s.now.Add(budget+tick))
}

func TestErasureRemovesTheBodyAndStillRefusesARerun(t *testing.T) {
	s := begin(t)
	_, claim := s.run(references("7"))
	s.complete(claim, "COMPLETED", result("charged"))
	s.erase().is("RECORDED")
	s.ask().replaysNoBody("ERASED")
	s.attach(references("8")).is("REFUSED WRONG_STATE")
	equal(t, "references", len(s.view().References), 0)
	equal(t, "erased by", s.view().Erasure.By, "privacy")
}

func TestErasureKeepsOutWhatComesLater(t *testing.T) {
	s := begin(t)
	_, claim := s.run(with("instance", "payments-7"))
	s.erase()
	s.sweep(lease)
	s.complete(claim, "COMPLETED", result("charged"), references("7")).is("RECORDED")
	s.ask().replaysNoBody("ERASED")
	equal(t, "references", len(s.view().References), 0)
}

func numbers(n int) []string {
	all := make([]string, n)
	for i := range all {
		all[i] = strconv.Itoa(i)
	}
	return all
}

func TestReferencesAreBoundedAndNeverFailAWrite(t *testing.T) {
	s := begin(t)
	claim := s.claim(s.ask(references("0", "0")), references("0", "1"))
	equal(t, "references", len(s.view().References), 2)
	s.attach(references(numbers(ident.MaxReferences - 1)...)).is("RECORDED")
	s.attach(references("a", "b")).is("REFUSED TOO_LARGE").writesNothing()
	s.complete(claim, "COMPLETED", references("a", "b")).is("RECORDED")
	equal(t, "references", len(s.view().References), ident.MaxReferences)
}

func TestRepeatedRefusalsAreCountedNotAppended(t *testing.T) {
	s := begin(t)
	sent, _ := s.run()
	s.times(10, func() { s.claim(sent) })
	size := proto.Size(s.record.Operation)
	s.times(90, func() { s.claim(sent) })
	s.found("UNDECLARED_RETRY * x100")
	equal(t, "size", proto.Size(s.record.Operation), size)

	s.times(100, func() { s.claim(sent, with("resent_by", fmt.Sprint("proxy-", s.serial))) })
	total := uint32(0)
	for _, f := range s.record.Operation.Findings {
		total += f.Count
	}
	equal(t, "findings listed", len(s.record.Operation.Findings), 65)
	equal(t, "findings counted", total, 200)
}

func TestReleasedArrivalsAreReducedToACount(t *testing.T) {
	s := begin(t, anyone)
	s.times(110, func() {
		s.complete(s.claim(noPermit).is("GRANTED"), "NOT_APPLIED")
	})
	counted := uint32(0)
	for _, attempt := range s.attempts() {
		counted += 1 + attempt.Folded
	}
	equal(t, "attempts listed", len(s.attempts()), 100)
	equal(t, "attempts counted", counted, 110)
	equal(t, "first", s.attempts()[0].Number, 1)
}

func TestLogFullOfDoubtRefusesRatherThanForgets(t *testing.T) {
	s := begin(t, anyone, "repeatable: forever")
	s.times(100, func() {
		s.complete(s.claim(noPermit).is("GRANTED"), "UNCERTAIN")
	})
	s.claim(noPermit).is("REFUSED STOPPED")
	s.resolve(s.look(), "COMPLETED").is("RECORDED")
}

func unknownField(size int) []byte {
	return protowire.AppendBytes(protowire.AppendTag(nil, 900, protowire.BytesType), make([]byte, size))
}

func TestUnknownRecordFieldsAreKept(t *testing.T) {
	s := begin(t)
	_, claim := s.run()
	parts := func() []proto.Message {
		op := s.record.Operation
		return []proto.Message{op, op.Rounds[0], op.Attempts[0], op.Attempts[0].Claim}
	}
	for _, part := range parts() {
		part.ProtoReflect().SetUnknown(unknownField(3))
	}
	s.sweep(lease)
	s.complete(claim, "COMPLETED").is("RECORDED")
	for _, part := range parts() {
		equal(t, "unknown field kept", bytes.Equal(part.ProtoReflect().GetUnknown(), unknownField(3)), true)
	}
}

func TestNewerRecordIsReadButNeverChanged(t *testing.T) {
	s := begin(t)
	_, claim := s.run()
	s.record.Operation.MinReader = 99
	s.complete(claim, "COMPLETED").is("error NEWER_RECORD").says("upgrade")
	equal(t, "state", s.view().State, pb.State_STATE_PROCESSING)

	next, err := ledger.Advance(s.record, s.agreement(), s.now.Add(10*keepLog))
	if refusal, ok := errors.AsType[*ledger.Error](err); !ok || refusal.Reason != pb.Reason_REASON_NEWER_RECORD || next != s.record {
		t.Fatalf("got %v and %v, want the same record and NEWER_RECORD", next, err)
	}
}

func TestViewHidesTokensAndPermits(t *testing.T) {
	s := begin(t, "passive: [gateway]")
	sent, claim := s.run()
	s.forward("gateway", sent)
	s.claim(sent)
	s.renew(claim)
	s.complete(claim, "UNCERTAIN")
	turn := s.inspect()
	s.resolve(s.look(), "COMPLETED")
	for _, view := range []*pb.Operation{s.view(), turn.response.GetInspect().Operation} {
		data, err := proto.Marshal(view)
		if err != nil || bytes.Contains(data, []byte("token-")) || bytes.Contains(data, s.attempts()[0].Nonce) {
			t.Fatalf("the view shows a secret: %v (%v)", view, err)
		}
	}
}

func TestViewShowsALapseAtTheStoredVersion(t *testing.T) {
	s := begin(t)
	_, claim := s.run()
	s.pass(lease - tick)
	equal(t, "state", s.view().State, pb.State_STATE_PROCESSING)
	s.pass(tick)
	equal(t, "state", s.view().State, pb.State_STATE_UNCERTAIN)
	equal(t, "version", s.look(), claim.Version)
}

func TestViewSaysWhoSawEachAttemptEnd(t *testing.T) {
	s := begin(t)
	s.ask()
	equal(t, "end of an open attempt", s.view().Attempts[0].End, nil)
	s.pass(attemptTimeout + maxBackoff)
	claim := s.claim(s.retry(s.ask()))
	s.pass(time.Second)
	s.complete(claim, "COMPLETED", status("OK"))
	equal(t, "stored end", s.attempts()[2].End, nil)

	for i, want := range []string{
		"WITNESS_NOBODY  2s 8s UNSPECIFIED", "WITNESS_SENDER UNAVAILABLE 0s 7s UNSPECIFIED", "WITNESS_RECEIVER OK 1s 5s SETTLED",
	} {
		end := s.view().Attempts[i].End
		equal(t, "end", fmt.Sprintf("%v %s %v %v %s", end.Witness, end.Status, end.Elapsed.AsDuration(),
			end.RemainingBudget.AsDuration(), short(end.StopReason, "STOP_REASON_")), want)
	}
}

func TestViewEndsAnArrivalWhenItsLeaseLapsed(t *testing.T) {
	s := begin(t, anyone)
	s.claim(noPermit)
	s.sweep(runTimeout)
	equal(t, "elapsed", s.view().Attempts[0].End.GetElapsed().AsDuration(), lease)
}

func TestStatusGivesTheResultOnlyWhenAsked(t *testing.T) {
	s := begin(t)
	reach["COMPLETED"](s)
	equal(t, "result", s.status().response.GetStatus().Result, nil)
	equal(t, "result", string(s.status(with("with_result", true)).response.GetStatus().Result.GetData()), "original")
}
