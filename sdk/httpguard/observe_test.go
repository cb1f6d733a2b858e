package httpguard_test

import (
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

// Observing does without a ledger that is slow, so these tests repeat a call until it is on record.

const observe = ", mode: observe"

var parties = map[string]string{"anyone": open, "a named sender": owned, "external": external}

// provideOn serves h as the step's receiver would.
func (w *world) provideOn(step string, h http.HandlerFunc) string {
	if strings.Contains(step, "external") {
		return w.provide(h)
	}
	return w.receive(h)
}

func (w *world) until(done func() bool) {
	w.Helper()
	for deadline := time.Now().Add(45 * time.Second); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			w.Fatal("the wait timed out")
		}
	}
}

// audit audits shop/charge, once every claim has reported.
func (w *world) audit() *pb.StepAudit {
	w.Helper()
	conn := w.conn()
	w.until(func() bool {
		page, err := pb.NewLedgerClient(conn).ListOperations(w.Context(), &pb.ListOperationsRequest{PageSize: 1000})
		w.must(err)
		return !slices.ContainsFunc(page.GetOperations(), func(op *pb.Operation) bool {
			return slices.ContainsFunc(op.GetAttempts(), func(a *pb.Attempt) bool { return a.GetClaim() != nil && len(a.GetClaim().GetReports()) == 0 })
		})
	})
	stream, err := pb.NewAuditorClient(conn).Audit(w.Context(), &pb.AuditRequest{Step: "shop/charge"})
	for w.must(err); ; {
		resp, err := stream.Recv()
		if w.must(err); resp.GetReport() != nil {
			return resp.GetReport().GetSteps()[0]
		}
	}
}

func kinds(entries []*pb.AuditEntry) string {
	var names []string
	for _, e := range entries {
		names = append(names, enum.Word(e.GetKind()))
	}
	return strings.Join(slices.Compact(names), " ")
}

func TestSequentialObservedCallsNeverOverlap(t *testing.T) {
	t.Parallel()
	for name, step := range parties {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, step+observe)
			url, orders := w.provideOn(step, w.charge), w.sender("orders")
			for i := range 200 {
				w.send(orders, url, fmt.Sprint(i/2)).ends(sdk.Completed, 201)
			}
			w.counts(200, 200)
			if got := kinds(w.audit().GetRetries().GetBreaches()); got != "applied_twice" {
				t.Errorf("the audit found %q", got)
			}
		})
	}
}

func TestCardDeclinedUnderAnObservedParentFailsIt(t *testing.T) {
	t.Parallel()
	for name, step := range parties {
		for _, mode := range []string{observe, ""} {
			t.Run(name+mode, func(t *testing.T) {
				w := newWorld(t, step+mode, `order: {sender: "*", receiver: orders, http: POST /orders`+observe)
				rl, cards := w.Client("orders"), w.provideOn(step, status(402))
				client := &http.Client{Transport: httpguard.Transport(rl, w.transport())}
				claimed := make(chan bool, 1)
				url := w.serve(httpguard.Middleware(rl)(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
					op, _ := sdk.OperationFrom(r.Context())
					claimed <- op.Attempt > 0
					rw.WriteHeader(w.do(client, w.request(cards+"/charges", "", "x").WithContext(r.Context())).status)
				})))
				var calls int32
				w.until(func() bool {
					calls++
					w.post(url+"/orders", fmt.Sprint(calls), "x").is(402, "failed", "")
					return <-claimed
				})
				w.until(func() bool {
					op, _ := rl.Status(t.Context(), "shop/order", fmt.Sprint(calls))
					return op.Record.GetState() == pb.State_STATE_FAILED
				})
				w.counts(calls, calls)
			})
		}
	}
}

func TestObservedRejectionAfterACallThatAppliedIsUncertain(t *testing.T) {
	t.Parallel()
	w := newWorld(t, external, `order: {sender: "*", receiver: orders, http: POST /orders`+observe)
	rl, cards := w.Client("orders"), w.provide(w.charge)
	client := &http.Client{Transport: httpguard.Transport(rl, w.transport())}
	url := w.serve(httpguard.Middleware(rl)(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		w.do(client, w.request(cards+"/charges", "", "x").WithContext(r.Context()))
		rw.WriteHeader(http.StatusPaymentRequired)
	})))
	w.post(url+"/orders", "k", "x").is(402, "uncertain", "")
	w.counts(1, 1)
}

func TestObservingLeavesTheCallersKeyAlone(t *testing.T) {
	t.Parallel()
	for name, step := range parties {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, step+observe)
			url := w.provideOn(step, func(rw http.ResponseWriter, r *http.Request) {
				fmt.Fprintf(rw, "%q", r.Header.Values("Idempotency-Key"))
			})
			orders := w.sender("orders")
			for _, keys := range [][]string{{"own"}, {`"quoted"`}, {`"unclosed`}, {"one", "two"}} {
				for _, opts := range [][]sdk.CallOption{nil, {sdk.OperationID("given")}} {
					req := w.request(url+"/charges", "", "x").WithContext(httpguard.NewContext(t.Context(), opts...))
					req.Header["Idempotency-Key"] = keys
					if got := w.do(orders, req); got.body != fmt.Sprintf("%q", keys) {
						t.Errorf("the keys %q arrived as %s (%v)", keys, got.body, got.err)
					}
				}
			}
			w.counts(8, 8)
		})
	}
}

func TestAuditSaysWhatEnforcingWouldRefuse(t *testing.T) {
	t.Parallel()
	const long = "a body that is over the limit"
	for name, row := range map[string]struct {
		step, key string
		bodies    []string
		want      string
	}{
		"a key":                        {open, "k", []string{"x"}, ""},
		"no key, where it is optional": {open + ", generate_id: true", "", []string{"x"}, ""},
		"no key":                       {open, "", []string{"x"}, "no_id"},
		"a malformed key":              {open, `"unclosed`, []string{"x"}, "bad_id"},
		"an ID in a broken body":       {open + ", id_field: id", "", []string{`{"id":`}, "bad_id"},
		"another payload":              {open, "k", []string{"1", "2"}, "payload_changed"},
		"a long body":                  {open, "k", []string{long}, "bad_request"},
		"no permit":                    {owned, "k", []string{"x"}, "no_permit"},
		"no key for a provider":        {external, "", []string{"x"}, "no_id"},
		"a long body for a provider":   {external, "k", []string{long}, "bad_request"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, row.step+observe)
			echo := func(rw http.ResponseWriter, r *http.Request) { _, _ = io.Copy(rw, r.Body) }
			url, client := w.receive(echo, httpguard.WithMaxBody(20)), w.plain()
			if row.step == external {
				url, client = w.provide(echo), w.sender("orders", httpguard.WithMaxBody(20))
			}
			var (
				calls int32
				f     *pb.AuditForecast
			)
			w.until(func() bool {
				for _, body := range row.bodies {
					calls++
					if got := w.do(client, w.request(url+"/charges", row.key, body, "Content-Type", "application/json")); got.body != body {
						t.Fatalf("got %d %q (%v)", got.status, got.body, got.err)
					}
				}
				f = w.audit().GetForecast()
				return f.GetOperations() > 0 && strings.Contains(kinds(f.GetRefusals()), row.want)
			})
			w.counts(calls, calls)
			if (row.want == "") != (f.GetRefused() == 0) {
				t.Errorf("the forecast is %v", f)
			}
		})
	}
}

func TestPassiveSenderRepeatsACompletedCallWithNoBreach(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned+", owner: receiver")
	url, orders := w.receive(w.charge), w.sender("orders")
	for range 3 {
		w.send(orders, url, "k").is(201, "completed", "charge 1")
	}
	w.counts(1, 1)
	if audit := w.audit(); audit.GetResult() != pb.AuditResult_AUDIT_RESULT_CLEAN {
		t.Errorf("the audit is %v", audit)
	}
}
