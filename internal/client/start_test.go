package client_test

import (
	"bytes"
	"context"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

const (
	enforced = "mode: enforce"
	observed = "mode: observe"
	// otherStep is an agreement file that does not have the step.
	otherStep = "workflow: shop\nsteps:\n  other: {sender: \"*\", receiver: mailer, function: true}\n"
)

// startWithout dials while the ledger is down.
func (w *world) startWithout(file string, opts ...sdk.Option) *sdk.Client {
	w.network.Cut()
	return w.dialWithin(10*time.Millisecond, append(opts, sdk.WithAgreements(file))...)
}

func (w *world) ledgerReturns(rl *sdk.Client) {
	w.network.Mend()
	w.eventually("the ledger answers", func() bool { return (*guard.Guard)(rl).Steps().Loaded() })
}

func probe(rl *sdk.Client) int {
	reply := httptest.NewRecorder()
	rl.ReadyHandler().ServeHTTP(reply, httptest.NewRequest(http.MethodGet, "/readyz", nil))
	return reply.Code
}

// journal is a log that a test can read while it is written.
type journal struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (j *journal) Write(p []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.text.Write(p)
}

func (j *journal) option() sdk.Option { return sdk.WithLogger(slog.New(slog.NewTextHandler(j, nil))) }

func (j *journal) says(text string) func() bool {
	return func() bool {
		j.mu.Lock()
		defer j.mu.Unlock()
		return strings.Contains(j.text.String(), text)
	}
}

func TestEnforcedWorkIsRefusedUntilTheLedgerAnswers(t *testing.T) {
	eachKind(t, enforced, func(w *world) {
		rl := w.startWithout(w.agreements(enforced))
		charge := w.start(w, rl)
		w.wantRefusal("has not answered since this service started")(charge("a"))
		if w.wantEffects(0); probe(rl) != http.StatusOK {
			w.Errorf("the service is not ready: %v", rl.Ready())
		}

		w.ledgerReturns(rl)
		w.wantReply("charge 1")(charge("a"))
		w.wantReply("charge 1")(charge("a"))
		w.wantEffects(1)
	})
}

func TestObservedWorkRunsWithoutTheLedgerWhoseAgreementsThenRule(t *testing.T) {
	eachKind(t, enforced, func(w *world) {
		var log journal
		rl := w.startWithout(w.agreements(observed), log.option())
		charge := w.start(w, rl)
		w.wantReply("charge 1")(charge("a"))

		w.ledgerReturns(rl)
		w.wantReply("charge 2")(charge("b"))
		w.wantReply("charge 2")(charge("b"))
		w.eventually("a warning", log.says("the agreement file is out of date"))
	})
}

// A permit shows that the sender has reached the ledger, where the step may be enforced by now.
func TestFileThatObservesDoesNotLetAPermitRunUnclaimed(t *testing.T) {
	t.Parallel()
	k := kind{fields: "sender: orders, receiver: payments, attempt_timeout: 20s, budget: 30s, max_attempts: 1, " + onHTTP}
	w := newWorld(t, k, k.agreements(enforced))
	receiver := httpguard.Middleware(w.startWithout(k.agreements(observed)))(w)
	w.wantRefusal("not applied")(w.overHTTP(receiver, httpguard.Transport(w.ledger.Client("orders"), w.transport()))("a"))
	w.wantEffects(0)
}

func TestUnguardedRoutesWorkWithoutTheLedger(t *testing.T) {
	eachKind(t, enforced, func(w *world) {
		if charge := w.start(w, w.startWithout(otherStep)); w.name == "function" {
			// A function that is given to Do has asked for protection.
			w.wantRefusal("the ledger did not answer")(charge("a"))
		} else {
			w.wantReply("charge 1")(charge("a"))
		}
	})
}

func TestLedgerThatIsUpOutranksTheFile(t *testing.T) {
	eachKind(t, enforced, func(w *world) {
		rl := w.dial(sdk.WithAgreements([]byte(w.agreements(observed))))
		// On a loaded machine Dial may have stopped waiting.
		w.eventually("the ledger answers", func() bool { return (*guard.Guard)(rl).Steps().Loaded() })
		charge := w.start(w, rl)
		w.wantReply("charge 1")(charge("a"))
		w.wantReply("charge 1")(charge("a"))
	})
}

func TestStepThatOnlyTheFileEnforcesStaysRefused(t *testing.T) {
	t.Parallel()
	for _, k := range kinds {
		t.Run(k.name, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, k, otherStep)
			rl := w.startWithout(k.agreements(enforced))
			w.ledgerReturns(rl)
			w.wantRefusal("retryledger apply")(w.start(w, rl)("a"))
			w.wantEffects(0)
		})
	}
}

func TestVerifierThatWasSetUpWithoutTheLedgerSettlesOnceItIsBack(t *testing.T) {
	t.Parallel()
	w := newWorld(t, kinds[0], kinds[0].agreements(enforced))
	w.ledger.CrashAfterEffect(step)
	w.wantRefusal("the connection broke")(w.start(w, w.reader)("a"))
	rl := w.startWithout(w.agreements(enforced))
	w.must(rl.Verify(step, func(context.Context, sdk.Operation) (sdk.Verdict, error) {
		return sdk.Verdict{Outcome: sdk.Completed}, nil
	}))
	w.network.Mend()
	w.await("a", pb.State_STATE_COMPLETED)
	w.wantEffects(1)
}

// tokens makes the ledger ask for tokens, and returns one for each of the services.
func (w *world) tokens(services ...string) map[string]string {
	create := func(name string, role pb.Role, opts ...grpc.DialOption) string {
		conn, err := grpc.NewClient(w.ledger.Addr(), append(opts, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
		w.must(err)
		defer conn.Close()
		created, err := pb.NewAccessClient(conn).CreateToken(w.Context(), &pb.CreateTokenRequest{Name: name, Role: role})
		w.must(err)
		return created.GetSecret()
	}
	operator, tokens := link.Bearer(create("root", pb.Role_ROLE_OPERATOR)), map[string]string{}
	for _, service := range services {
		tokens[service] = create(service, pb.Role_ROLE_SERVICE, grpc.WithPerRPCCredentials(operator))
	}
	return tokens
}

func TestLedgerThatRefusesTheTokenIsNoOutage(t *testing.T) {
	t.Parallel()
	for _, whose := range []string{"nobody", "a stranger", "orders"} {
		t.Run(whose, func(t *testing.T) {
			t.Parallel()
			w := newWorld(t, kinds[0], kinds[0].agreements(observed))
			tokens := w.tokens("orders")
			tokens["a stranger"] = tokens["orders"] + "x"
			file, token := w.agreements(observed), sdk.WithToken(tokens[whose])
			w.eventually("Dial is refused", func() bool {
				rl, err := sdk.Dial(t.Context(), w.ledger.Addr(), sdk.AsService("payments"), sdk.WithAgreements(file), token)
				if err == nil {
					w.must(rl.Close())
				}
				return link.RefusesAccess(err)
			})

			rl := w.startWithout(file, token)
			w.network.Mend()
			w.eventually("the probe fails", func() bool { return probe(rl) == http.StatusServiceUnavailable })
			w.wantRefusal("token")(w.start(w, rl)("a"))
			w.wantEffects(0)
		})
	}
}

func TestDialNamesTheMistakeInItsAgreements(t *testing.T) {
	t.Parallel()
	w := newWorld(t, kinds[0], otherStep)
	for want, files := range map[string][]string{
		"the file is empty":                         {""},
		"sdk.WithAgreements:3":                      {strings.Replace(otherStep, "function", "routine", 1)},
		"step shop/other is in two agreement files": {otherStep, otherStep},
	} {
		opts := []sdk.Option{sdk.AsService("payments")}
		for _, file := range files {
			opts = append(opts, sdk.WithAgreements(file))
		}
		_, err := sdk.Dial(t.Context(), w.ledger.Addr(), opts...)
		w.wantRefusal(want)("", err)
	}
}
