package cli

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func (f *fixture) resolveFrom(s sheet, flags ...string) printed {
	return f.pipe(s.String(), append([]string{"ops", "resolve", "--from", "-"}, flags...)...)
}

func TestFileResolvesDecidedRowsAndNamesThoseThatChanged(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	keys := numberedOrders("", 3)
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, keys...)
	late, outdated := chargeKey("late"), chargeKey("outdated")
	claim := f.begin(late)
	f.begin(outdated)
	f.pass(20 * time.Second)

	s := f.export()
	s.set("order-0", "verdict", "completed")
	s.set("order-0", "reply", `{"order": 0}`)
	s.set("order-0", "why", "shipped")
	s.set("order-1", "verdict", "Not Applied")
	lateLine, outdatedLine := s.set("late", "verdict", "failed"), s.set("outdated", "verdict", "not-applied")
	f.report(late, claim, pb.Outcome_OUTCOME_COMPLETED)
	f.pass(time.Minute)
	skips := []string{
		fmt.Sprintf("stdin:%d: skipped shop/charge late. It is already COMPLETED", lateLine),
		fmt.Sprintf("stdin:%d: skipped shop/charge outdated. It has changed since", outdatedLine),
	}

	f.resolveFrom(s, "--why", "absent", "--dry-run").want(exitFailure, skips...).want(exitFailure, "would record 2 verdicts")
	f.wantState(pb.State_STATE_UNCERTAIN, keys...)

	f.resolveFrom(s, "--why", "absent").want(exitFailure, skips...).
		want(exitFailure, "Recorded 2 verdicts (1 completed, 1 not-applied); 2 skipped; 1 with no verdict left alone.")
	f.wantReply(keys[0], `{"order": 0}`)
	f.wantState(pb.State_STATE_PENDING, keys[1])
	f.wantState(pb.State_STATE_UNCERTAIN, keys[2], outdated)
	for i, want := range []string{"shipped", "absent"} {
		if why := f.read(keys[i]).GetOperation().GetVerdicts()[0].GetWhy(); why != want {
			t.Errorf("%v has the evidence %q, want %q", keys[i], why, want)
		}
	}

	// The operation runs again and ends uncertain again: the old row must not settle the new claim.
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, keys[1])
	f.resolveFrom(s, "--why", "absent", "--json").want(exitFailure, `"recorded": {}, "alreadyRecorded": 2`, `"reason": "OUTDATED"`, `"id": "late"`)
	f.wantState(pb.State_STATE_UNCERTAIN, keys[1])

	s.set("order-0", "reply", `{"order": "corrected"}`)
	f.resolveFrom(s, "--why", "absent").want(exitFailure, "skipped shop/order order-0. It is already COMPLETED", "1 already recorded")
}

func TestEveryBadRowIsNamedBeforeAnythingIsWritten(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	keys := append(numberedOrders("", 4), orderKey("", "007"), orderKey("", "7"))
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, keys...)
	s := f.export()
	f.resolveFrom(s, "--as", "completed").want(exitFailure, "6 mistakes", "why is empty")
	wanted := []string{
		"4 mistakes",
		fmt.Sprintf(`stdin:%d: "done" is not a verdict`, s.set("order-0", "verdict", "done")),
		fmt.Sprintf("stdin:%d: the reply is not valid JSON", s.set("order-1", "reply", "{")),
		fmt.Sprintf("stdin:%d: why is 1025 bytes long", s.set("order-2", "why", strings.Repeat("x", 1025))),
		fmt.Sprintf(`stdin:%d: step "shop/order", scope "", id "7"`, s.set("'007", "id", "7")),
	}
	f.resolveFrom(s, "--as", "completed", "--why", "looked").want(exitFailure, wanted...)
	f.wantState(pb.State_STATE_UNCERTAIN, keys...)
}

func TestFileFromAnotherLedgerSettlesNothing(t *testing.T) {
	t.Parallel()
	staging, production := newFixture(t), newFixture(t)
	keys := numberedOrders("", 2)
	staging.orders(pb.Outcome_OUTCOME_UNCERTAIN, keys...)
	production.orders(pb.Outcome_OUTCOME_UNCERTAIN, keys[0])
	production.resolveFrom(staging.export(), "--as", "failed", "--why", "x").want(exitFailure, "has changed since", "proves nothing", "2 skipped")
	production.wantState(pb.State_STATE_UNCERTAIN, keys[0])
}

func TestLargeRepliesAreSpreadOverBatches(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	keys := numberedOrders("", 5)
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, keys...)
	s, reply := f.export(), `"`+strings.Repeat("x", 900<<10)+`"`
	for _, key := range keys {
		s.set(key.Id, "reply", reply)
	}
	f.resolveFrom(s, "--as", "completed", "--why", "x").want(exitOK, "Recorded 5 verdicts")
	f.wantReply(keys[4], reply)
	f.resolveFrom(s, "--as", "completed", "--why", "x").want(exitOK, "5 already recorded")
}

// lossyLedger passes batches on, and loses the reply to the second.
type lossyLedger struct {
	pb.UnimplementedLedgerServer
	next    pb.LedgerClient
	batches atomic.Int32
}

func (l *lossyLedger) Batch(ctx context.Context, req *pb.BatchRequest) (*pb.BatchResponse, error) {
	resp, err := l.next.Batch(ctx, req)
	if l.batches.Add(1) == 2 {
		return nil, status.Error(codes.Unavailable, "the reply was lost")
	}
	return resp, err
}

func TestHalfDoneFileCanBeRunAgain(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, numberedOrders("", 2*batchItems+1)...)
	lossy := serveStub(t, func(s *grpc.Server) { pb.RegisterLedgerServer(s, &lossyLedger{next: f.ledger}) })
	s, flags := f.export(), []string{"--as", "completed", "--why", "x"}

	f.resolveFrom(s, slices.Concat(flags, []string{"--server", lossy})...).
		want(exitFailure, "Recorded 250 verdicts (250 completed); 251 unanswered.", "stopped at line 252", "safe to run the same command again")
	f.resolveFrom(s, flags...).want(exitOK, "Recorded 1 verdict (1 completed); 500 already recorded.")
	f.run("ops", "list", "--state", "uncertain").want(exitOK, "No operation matches.")
}
