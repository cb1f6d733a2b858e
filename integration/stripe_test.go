package integration

import (
	"encoding/json"
	"maps"
	"net/http"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// stripeProgram starts a program that creates an intent for each amount in a list, with two retries, and prints each intentSeen.
type stripeProgram func(t *testing.T, url, amounts, key string) *harness.Process

// stripeGo is a module of its own, which keeps stripe-go out of ours and away from the race detector.
func stripeGo(t *testing.T) stripeProgram {
	t.Helper()
	binary := harness.ModuleProgram(t, "integration/testdata/stripe-go")
	return func(t *testing.T, url, amounts, key string) *harness.Process {
		t.Helper()
		return harness.Start(t, binary, url, amounts, key)
	}
}

func stripeNode(*testing.T) stripeProgram {
	return func(t *testing.T, url, amounts, key string) *harness.Process {
		t.Helper()
		return startNode(t, "testdata/stripe-node", "client.js", url, amounts, key)
	}
}

// debianPython is the Python that has a Debian package's module. The first on PATH may be another.
func debianPython(t *testing.T, module, pkg string) string {
	t.Helper()
	const python = "/usr/bin/python3"
	if exec.CommandContext(t.Context(), python, "-B", "-c", "import "+module).Run() != nil {
		pgtest.Missing(t, pkg, "it is not installed")
	}
	return python
}

func stripePython(t *testing.T) stripeProgram {
	t.Helper()
	python := debianPython(t, "stripe", "python3-stripe")
	script, err := filepath.Abs("testdata/stripe-python/client.py")
	harness.Must(t, err)
	return func(t *testing.T, url, amounts, key string) *harness.Process {
		t.Helper()
		cmd := exec.Command(python, script, url, amounts, key)
		cmd.Env = []string{"PYTHONDONTWRITEBYTECODE=1"}
		return harness.StartCommand(t, cmd)
	}
}

func (start stripeProgram) create(t *testing.T, url, key string, amounts ...string) []intentSeen {
	t.Helper()
	p := start(t, url, strings.Join(amounts, ","), key)
	printed, seen := json.NewDecoder(strings.NewReader(p.Wait().Stdout)), make([]intentSeen, len(amounts))
	for i := range seen {
		if err := printed.Decode(&seen[i]); err != nil {
			t.Fatalf("amount %s: %v\n%s", amounts[i], err, p.Output())
		}
	}
	return seen
}

// oneIntent uses a program as an intentClient.
func oneIntent(prepare func(*testing.T) stripeProgram) func(*testing.T) intentClient {
	return func(t *testing.T) intentClient {
		program := prepare(t)
		return func(t *testing.T, url string, amount int, key string) intentSeen {
			t.Helper()
			return program.create(t, url, key, strconv.Itoa(amount))[0]
		}
	}
}

type stripeRefusal struct {
	httpwire.Problem
	retried bool
	// finalInGo means that stripe-go does not retry it: only a 429 would make it, which says that nothing ran.
	finalInGo bool
	// plainInGo means that stripe-go retries it as it does a lost connection, and ends as it would then.
	plainInGo bool
}

// everyRefusal has each reason, and each status that the middleware or the proxy gives in place of a reason's own.
func everyRefusal() []stripeRefusal {
	const uncertain, notApplied = pb.Outcome_OUTCOME_UNCERTAIN, pb.Outcome_OUTCOME_NOT_APPLIED
	list := []stripeRefusal{
		{Problem: httpwire.Problem{Reason: pb.Reason_REASON_BAD_REQUEST, Status: 408, Outcome: uncertain}, retried: true},
		{Problem: httpwire.Problem{Reason: pb.Reason_REASON_BAD_REQUEST, Status: 404}},
		{Problem: httpwire.Problem{Reason: pb.Reason_REASON_BAD_REQUEST, Status: 405}},
		{Problem: httpwire.Problem{Reason: pb.Reason_REASON_NO_RESULT, Outcome: pb.Outcome_OUTCOME_COMPLETED}},
		{Problem: httpwire.Problem{Reason: pb.Reason_REASON_UNCERTAIN, Outcome: uncertain, Shown: "502"}},
		{Problem: httpwire.Problem{Reason: pb.Reason_REASON_IN_PROGRESS, Outcome: uncertain, Shown: "502"}, retried: true, finalInGo: true},
		{Problem: httpwire.Problem{Reason: pb.Reason_REASON_LEDGER_UNAVAILABLE, Outcome: uncertain}, retried: true, finalInGo: true},
		{Problem: httpwire.Problem{Outcome: uncertain}, retried: true, plainInGo: true},
	}
	for _, number := range slices.Sorted(maps.Keys(pb.Reason_name)) {
		refusal := stripeRefusal{Problem: httpwire.Problem{Reason: pb.Reason(number), Outcome: uncertain}}
		switch refusal.Reason {
		case pb.Reason_REASON_IN_PROGRESS:
			refusal.retried = true
		case pb.Reason_REASON_UNSPECIFIED, pb.Reason_REASON_PAUSED, pb.Reason_REASON_LEDGER_UNAVAILABLE, pb.Reason_REASON_OVERLOADED, pb.Reason_REASON_NEWER_RECORD:
			refusal.Outcome, refusal.retried = notApplied, true
		}
		list = append(list, refusal)
	}
	return list
}

func TestStripesClientsRaiseTheirOwnErrorOnEveryRefusal(t *testing.T) {
	t.Parallel()
	type client struct {
		prepare func(*testing.T) stripeProgram
		// kinds are the errors that say nothing of a card, a login or OAuth.
		kinds []string
		isGo  bool
	}
	allAtOnce(t, map[string]client{
		"stripe-go":     {stripeGo, []string{"api_error", "idempotency_error"}, true},
		"stripe-node":   {stripeNode, []string{"StripeAPIError", "StripeIdempotencyError", "StripeInvalidRequestError"}, false},
		"stripe-python": {stripePython, []string{"APIError", "IdempotencyError", "InvalidRequestError"}, false},
	}, func(t *testing.T, c client) {
		refusals := everyRefusal()
		amounts, arrivals := make([]string, len(refusals)), make([]atomic.Int32, len(refusals))
		for i := range refusals {
			amounts[i], refusals[i].Detail = strconv.Itoa(i), "refusal "+strconv.Itoa(i)
		}
		url := serveLocally(t, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			i := slices.Index(amounts, r.PostFormValue("amount"))
			arrivals[i].Add(1)
			refusals[i].Write(w, r)
		}))
		for i, got := range c.prepare(t).create(t, url, "", amounts...) {
			want, tries := refusals[i], int32(1)
			if want.retried && (!c.isGo || !want.finalInGo) {
				tries = 3
			}
			ordinary := got.Error == want.Detail && slices.Contains(c.kinds, got.Kind)
			if got.ID != "" || got.Error == "" || ordinary == (c.isGo && want.plainInGo) || arrivals[i].Load() != tries {
				t.Errorf("%+v: after %d tries, the caller got %+v", want, arrivals[i].Load(), got)
			}
		}
	})
}
