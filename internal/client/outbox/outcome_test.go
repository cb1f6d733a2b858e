package outbox_test

import (
	"bytes"
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
	pgxoutbox "github.com/retryledger/retryledger/sdk/pgtx/outbox"
	"github.com/retryledger/retryledger/sdk/sqltx/outbox"
)

func TestOutcomeFunctionHearsOfAReplyADeclineAndACancellation(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "")
		s.run(s.relay())
		s.order("paid")
		s.drain()
		s.answer(status.Error(codes.FailedPrecondition, "no funds"))
		s.order("declined")
		s.drain()
		s.must(s.orders.Cancel(t.Context(), chargeStep, "unwanted"))
		s.order("unwanted")
		s.wantResults("paid completed: charge of paid", "declined failed, FailedPrecondition", "unwanted not applied, cancelled")
		s.wantEffects("paid")
	})
}

func TestOutcomeFunctionThatFailsIsCalledAgainWithTheSameOutcome(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		// Neither step could give the reply again.
		for _, fields := range []string{"store_result: false", "mode: observe"} {
			t.Run(fields, func(t *testing.T) {
				s := newShop(t, on, fields)
				var calls atomic.Int32
				r := relayFor(s, func(ctx context.Context, tx stack.Tx, r outbox.Result[*shopv1.ChargeResponse]) error {
					err := note(ctx, tx, r)
					switch calls.Add(1) {
					case 1:
						panic("bug")
					case 2:
						_ = tx.Exec(ctx, on.Pick(`SELECT 1/0`, `ROLLBACK`))
					case 3:
						return errors.New("no such order")
					}
					return err
				})
				r.MaxTries = 3
				s.run(r)
				s.order("a")
				m := s.await(1, parked)[0]
				if !strings.Contains(m.LastError, "the outcome function failed: no such order") {
					t.Errorf("it was parked with %q", m.LastError)
				}
				s.must(s.app.Requeue(t.Context(), m.Serial))
				s.wantResults("a completed: charge of a")
				s.wantEffects("a")
			})
		}
	})
}

func TestOutcomeCommitsOnceWhenRelaysRace(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "")
		const relays = 3
		var delivered sync.WaitGroup
		delivered.Add(relays)
		s.order("a")
		var stops []func()
		for i := range relays {
			called := make(chan struct{})
			stalled := func(ctx context.Context, m outbox.Message) error {
				err := outbox.GRPC(s.conn)(ctx, m)
				close(called)
				delivered.Done()
				delivered.Wait()
				return err
			}
			stops = append(stops, s.run(outbox.Relay{Workers: 1, Routes: map[string]outbox.Route{charge: stack.Then(s.app, stalled, note[*shopv1.ChargeResponse])}}))
			if <-called; i < relays-1 {
				s.makeDue()
			}
		}
		for _, stop := range stops {
			stop()
		}
		s.wantResults("a completed: charge of a")
		s.wantEffects("a")
	})
}

// post is a route that sends a message's ID, and never looks at the status.
func (s *shop) post(url string) outbox.Route {
	client := &http.Client{Transport: httpguard.Transport(s.orders, nil)}
	return func(ctx context.Context, m outbox.Message) error {
		req, err := http.NewRequestWithContext(httpguard.NewContext(ctx, sdk.OperationID(m.ID)), http.MethodPost, url, strings.NewReader(m.ID))
		if err != nil {
			return err
		}
		resp, err := client.Do(req)
		if err != nil {
			return err
		}
		return resp.Body.Close()
	}
}

func TestOwnHTTPRouteHasOutcomesAndSuccessors(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "", "pay: {sender: orders, receiver: bank, external: true, http: POST /pay, not_applied_on: [503], "+brief+"}")
		var down atomic.Bool
		bank := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch card, _ := io.ReadAll(r.Body); {
			case down.Load():
				w.WriteHeader(http.StatusServiceUnavailable)
			case string(card) == "stolen":
				w.WriteHeader(http.StatusPaymentRequired)
				fmt.Fprint(w, "card declined")
			default:
				s.effect(string(card))
				fmt.Fprint(w, "receipt 1")
			}
		}))
		defer bank.Close()
		s.run(outbox.Relay{MaxTries: 2, Routes: map[string]outbox.Route{"bank": stack.Then(s.app, s.post(bank.URL+"/pay"), note[*pb.Reply])}})
		s.publish("bank", "stolen")
		s.drain()
		down.Store(true)
		s.publish("bank", "good")
		s.await(1, func(m outbox.Message) bool { return m.Successor != "" })
		down.Store(false)
		s.wantResults("stolen failed: card declined, FailedPrecondition", "good completed: receipt 1")
		s.wantEffects("good")
	})
}

func TestHTTPRouteKeepsEveryMessageThatDidNotComplete(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "", "pay: {sender: orders, receiver: bank, external: true, http: POST /pay}",
			"watch: {sender: orders, receiver: bank, external: true, http: POST /watched, mode: observe}",
			`hook: {sender: "*", receiver: hooks, http: POST /anothers}`)
		bank := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			s.effect(r.URL.Path + " " + string(body) + " " + r.Header.Get("Content-Type"))
			code, _ := strconv.Atoi(string(body))
			w.Header().Set("Location", "/elsewhere")
			w.WriteHeader(code)
		}))
		defer bank.Close()
		declineInA202 := httpguard.WithVerdict(func(resp *http.Response, _ []byte) (sdk.Outcome, bool) {
			return sdk.Failed, resp.StatusCode == http.StatusAccepted
		})
		routes := map[string]outbox.Route{}
		for _, path := range []string{"/pay", "/watched", "/no-step", "/anothers"} {
			routes[path] = s.app.HTTP(s.orders, bank.URL+path, "text/plain", declineInA202)
		}
		s.run(outbox.Relay{MaxTries: 2, Routes: routes})
		publish := func(path, code string) {
			s.must(s.app.Transact(t.Context(), func(tx stack.Tx) error { return tx.Publish(t.Context(), path, []byte(code)) }))
		}
		publish("/pay", "303")
		s.drain()
		for i, m := range [][2]string{{"/pay", "402"}, {"/watched", "503"}, {"/no-step", "200"}, {"/anothers", "504"}, {"/pay", "202"}} {
			publish(m[0], m[1])
			s.await(i+1, parked)
		}
		publish("/pay", "503")
		s.await(6, func(m outbox.Message) bool { return parked(m) || m.Waits > 1 })
		s.wantEffects("/pay 303 text/plain", "/pay 402 text/plain", "/watched 503 text/plain", "/pay 202 text/plain", "/pay 503 text/plain")
	})
}

func TestOwnFunctionRouteWaitsForItsVerdictAndHasAnOutcome(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "", `book: {sender: "*", receiver: orders, function: true}`)
		var runs atomic.Int32
		book := func(ctx context.Context, m outbox.Message) error {
			_, err := s.orders.Do(ctx, "shop/book", m.ID, m.Payload, func(context.Context) ([]byte, error) {
				if runs.Add(1) == 1 {
					return nil, errors.New("the airline hung up")
				}
				s.effect(m.ID)
				return []byte("seat 12A"), nil
			})
			return err
		}
		s.publish("book", "a")
		s.run(outbox.Relay{Interval: time.Hour, Routes: map[string]outbox.Route{"book": stack.Then(s.app, book, note[*pb.Reply])}})
		s.await(1, waited(1))
		s.rule("shop/book", "a", pb.VerdictKind_VERDICT_KIND_NOT_APPLIED)
		s.wantResults("a completed: seat 12A")
		s.wantEffects("a")
	})
}

// runRelayFor runs the package's own RelayFor, with a function that takes an AuthorizeResponse.
func (s *shop) runRelayFor(method string, noFunction bool, logger *slog.Logger) error {
	onPgx := func(context.Context, pgx.Tx, pgxoutbox.Result[*shopv1.AuthorizeResponse]) error { return nil }
	onSQL := func(context.Context, *sql.Tx, outbox.Result[*shopv1.AuthorizeResponse]) error { return nil }
	if noFunction {
		onPgx, onSQL = nil, nil
	}
	if s.app.Kind == stack.Pgx {
		r := pgxoutbox.RelayFor(s.app.Pool, s.conn, method, onPgx)
		r.Logger = logger
		return r.Run(s.Context())
	}
	r := outbox.RelayFor(s.app.DB, s.conn, method, onSQL)
	r.Logger = logger
	return r.Run(s.Context())
}

func TestOutcomeFunctionOfTheWrongTypeIsNamedAndSendsNothing(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "")
		wrong := note[*shopv1.AuthorizeResponse]
		const mismatch = "returns a shop.v1.ChargeResponse, but its outcome function takes a shop.v1.AuthorizeResponse"
		for want, bad := range map[string]struct {
			method     string
			noFunction bool
		}{mismatch: {method: charge}, "no gRPC method": {method: "/shop.v1.No/Pe"}, "outcome function is nil": {charge, true}} {
			var log bytes.Buffer
			err := s.runRelayFor(bad.method, bad.noFunction, slog.New(slog.NewTextHandler(&log, nil)))
			if !strings.Contains(fmt.Sprint(err), want) || !strings.Contains(log.String(), want) {
				t.Errorf("got %v and the log %q, want %q in both", err, log.String(), want)
			}
		}
		s.order("a")
		s.run(outbox.Relay{MaxTries: 1, Routes: map[string]outbox.Route{charge: stack.Then(s.app, outbox.GRPC(s.conn), wrong)}})
		if m := s.await(1, parked)[0]; !strings.Contains(m.LastError, mismatch) {
			t.Errorf("it was parked with %q", m.LastError)
		}
		s.wantEffects()
	})
}

func TestGuardsOwnErrorIsNoReplyToAnOutcomeFunction(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "", `pay: {sender: "*", receiver: payments, http: POST /pay}`)
		bank := httptest.NewServer(httpguard.Middleware(s.payments)(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			s.effect("a")
			w.WriteHeader(http.StatusInternalServerError)
		})))
		defer bank.Close()
		s.run(outbox.Relay{Routes: map[string]outbox.Route{"bank": stack.Then(s.app, s.post(bank.URL+"/pay"), note[*pb.Reply])}})
		s.publish("bank", "a")
		s.await(1, waited(1))
		s.rule("shop/pay", "a", pb.VerdictKind_VERDICT_KIND_COMPLETED)
		s.wantResults("a completed: ")
		s.wantEffects("a")
	})
}

func TestOutcomeFunctionThatCommitsItselfIsCalledOnce(t *testing.T) {
	stack.EachSQL(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "")
		s.order("a")
		stop := s.run(relayFor(s, func(ctx context.Context, tx stack.Tx, r outbox.Result[*shopv1.ChargeResponse]) error {
			return errors.Join(note(ctx, tx, r), tx.Commit())
		}))
		s.drain()
		stop()
		s.wantResults("a completed: charge of a")
	})
}

func TestOutcomeFunctionWhoseWritesOutlastItsRollbackIsNotCalledAgain(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "")
		s.order("a")
		s.run(relayFor(s, func(ctx context.Context, tx stack.Tx, r outbox.Result[*shopv1.ChargeResponse]) error {
			// On MariaDB a deadlock whose error is ignored does the same as this ROLLBACK.
			return errors.Join(tx.Exec(ctx, `ROLLBACK AND CHAIN`), note(ctx, tx, r), tx.Exec(ctx, `COMMIT`))
		}))
		if m := s.await(1, parked)[0]; !strings.Contains(m.LastError, "outlasted its transaction") {
			t.Errorf("it was parked with %q", m.LastError)
		}
		if n := s.admin.Count("results"); n != 1 {
			t.Errorf("the application was told %d times", n)
		}
	})
}
