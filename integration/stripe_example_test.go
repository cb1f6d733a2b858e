package integration

import (
	"fmt"
	"net/http"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
)

// stripeMock deduplicates as Stripe does: a key gets its first reply again, even a 500,
// and a 429 comes before the key is looked at. The payment method says what goes wrong.
type stripeMock struct {
	mu      sync.Mutex
	replies map[string]stripeReply
	// keys has the key of each request.
	keys    []string
	charges int
}

type stripeReply struct {
	status int
	body   string
}

func stripeError(status int, kind string) stripeReply {
	return stripeReply{status, fmt.Sprintf(`{"error": {"type": %q, "message": "the mock says %d"}}`, kind, status)}
}

func (m *stripeMock) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	m.mu.Lock()
	defer m.mu.Unlock()
	key, card := r.Header.Get("Idempotency-Key"), r.PostFormValue("payment_method")
	m.keys = append(m.keys, key)
	reply, known := m.replies[key]
	switch {
	case card == "throttled":
		reply = stripeError(http.StatusTooManyRequests, "invalid_request_error")
	case known:
	case strings.HasPrefix(card, "declined"):
		reply = stripeError(http.StatusPaymentRequired, "card_error")
		m.replies[key] = reply
	default:
		m.charges++
		if reply = (stripeReply{http.StatusOK, fmt.Sprintf(`{"id": "pi_%d"}`, m.charges)}); card == "broken" {
			reply = stripeError(http.StatusInternalServerError, "api_error")
		}
		m.replies[key] = reply
	}
	if card == "silent" || strings.HasSuffix(card, "lossy") && !known {
		panic(http.ErrAbortHandler)
	}
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(reply.status)
	fmt.Fprint(w, reply.body)
}

func (m *stripeMock) seen() (keys []string, charges int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.keys), m.charges
}

func TestStripeExampleChargesOnceAndKnowsTheOutcome(t *testing.T) {
	t.Parallel()
	binary := harness.ModuleProgram(t, "examples/stripe")
	agreements, err := filepath.Abs("../examples/stripe/agreements.yaml")
	harness.Must(t, err)
	ledger := harness.Serve(t, harness.SQLite(t), "--agreements="+agreements)
	const paid, declined, notCharged, uncertain = "paid: pi_1\n", "declined: ", "certainly not charged: ", "may have been charged, so keep this ID: "

	for card, want := range map[string]struct {
		printed           string
		requests, charges int
	}{
		"good":           {paid, 1, 1},
		"lossy":          {paid, 2, 1},
		"declined":       {declined, 1, 0},
		"declined-lossy": {declined, 2, 0},
		"throttled":      {notCharged, 3, 0},
		"broken":         {uncertain, 1, 1},
		"silent":         {uncertain, 3, 1},
	} {
		t.Run(card, func(t *testing.T) {
			mock := &stripeMock{replies: map[string]stripeReply{}}
			url := serveLocally(t, mock)
			pay := func(flags ...string) string {
				cmd := exec.Command(binary, append(flags, "-ledger="+ledger.Addr, "-url="+url, "-order="+card, "-card="+card)...)
				cmd.Env = []string{"STRIPE_KEY=sk_test_local"}
				return harness.StartCommand(t, cmd).Wait().Stdout
			}
			first := pay()
			keys, _ := mock.seen()
			if !strings.HasPrefix(first, want.printed) || len(keys) != want.requests {
				t.Fatalf("printed %q after %d requests, want %q after %d", first, len(keys), want.printed, want.requests)
			}
			if again := pay(); !strings.HasPrefix(again, want.printed) {
				t.Errorf("the repeat printed %q, want %q", again, want.printed)
			}
			// The record is of the first request, whose payment or decline is not this one's.
			other := pay("-amount=1")
			if !strings.Contains(other, "conflict") || strings.HasPrefix(other, "paid") || strings.HasPrefix(other, declined) {
				t.Errorf("another amount printed %q, want a conflict", other)
			}

			keys, charges := mock.seen()
			settled := want.printed == paid || want.printed == declined
			if charges != want.charges || settled && len(keys) != want.requests || len(slices.Compact(slices.Clone(keys))) != 1 {
				t.Errorf("%d charges, and requests with the keys %q; want %d under one key", charges, keys, want.charges)
			}
			if found := ledger.MustRun("ops", "find", keys[0]); !strings.Contains(found, card) {
				t.Errorf("the search for Stripe's key printed:\n%s", found)
			}
		})
	}
}
