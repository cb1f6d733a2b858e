package integration

import (
	"context"
	"crypto/rand"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/integration/internal/shop"
	"github.com/retryledger/retryledger/sdk"
)

// writeUpTo makes the first of an operation's three writes, and returns the last answer that came.
func writeUpTo(ctx context.Context, ledger pb.LedgerClient, key *pb.OperationKey, writes int) (*pb.Answer, error) {
	fingerprint, token := &pb.Fingerprint{Scheme: "v1", Digest: []byte("request")}, []byte(rand.Text())
	sent, err := ledger.RecordAttempt(ctx, &pb.RecordAttemptRequest{
		Key: key, Service: "orders", Revision: 1, Token: []byte(rand.Text()), Intent: pb.Intent_INTENT_SEND, Fingerprint: fingerprint,
	})
	if err != nil || writes == 1 {
		return sent.GetAnswer(), err
	}
	claimed, err := ledger.Claim(ctx, &pb.ClaimRequest{
		Key: key, Service: "payments", Revision: 1, Token: token, Permit: sent.GetAnswer().GetPermit(), Fingerprint: fingerprint,
	})
	if err != nil {
		return sent.GetAnswer(), err
	}
	if writes == 2 {
		return claimed.GetAnswer(), nil
	}
	completed, err := ledger.Complete(ctx, &pb.CompleteRequest{
		Key: key, Service: "payments", ClaimToken: token, Outcome: pb.Outcome_OUTCOME_COMPLETED, Status: "OK", Result: &pb.Result{Data: []byte(key.GetId())},
	})
	if err != nil {
		return claimed.GetAnswer(), err
	}
	return completed.GetAnswer(), nil
}

func TestKilledServerKeepsAllThatItAcknowledged(t *testing.T) {
	t.Parallel()
	harness.EachStore(t, func(t *testing.T, db string) {
		// No deadline passes during the test, so only its own writes change a version.
		server := harness.Serve(t, db, shop.Agreement(t, "sender: orders, attempt_timeout: 1h, budget: 1h, lease: 1h, run_timeout: 1h"))
		ledger := pb.NewLedgerClient(harness.Conn(t, server.Addr))
		var (
			acknowledged sync.Map // *pb.OperationKey → *pb.Answer
			begun        atomic.Int64
			writers      sync.WaitGroup
		)
		for range 32 {
			writers.Go(func() {
				for {
					n := begun.Add(1)
					key := &pb.OperationKey{Step: shop.Step, Id: fmt.Sprint("order-", n)}
					answer, err := writeUpTo(t.Context(), ledger, key, int(n%3)+1)
					if answer != nil {
						acknowledged.Store(key, answer)
					}
					if err != nil {
						if status.Code(err) != codes.Unavailable {
							t.Errorf("%s: %v", key.GetId(), err)
						}
						return
					}
				}
			})
		}
		harness.Eventually(t, func() error {
			if begun.Load() < 600 {
				return fmt.Errorf("only %d operations have begun", begun.Load())
			}
			return nil
		})
		server.Kill()
		writers.Wait()
		server.Restart()

		ledger = pb.NewLedgerClient(harness.Conn(t, server.Addr))
		states := map[pb.State]int{}
		for key, value := range acknowledged.Range {
			key, answer := key.(*pb.OperationKey), value.(*pb.Answer)
			states[answer.GetState()]++
			found, err := ledger.Status(t.Context(), &pb.StatusRequest{Key: key, WithResult: true})
			op := found.GetOperation()
			// A write may have been committed whose answer never left.
			kept := op.GetVersion() > answer.GetVersion() || op.GetVersion() == answer.GetVersion() && op.GetState() == answer.GetState()
			if err != nil || !kept || answer.GetState() == pb.State_STATE_COMPLETED && string(found.GetResult().GetData()) != key.GetId() {
				t.Errorf("%s was acknowledged as %v, but reads as %v, %v", key.GetId(), answer, found, err)
			}
		}
		for _, state := range []pb.State{pb.State_STATE_PENDING, pb.State_STATE_PROCESSING, pb.State_STATE_COMPLETED} {
			if states[state] < 100 {
				t.Errorf("only %d operations were acknowledged as %s", states[state], state)
			}
		}
	})
}

func TestHandlerKilledAfterItsEffectIsEscalated(t *testing.T) {
	t.Parallel()
	harness.EachStore(t, func(t *testing.T, db string) {
		const id = "order-1"
		server := harness.Serve(t, db, shop.Agreement(t, unhurried+", lease: 3s, cooldown: 0s"))
		doomed := harness.Start(t, harness.Program(t, "integration/internal/shop/clerk"), "hang", server.Addr)
		orders := harness.Client(t, server.Addr, "orders")
		first := harness.Conn(t, doomed.Await(`listening (\S+)\n`)[1], orders.DialOptions()...)
		survivor := new(shop.Payments)
		second := harness.Conn(t, survivor.Serve(t, server.Addr), orders.DialOptions()...)
		wantState := func(want pb.State) {
			t.Helper()
			if op, err := orders.Status(t.Context(), shop.Step, id); err != nil || op.Record.GetState() != want {
				t.Fatalf("the state is %s (error %v), want %s", op.Record.GetState(), err, want)
			}
		}

		ended := make(chan error, 1)
		go func() {
			_, err := shop.Charge(t.Context(), first, id)
			ended <- err
		}()
		doomed.Await("charged " + id)
		wantState(pb.State_STATE_PROCESSING)
		doomed.Kill()
		// The owner keeps calling, at a replica that would charge again.
		for range 3 {
			if _, err := shop.Charge(t.Context(), second, id); sdk.Reason(err) != pb.Reason_REASON_UNCERTAIN {
				t.Errorf("a later call ended with %v, want uncertain", err)
			}
		}
		if err := <-ended; sdk.OutcomeOf(err) != sdk.Uncertain {
			t.Errorf("the first call ended with %v, want uncertain", err)
		}
		wantState(pb.State_STATE_UNCERTAIN)
		if listed := server.MustRun("ops", "list", "--state", "uncertain"); !strings.Contains(listed, id) {
			t.Errorf("the uncertain operations are:\n%s", listed)
		}

		server.MustRun("ops", "resolve", shop.Step, id, "--as", "completed", "--why", "the bank has it", "--reply", `{"chargeId": "found"}`)
		if charge, err := shop.Charge(t.Context(), second, id); charge != "found" || err != nil {
			t.Errorf("after the verdict the caller got %q, %v", charge, err)
		}
		if effects := strings.Count(doomed.Output(), "charged "); effects != 1 || survivor.Arrivals(id) != 0 {
			t.Errorf("%d effects before the kill and %d sends after it, want 1 and 0", effects, survivor.Arrivals(id))
		}
	})
}
