package httpguard_test

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

// losingFirstReply runs h for the first request too, but hangs up in place of its reply.
func losingFirstReply(h http.Handler) http.Handler {
	var first sync.Once
	return http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		lose := false
		if first.Do(func() { lose = true }); !lose {
			h.ServeHTTP(rw, r)
			return
		}
		h.ServeHTTP(httptest.NewRecorder(), r)
		hangUp(rw, r)
	})
}

func TestLostReplyComesFromTheLedgerWithNoSecondSend(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned)
	url, orders := w.serve(losingFirstReply(w.guarded(w.charge))), w.sender("orders")
	req := w.request(url+"/charges", "ignored", "amount=100")
	req = req.WithContext(httpguard.NewContext(t.Context(), sdk.OperationID(`"k`), sdk.Reference("invoice", "7")))
	w.do(orders, req).ends(sdk.Completed, 201).is(201, "completed", "charge 1").has("Idempotent-Replayed", "true")
	if len(req.Header) != 1 || req.Header.Get("Idempotency-Key") != "ignored" {
		t.Errorf("the caller's headers became %v", req.Header)
	}
	if refs := w.record(`"k`, pb.State_STATE_COMPLETED).GetReferences(); refs[0].GetValue() != "7" {
		t.Errorf("the references are %v", refs)
	}
	w.do(orders, w.request(url+"/charges", `"\"k"`, "amount=200")).ends(sdk.Uncertain, 0).because(pb.Reason_REASON_PAYLOAD_CHANGED)
	w.counts(1, 1)
}

func TestBodyThatCannotRewindIsResentByteForByte(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned)
	payload := make([]byte, 64<<10)
	rand.Read(payload)
	url := w.receive(func(rw http.ResponseWriter, r *http.Request) {
		if body, _ := io.ReadAll(r.Body); !bytes.Equal(body, payload) {
			t.Errorf("attempt %d brought %d other bytes", w.effects.Load(), len(body))
		}
		if w.effects.Load() < 3 {
			rw.WriteHeader(http.StatusTooManyRequests)
		}
	})
	req := w.request(url+"/charges", "k", "")
	req.Body, req.GetBody, req.ContentLength = io.NopCloser(bytes.NewBuffer(payload)), nil, -1
	w.do(w.sender("orders"), req).ends(sdk.Completed, 200)
	w.counts(3, 3)
}

func TestSenderGetsTheLastReplyAndWhatItMeans(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		step     string
		status   int
		outcome  sdk.Outcome
		arrivals int32
	}{
		{owned, 402, sdk.Failed, 1}, {owned, 401, sdk.NotApplied, 1}, {owned, 429, sdk.NotApplied, 3}, {owned, 503, sdk.Uncertain, 1},
		{external, 402, sdk.Failed, 1}, {external, 429, sdk.NotApplied, 3}, {external, 409, sdk.Uncertain, 1}, {external, 503, sdk.Uncertain, 1},
		{external + ", repeatable: 24h", 503, sdk.Uncertain, 3},
	} {
		w := newWorld(t, c.step)
		url := w.provide(status(c.status))
		if c.step == owned {
			url = w.receive(status(c.status))
		}
		w.send(w.sender("orders"), url, "k").ends(c.outcome, c.status).is(c.status, strings.ReplaceAll(c.outcome.String(), " ", "_"), "the handler's own")
		w.counts(c.arrivals, c.arrivals)
	}
}

func TestCallThatCannotBeGuardedIsNotSent(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned)
	url, orders := w.receive(w.charge), w.sender("orders", httpguard.WithMaxBody(16))
	w.send(orders, url, "").ends(sdk.Uncertain, 0).because(pb.Reason_REASON_BAD_ID)
	w.send(orders, url, `"open`).because(pb.Reason_REASON_BAD_ID)
	w.do(orders, w.request(url+"/charges", "a", "x", "Idempotency-Key", "b")).because(pb.Reason_REASON_BAD_ID)
	w.do(orders, w.request(url+"/charges", "k", strings.Repeat("x", 17))).because(pb.Reason_REASON_TOO_LARGE)
	named := w.request(url+"/refunds", "", "x").WithContext(httpguard.NewContext(t.Context(), sdk.OperationID("k")))
	w.do(orders, named).because(pb.Reason_REASON_UNKNOWN_STEP)
	w.counts(0, 0)
	w.do(orders, w.request(url+"/refunds", "k", strings.Repeat("x", 17))).ends(sdk.Completed, 201).is(201, "", "charge 1")
}

func TestStepOpenToAnyoneGetsOneSendAndNoCertainty(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	url, orders := w.receive(status(429)), w.sender("orders")
	w.send(orders, url, "k").ends(sdk.Uncertain, 429)
	w.post(url+"/charges", "k", "amount=100").ends(sdk.Uncertain, 429).is(429, "not_applied", "")
	// Another host may have the same path, and need no ID.
	w.send(orders, w.provide(w.charge), "").is(201, "", "")
	w.counts(3, 3)
}

func TestSuccessOfAnUnguardedReceiverIsStoredAndReported(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned)
	url, orders := w.provide(w.charge), w.sender("orders")
	for range 2 {
		w.send(orders, url, "k").is(201, "completed", "charge 1")
	}
	w.finds(w.record("k", pb.State_STATE_COMPLETED), pb.FindingKind_FINDING_KIND_UNGUARDED_RECEIVER)
	w.counts(1, 1)
}

func TestSlowHandlerGivesTheStoredReplyOrUncertain(t *testing.T) {
	t.Parallel()
	const step = `charge: {sender: orders, receiver: payments, http: POST /charges, attempt_timeout: 2s, budget: `
	for budget, outcome := range map[string]sdk.Outcome{"30s": sdk.Completed, "3s": sdk.Uncertain} {
		t.Run(budget, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, step+budget)
			finish := make(chan struct{})
			release := sync.OnceFunc(func() { close(finish) })
			defer release()
			url := w.receive(func(rw http.ResponseWriter, r *http.Request) {
				<-finish
				w.charge(rw, r)
			})
			base := w.transport()
			orders := httpguard.Transport(w.Client("orders"), roundTripper(func(r *http.Request) (*http.Response, error) {
				if outcome == sdk.Completed {
					defer release()
				}
				return base.RoundTrip(r)
			}))
			got := w.send(&http.Client{Transport: orders}, url, "order-7")
			if outcome == sdk.Completed {
				got.is(201, "completed", "charge 1")
			} else if got.ends(outcome, 0); !strings.Contains(fmt.Sprint(got.err), "order-7") {
				t.Errorf("the error does not give the ID: %v", got.err)
			}
			w.counts(1, 1)
		})
	}
}

func TestRetryAfterIsOnlyADelay(t *testing.T) {
	t.Parallel()
	date := func(layout string, ahead time.Duration) func(time.Time) string {
		return func(now time.Time) string { return now.Add(ahead).In(time.FixedZone("GMT", 0)).Format(layout) }
	}
	text := func(s string) func(time.Time) string { return func(time.Time) string { return s } }
	const stops = -1
	w := newWorld(t, owned)
	orders := w.sender("orders")
	var calls sync.WaitGroup
	for id, c := range map[string]struct {
		value func(time.Time) string
		wait  time.Duration
	}{
		"seconds": {text("2"), 2 * time.Second},
		"imf":     {date(http.TimeFormat, 2*time.Second), 2 * time.Second},
		"rfc850":  {date(time.RFC850, 2*time.Second), 2 * time.Second},
		"asctime": {date(time.ANSIC, 2*time.Second), 2 * time.Second},
		"past":    {date(http.TimeFormat, -time.Hour), 0}, "negative": {text("-1"), 0}, "words": {text("in a while"), 0},
		"hour": {text("3600"), stops}, "huge": {text("99999999999999999999"), stops}, "far": {text("Fri, 31 Dec 9999 23:59:59 GMT"), stops},
	} {
		times := make(chan time.Time, 3)
		url := w.receive(func(rw http.ResponseWriter, _ *http.Request) {
			now := time.Now()
			if times <- now; len(times) == 1 {
				// The receiver's clock is ten minutes slow.
				now = now.Add(-10 * time.Minute)
				rw.Header().Set("Date", now.UTC().Format(http.TimeFormat))
				rw.Header().Set("Retry-After", c.value(now))
				rw.WriteHeader(http.StatusTooManyRequests)
			}
		})
		calls.Go(func() {
			got := w.send(orders, url, id)
			if c.wait == stops {
				got.ends(sdk.NotApplied, 429)
				if rounds := w.record(id, pb.State_STATE_NOT_APPLIED).GetRounds(); len(times) != 1 || rounds[0].GetStopReason() != pb.StopReason_STOP_REASON_RETRY_AFTER {
					t.Errorf("%s: %d sends in %v", id, len(times), rounds)
				}
			} else if got.ends(sdk.Completed, 200); len(times) == 2 {
				if first := <-times; (<-times).Sub(first) < c.wait {
					t.Errorf("%s: the second attempt came early", id)
				}
			}
		})
	}
	calls.Wait()
	w.counts(17, 17)
}

func TestRetryAfterNeverAllowsAResend(t *testing.T) {
	t.Parallel()
	busy := func(code int) http.HandlerFunc {
		return func(rw http.ResponseWriter, _ *http.Request) {
			rw.Header().Set("Retry-After", "0")
			rw.WriteHeader(code)
		}
	}
	w := newWorld(t, external)
	w.send(w.sender("orders"), w.provide(busy(503)), "k").ends(sdk.Uncertain, 503)
	w.counts(1, 1)

	w = newWorld(t, owned+", owner: receiver")
	w.send(w.sender("orders"), w.provide(busy(429)), "k").ends(sdk.NotApplied, 429)
	w.counts(1, 1)
}
