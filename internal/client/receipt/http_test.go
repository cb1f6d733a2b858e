package receipt_test

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

func TestHTTPHandlerIsReleasedFailedOrSettledFromItsReceipt(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		const httpStep = "shop/post"
		w := newWorld(t, on, `
  post: {sender: "*", receiver: payments, http: POST /bookings}`)
		w.must(w.rl.Verify(httpStep, w.app.Verifier(w.rl)))
		srv := httptest.NewServer(httpguard.Middleware(w.rl)(http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
			failWith, _ := strconv.Atoi(r.Header.Get("Fail-With"))
			reply, err := stack.Run(r.Context(), w.app, func(tx stack.Tx) (*pb.Reply, error) {
				err := w.statement(`INSERT INTO bookings VALUES (1)`)(tx)
				if failWith != 0 {
					err = errors.New("told to fail")
				}
				return httpguard.Reply(http.StatusCreated, http.Header{"Location": {"/bookings/1"}}, []byte("booked")), err
			})
			if err != nil {
				out.WriteHeader(failWith)
				return
			}
			httpguard.Write(out, reply)
		})))
		defer srv.Close()
		post := func(id, failWith string) (outcome, response string) {
			req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, srv.URL+"/bookings", nil)
			w.must(err)
			req.Header.Set("Idempotency-Key", id)
			req.Header.Set("Fail-With", failWith)
			resp, err := srv.Client().Do(req)
			w.must(err)
			defer resp.Body.Close()
			body, err := io.ReadAll(resp.Body)
			w.must(err)
			return resp.Header.Get("Retryledger-Outcome"), resp.Status + " " + resp.Header.Get("Location") + " " + string(body)
		}

		for failWith, want := range map[string]string{"500": "not_applied", "402": "failed"} {
			if got, _ := post(failWith, failWith); got != want {
				t.Errorf("a rollback with status %s is %s, want %s", failWith, got, want)
			}
		}
		w.ledger.CrashAfterEffect(httpStep)
		post("a", "")
		w.eventually("a verdict", func() bool {
			op, err := w.rl.Status(t.Context(), httpStep, "a")
			return err == nil && op.Outcome() == sdk.Completed
		})
		if _, got := post("a", ""); got != "201 Created /bookings/1 booked" {
			t.Errorf("the replay is %q", got)
		}
		w.wantCount("bookings", 1)
	})
}

func TestHTTPHandlerOfAForgottenOperationAnswersFromItsReceipt(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		const steps = `
  post: {sender: "*", receiver: payments, http: POST /bookings}`
		w := newWorld(t, on, steps)
		handler := http.HandlerFunc(func(out http.ResponseWriter, r *http.Request) {
			reply, err := stack.Run(r.Context(), w.app, func(tx stack.Tx) (*pb.Reply, error) {
				return httpguard.Reply(http.StatusCreated, nil, []byte("booked")), w.statement(`INSERT INTO bookings VALUES (1)`)(tx)
			})
			if err != nil {
				http.Error(out, "try again", http.StatusServiceUnavailable)
				return
			}
			httpguard.Write(out, reply)
		})
		// Each request meets a ledger that knows nothing.
		post := func(body, wantOutcome, wantText string) {
			t.Helper()
			req, got := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/bookings", strings.NewReader(body)), httptest.NewRecorder()
			req.Header.Set("Idempotency-Key", "a")
			httpguard.Middleware(newLedger(t, steps).Client("payments"))(handler).ServeHTTP(got, req)
			if outcome := got.Header().Get("Retryledger-Outcome"); outcome != wantOutcome || !strings.Contains(got.Body.String(), wantText) {
				t.Errorf("got %s, %d %s; want %s with %q", outcome, got.Code, got.Body, wantOutcome, wantText)
			}
		}
		post("seat 1", "completed", "booked")
		post("seat 1", "completed", "booked")
		post("seat 2", "uncertain", "different payload")
		w.pass(pastKeepResult)
		w.wantCleaned(0)
		post("seat 1", "completed", "not kept")
		w.wantCount("bookings", 1)
	})
}
