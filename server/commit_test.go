package server

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

var errDriver = errors.New("driver says: password hunter2")

func (n *node) claimLater(ctx context.Context, req *pb.ClaimRequest) func() (*pb.ClaimResponse, error) {
	return later(func() (*pb.ClaimResponse, error) { return n.Claim(ctx, req) })
}

func TestCallsThatArriveDuringACommitShareTheNext(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		stalled, resume := n.stall()
		var calls []func() (*pb.ClaimResponse, error)
		for i := range 100 {
			calls = append(calls, n.claimLater(t.Context(), claimRequest(fmt.Sprint(i%50))))
		}
		n.awaitQueued(stalled + 100)
		commits := resume()
		equal(t, "commits", len(commits), 1)
		equal(t, "writes", len(commits[0]), 50)
		granted := 0
		for _, call := range calls {
			if must(call())(t).GetAnswer().GetDecision() == pb.Decision_DECISION_GRANTED {
				granted++
			}
		}
		equal(t, "grants", granted, 50)
	})
}

func TestCallersRacingThroughTwoServersGetOneGrant(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		nodes := []*node{start(t, db), start(t, db)}
		for id := range 5 {
			var calls []func() (*pb.ClaimResponse, error)
			for i := range 64 {
				calls = append(calls, nodes[i%2].claimLater(t.Context(), claimRequest(fmt.Sprint(id))))
			}
			granted := 0
			for _, call := range calls {
				if must(call())(t).GetAnswer().GetDecision() == pb.Decision_DECISION_GRANTED {
					granted++
				}
			}
			equal(t, "grants", granted, 1)
			equal(t, "arrivals logged", nodes[0].operation(keyOf(hook, fmt.Sprint(id))).GetAttempts()[0].GetArrivals(), 64)
		}
	})
}

func TestStaleCacheOrGuessIsNeverAnAnswer(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		a, b := start(t, db), start(t, db)
		finishedElsewhere := func(id string) *pb.ClaimRequest {
			claim := a.claimed(id)
			b.complete(success(claim, "receipt"))
			return claim
		}
		equal(t, "a read", a.operation(finishedElsewhere("read").GetKey()).GetState(), pb.State_STATE_COMPLETED)
		// On the cached record these would be GRANTED, without a write and with one.
		a.claim(finishedElsewhere("repeat"), pb.Decision_DECISION_STORED)
		claim := finishedElsewhere("renew")
		renewed := must(a.Renew(t.Context(), &pb.RenewRequest{Key: claim.GetKey(), Service: "payments", ClaimToken: claim.GetToken(), Token: token()}))(t)
		equal(t, "a renewal", renewed.GetAnswer().GetDecision(), pb.Decision_DECISION_REFUSED)

		// On the zero record this would be an error.
		must(a.RetireStep(t.Context(), &pb.RetireStepRequest{Step: hook}))(t)
		a.claim(claimRequest("read"), pb.Decision_DECISION_STORED)
		refused(t, errOf(a.Claim(t.Context(), claimRequest("new"))), pb.Reason_REASON_RETIRED)
	})
}

func TestRequestRepeatedAfterALostCommitReplyGetsItsAnswerOnce(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n, ctx := start(t, db), t.Context()
		n.freeze()
		loseReply := func(call func() error) {
			t.Helper()
			n.db.onCommit(func(_ []store.Write, commit func() ([]bool, error)) ([]bool, error) {
				return nil, errors.Join(errOf(commit()), errDriver)
			})
			refused(t, call(), pb.Reason_REASON_LEDGER_UNAVAILABLE)
			n.db.onCommit(nil)
		}
		send := sendRequest("a")
		loseReply(func() error { return errOf(n.RecordAttempt(ctx, send)) })
		sent := must(n.RecordAttempt(ctx, send))(t).GetAnswer()
		equal(t, "RecordAttempt", sent.GetDecision(), pb.Decision_DECISION_SEND)
		claim := claimRequest("")
		claim.Key, claim.Permit = send.GetKey(), sent.GetPermit()
		loseReply(func() error { return errOf(n.Claim(ctx, claim)) })
		n.claim(claim, pb.Decision_DECISION_GRANTED)
		loseReply(func() error { return errOf(n.Complete(ctx, success(claim, "receipt"))) })
		n.complete(success(claim, "receipt"))

		op := n.operation(send.GetKey())
		if a := op.GetAttempts(); len(a) != 1 || a[0].GetArrivals() != 1 || len(a[0].GetClaim().GetReports()) != 1 || len(op.GetFindings()) > 0 {
			t.Errorf("the repeats were logged: %v", op)
		}
	})
}

func TestFailingDatabaseGrantsNothingAndItsTextIsOnlyLogged(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		held := n.claimed("held")
		n.db.down.Store(&errDriver)
		for _, err := range []error{
			errOf(n.Claim(t.Context(), claimRequest("new"))),
			errOf(n.Status(t.Context(), &pb.StatusRequest{Key: held.GetKey()})),
			errOf(n.Complete(t.Context(), success(held, "receipt"))),
			errOf(n.ListSteps(t.Context(), &pb.ListStepsRequest{})),
			// Without the database, nobody can say that a step is unknown.
			errOf(n.Status(t.Context(), &pb.StatusRequest{Key: keyOf("shop/new", "a")})),
		} {
			refused(t, err, pb.Reason_REASON_LEDGER_UNAVAILABLE)
			equal(t, "driver text returned", strings.Contains(err.Error(), "driver"), false)
		}
		equal(t, "driver text logged", strings.Contains(n.log.String(), "driver says"), true)
		n.db.down.Store(nil)
		n.complete(success(held, "receipt"))
		equal(t, "the refused operation", n.stored(keyOf(hook, "new")), nil)
	})
}

func TestReadOnlyDatabaseGrantsNothing(t *testing.T) {
	t.Parallel()
	db := pgtest.DSN(t)
	held := start(t, db).claimed("held")
	n := start(t, strings.Replace(db, "options=", "options=-cdefault_transaction_read_only%3Don%20", 1))
	refused(t, errOf(n.Claim(t.Context(), claimRequest("new"))), pb.Reason_REASON_LEDGER_UNAVAILABLE)
	refused(t, errOf(n.Complete(t.Context(), success(held, "receipt"))), pb.Reason_REASON_LEDGER_UNAVAILABLE)
	equal(t, "state", n.operation(held.GetKey()).GetState(), pb.State_STATE_PROCESSING)
}

func TestPanicInACommitSendsNoStackAndBlocksNothing(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	n.db.onCommit(func([]store.Write, func() ([]bool, error)) ([]bool, error) { panic("boom") })
	st := status.Convert(errOf(n.Claim(t.Context(), claimRequest("a"))))
	equal(t, "code", st.Code(), codes.Internal)
	equal(t, "message", st.Message(), fault.ErrInternal.Message)
	equal(t, "logged", strings.Contains(n.log.String(), "boom"), true)
	n.db.onCommit(nil)
	n.claimed("a")
}

func TestRowThatHoldsAnotherOperationIsNotServed(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	claim := n.claimed("a")
	n.complete(success(claim, "receipt"))
	row := must(n.db.Load(t.Context(), []store.Key{ident.Hash(claim.GetKey())}))(t)[0]
	row.Key = ident.Hash(keyOf(hook, "b"))
	must(n.db.Commit(t.Context(), []store.Write{{Row: row, Step: hook}}))(t)
	equal(t, "Claim", status.Code(errOf(n.Claim(t.Context(), claimRequest("b")))), codes.Internal)
	equal(t, "a wait", status.Code(errOf(n.waitLater(keyOf(hook, "b"), 0)())), codes.Internal)
}

func TestOverloadRefusesNewWorkAndFinishesClaimedWorkFirst(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db, func(s *setup) { s.QueuedJobs = 16 })
		held := n.claimed("held")
		stalled, resume := n.stall()
		var (
			claims []func() (*pb.ClaimResponse, error)
			reads  []func() (*pb.StatusResponse, error)
		)
		for i := range 8 - stalled {
			claims = append(claims, n.claimLater(t.Context(), claimRequest(fmt.Sprint(i))))
		}
		n.awaitQueued(8)
		err := errOf(n.Claim(t.Context(), claimRequest("refused")))
		refused(t, err, pb.Reason_REASON_OVERLOADED)
		equal(t, "pause", rpcerr.From(err).RetryAfter, fault.OverloadPause)
		item := n.batch(claimItem(claimRequest("refused")))[0].GetError()
		equal(t, "pause in a batch", item.GetRetryAfter().AsDuration(), fault.OverloadPause)

		// Reads may use some of the reserve, but never all.
		read := &pb.StatusRequest{Key: keyOf(hook, "unseen")}
		for range 4 {
			reads = append(reads, later(func() (*pb.StatusResponse, error) { return n.Status(t.Context(), read) }))
		}
		n.awaitQueued(12)
		refused(t, errOf(n.Status(t.Context(), read)), pb.Reason_REASON_OVERLOADED)
		completed := later(func() (*pb.CompleteResponse, error) { return n.Complete(t.Context(), success(held, "receipt")) })
		n.awaitQueued(13)
		equal(t, "the first write", resume()[0][0].Key, ident.Hash(held.GetKey()))
		equal(t, "Complete", must(completed())(t).GetAnswer().GetDecision(), pb.Decision_DECISION_RECORDED)
		equal(t, "the refused operation", n.stored(keyOf(hook, "refused")), nil)
		for _, claim := range claims {
			equal(t, "an accepted claim", must(claim())(t).GetAnswer().GetDecision(), pb.Decision_DECISION_GRANTED)
		}
		for _, read := range reads {
			refused(t, errOf(read()), pb.Reason_REASON_UNKNOWN_OPERATION)
		}
		metrics, _ := n.signals()
		holdsLines(t, metrics, "retryledger_overload_refusals_total 3", "retryledger_queued_requests 0")
	})
}

func TestQueueIsBoundedInBytes(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t), func(s *setup) { s.QueuedBytes = 100_000 })
	first, second, body := n.claimed("a"), n.claimed("b"), strings.Repeat("x", 60_000)
	stalled, resume := n.stall()
	accepted := later(func() (*pb.CompleteResponse, error) { return n.Complete(t.Context(), success(first, body)) })
	n.awaitQueued(stalled + 1)
	refused(t, errOf(n.Claim(t.Context(), claimRequest("c"))), pb.Reason_REASON_OVERLOADED)
	refused(t, errOf(n.Complete(t.Context(), success(second, body))), pb.Reason_REASON_OVERLOADED)
	resume()
	must(accepted())(t)
	n.complete(success(second, body))
}

func TestOnlyCompleteOutlivesItsCaller(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	held := n.claimed("held")
	_, resume := n.stall()
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	// Over a socket, nothing would say when the server has noticed.
	equal(t, "Claim", errOf(n.s.api.Ledger.Claim(ctx, claimRequest("new"))), context.Canceled)
	equal(t, "Complete", errOf(n.s.api.Ledger.Complete(ctx, success(held, "receipt"))), context.Canceled)
	resume()
	equal(t, "the abandoned claim", n.stored(keyOf(hook, "new")), nil)
	equal(t, "the abandoned report", n.stored(held.GetKey()).GetState(), pb.State_STATE_COMPLETED)
}

var finished = flag.Int("finished", 4000, "how many operations must leave no memory behind")

// Not parallel: it measures the whole process's heap.
func TestNoMemoryStaysPerOperation(t *testing.T) {
	n := start(t, sqliteFile(t))
	n.freeze()
	const perBatch = 250
	batches := *finished / perBatch
	work := func(from, batches int) uint64 {
		for b := from; b < from+batches; b++ {
			var claims, reports []*pb.BatchItem
			for i := range perBatch {
				claim := claimRequest(fmt.Sprint(b, "-", i))
				claims, reports = append(claims, claimItem(claim)), append(reports, completeItem(success(claim, "receipt")))
			}
			n.batch(claims...)
			// A fifth are abandoned, and so stay cached.
			results := n.batch(reports[:perBatch*4/5]...)
			equal(t, "errors", slices.ContainsFunc(results, func(r *pb.BatchResult) bool { return r.GetError() != nil }), false)
		}
		n.s.parts.Committer.Wait()
		equal(t, "reads that the cache did not save", n.db.loads.Load(), 0)
		n.s.parts.Committer.AgeCache()
		n.s.parts.Committer.AgeCache()
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC() // empties the pools
		runtime.ReadMemStats(&stats)
		return stats.HeapAlloc
	}
	warm := work(0, 2)
	// The runtime's own pools and stacks account for the fixed part.
	if grown := int(work(2, batches) - warm); grown > 192<<10+8*batches*perBatch {
		t.Errorf("%d more operations left %d bytes", batches*perBatch, grown)
	}
}
