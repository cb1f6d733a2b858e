package outbox_test

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
	"github.com/retryledger/retryledger/sdk/sqltx/outbox"
)

func TestUncertainMessageOutlastsMaxTriesAndFinishesOnItsVerdict(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for kind, want := range map[pb.VerdictKind]string{
			pb.VerdictKind_VERDICT_KIND_COMPLETED: "a completed",
			pb.VerdictKind_VERDICT_KIND_FAILED:    "a failed, FailedPrecondition",
		} {
			t.Run(want, func(t *testing.T) {
				s := newShop(t, on, "")
				s.answer(errInternal)
				s.order("a")
				s.run(s.relay())
				s.await(1, waited(4))
				s.rule(chargeStep, "a", kind)
				s.wantResults(want)
				s.wantEffects("a")
			})
		}
	})
}

func TestVerdictWakesAMessageLongBeforeItsPauseEnds(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for _, restart := range []string{"never", "before the verdict", "after the verdict"} {
			t.Run("the relay restarts "+restart, func(t *testing.T) {
				s := newShop(t, on, "")
				// With a verifier, a caller that had no outbox would wait out its budget.
				s.must(s.payments.Verify(chargeStep, func(context.Context, sdk.Operation) (sdk.Verdict, error) { return sdk.Verdict{}, nil }))
				s.order("a")
				r := s.relay()
				r.Interval = time.Hour
				s.handleWith(func(context.Context) error { s.ledger.Advance(20 * time.Second); return errInternal })
				stop := s.run(r)
				s.await(1, waited(1))
				if restart != "never" {
					stop()
					// A relay that is killed leaves the pause as it was.
					s.exec(`UPDATE retryledger_outbox SET due_at = now() + interval '1' hour`)
				}
				if restart == "before the verdict" {
					s.run(r)
					s.await(1, waited(2))
				}
				s.rule(chargeStep, "a", pb.VerdictKind_VERDICT_KIND_COMPLETED)
				if restart == "after the verdict" {
					s.run(r)
				}
				s.wantResults("a completed")
				s.wantEffects("a")
			})
		}
	})
}

func TestRelayThatStartsOnMariaDBWakesAMessageThatWasLockedForAMoment(t *testing.T) {
	s := newShop(t, stack.MariaDB, "")
	s.order("a")
	s.exec(`UPDATE retryledger_outbox SET tries = 1, due_at = now() + interval '1' hour, progress = '{"ended": 1, "waits": 1, "uncertain": true}'`)
	s.must(s.app.Transact(t.Context(), func(tx stack.Tx) error {
		_, err := tx.Int(t.Context(), `SELECT serial FROM retryledger_outbox FOR UPDATE`)
		s.run(s.relay())
		// On a slow machine the lock may be gone before the relay meets it, and the test then shows less.
		time.Sleep(300 * time.Millisecond)
		return err
	}))
	s.wantResults("a completed: charge of a")
}

func TestUncertainMessageIsCalledAgainWhenARoundMayOpen(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "repeatable: forever, max_attempts: 1, cooldown: 1m")
		s.answer(errInternal)
		s.order("a")
		// After so many tries its own pause would be minutes.
		s.exec(`UPDATE retryledger_outbox SET tries = 50, progress = '{"ended": 50, "waits": 50}'`)
		s.run(s.relay())
		m := s.await(1, waited(51))[0]
		if wait := time.Until(m.DueAt); wait > time.Minute || m.DueAt.Sub(m.WrittenAt) < 59*time.Second {
			t.Errorf("it is due in %s, want the cooldown", wait)
		}
		s.answer(nil)
		s.ledger.Advance(time.Minute)
		s.makeDue()
		s.wantResults("a completed: charge of a")
	})
}

func TestMessageWaitsWhileTheLedgerIsAway(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "cooldown: 1ms")
		mend := s.toLedger.cut()
		s.order("a")
		r := s.relay()
		r.MaxTries = 1
		route := r.Routes[charge]
		impatient := r
		impatient.Routes = map[string]outbox.Route{charge: func(ctx context.Context, m outbox.Message) error {
			ctx, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
			defer cancel()
			return route(ctx, m)
		}}
		stop := s.run(impatient)
		s.await(1, waited(2))
		stop()
		mend()
		s.run(r)
		s.wantResults("a completed: charge of a")
		s.wantEffects("a")
	})
}

func TestMessageWaitsForTheNextToken(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "")
		s.expired.Store(true)
		s.order("a")
		r := s.relay()
		r.MaxTries = 1
		route := r.Routes[charge]
		r.Routes = map[string]outbox.Route{charge: func(ctx context.Context, m outbox.Message) error {
			if m.Tries == 1 {
				// This refusal is of no guarded call.
				_, err := s.orders.Status(ctx, chargeStep, "a")
				return err
			}
			return route(ctx, m)
		}}
		s.run(r)
		s.await(1, waited(3))
		s.expired.Store(false)
		s.wantResults("a completed: charge of a")
		s.wantEffects("a")
	})
}

func TestMessageOutlastsMaxRoundsUnderItsSuccessors(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for _, fields := range []string{brief, brief + ", id_field: request_id", "owner: receiver, max_attempts: 1, cooldown: 1ms"} {
			t.Run(fields, func(t *testing.T) {
				s := newShop(t, on, fields)
				s.answer(errDown)
				s.order("a")
				s.run(s.relay())
				s.run(s.relay())
				first := s.await(1, func(m outbox.Message) bool { return m.Successor != "" })[0].Successor
				s.await(1, func(m outbox.Message) bool { return m.Successor != first })
				s.answer(nil)
				s.wantResults("a completed: charge of a")

				op := s.status("a")
				for ; op.Successor() != ""; op = s.status(op.Successor()) {
					if op.Outcome() != sdk.Uncertain || len(op.Record.GetFindings()) > 0 {
						t.Errorf("%s has a successor, and reads as %s with the findings %v", op.ID, op.Outcome(), op.Record.GetFindings())
					}
				}
				if op.Outcome() != sdk.Completed {
					t.Errorf("the last successor is %s", op.Outcome())
				}
				_, err := shopv1.NewPaymentsClient(s.conn).Charge(t.Context(), &shopv1.ChargeRequest{RequestId: "a"}, sdk.OperationID("a"))
				if !errors.Is(err, sdk.ErrSuperseded) || sdk.OutcomeOf(err) != sdk.Uncertain || !strings.Contains(err.Error(), s.status("a").Successor()) {
					t.Errorf("a call under the first ID got %v", err)
				}
				if err := s.orders.Cancel(t.Context(), chargeStep, "a"); !errors.Is(err, sdk.ErrNotCancellable) || sdk.OutcomeOf(err) != sdk.Completed {
					t.Errorf("Cancel = %v, want to hear that the work completed", err)
				}
				// A message that knows of no successor is like one whose relay died before it could store that.
				s.order("a")
				s.wantResults("a completed: charge of a", "a completed: charge of a")
				s.wantEffects("a")
			})
		}
	})
}

func TestMessageThatWasParkedWithNoRoundLeftIsDeliveredOnceRequeued(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "max_attempts: 1, max_rounds: 1, cooldown: 1ms")
		s.answer(errDown)
		if _, err := shopv1.NewPaymentsClient(s.conn).Charge(t.Context(), &shopv1.ChargeRequest{RequestId: "a"}, sdk.OperationID("a")); !errors.Is(err, sdk.ErrNotApplied) {
			t.Fatal(err)
		}
		s.order("a")
		s.exec(`UPDATE retryledger_outbox SET tries = 100, due_at = NULL, last_error = 'not applied'`)
		s.answer(nil)
		s.run(outbox.Relay{Routes: map[string]outbox.Route{charge: outbox.GRPC(s.conn)}})
		s.must(s.app.Requeue(t.Context(), s.list()[0].Serial))
		s.drain()
		s.wantEffects("a")
	})
}

func TestCancelReachesTheLastSuccessor(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "max_attempts: 1, max_rounds: 1, cooldown: 1h")
		s.answer(errDown)
		s.order("a")
		s.run(s.relay())
		s.await(1, func(m outbox.Message) bool { return m.Successor != "" })
		s.answer(nil)
		s.must(s.orders.Cancel(t.Context(), chargeStep, "a"))
		s.makeDue()
		s.wantResults("a not applied, cancelled")
		s.wantEffects()
	})
}

func TestEffectFoundAfterADenialStopsEverySuccessor(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, brief)
		s.answer(errInternal)
		s.order("a")
		stop := s.run(relayFor(s, note[*shopv1.ChargeResponse]))
		s.await(1, waited(1))
		s.answer(errDown)
		s.rule(chargeStep, "a", pb.VerdictKind_VERDICT_KIND_NOT_APPLIED)
		first := s.await(1, func(m outbox.Message) bool { return m.Successor != "" })[0].Successor
		s.await(1, func(m outbox.Message) bool { return m.Successor != first })
		stop()

		found, err := anypb.New(&shopv1.ChargeResponse{ChargeId: "found"})
		s.must(err)
		reply, err := proto.Marshal(&pb.Reply{Kind: &pb.Reply_Message{Message: found}})
		s.must(err)
		s.ruleWith(chargeStep, "a", pb.VerdictKind_VERDICT_KIND_COMPLETED, &pb.Result{Data: reply})
		for id := first; id != ""; {
			op := s.status(id).Record
			if id = op.GetSuccessor(); op.GetState() != pb.State_STATE_COMPLETED || protocol.Contradicted(op) || op.GetBody() == pb.Body_BODY_STORED {
				t.Errorf("a successor that applied nothing should be completed, with no finding and no copy of the reply: %v", op)
			}
		}
		s.answer(nil)
		s.run(relayFor(s, note[*shopv1.ChargeResponse]))
		s.wantResults("a completed: found")
		s.wantEffects("a")
	})
}

func TestEffectFoundAfterADenialStopsASuccessorThatIsRunning(t *testing.T) {
	s := newShop(t, stack.Postgres, brief)
	s.answer(errInternal)
	s.order("a")
	s.run(relayFor(s, note[*shopv1.ChargeResponse]))
	s.await(1, waited(1))
	var held atomic.Bool
	running, release := make(chan string), make(chan struct{})
	s.handleWith(func(ctx context.Context) error {
		switch op, _ := sdk.OperationFrom(ctx); {
		case op.ID == "a":
		case held.CompareAndSwap(false, true):
			running <- op.ID
			<-release
		default:
			return nil
		}
		return errDown
	})
	s.rule(chargeStep, "a", pb.VerdictKind_VERDICT_KIND_NOT_APPLIED)
	successor := <-running
	s.rule(chargeStep, "a", pb.VerdictKind_VERDICT_KIND_COMPLETED)
	close(release)
	s.wantResults("a completed")
	s.wantEffects("a")
	if op := s.status(successor).Record; !protocol.Contradicted(op) {
		t.Errorf("the successor might have applied too, but has only the findings %v", op.GetFindings())
	}
}

func TestOriginalIsKeptAsLongAsItsSuccessor(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "max_attempts: 1, max_rounds: 1, cooldown: 1ms, keep_log: 2d")
		s.handleWith(func(ctx context.Context) error {
			if op, _ := sdk.OperationFrom(ctx); op.ID == "a" {
				return errDown
			}
			return errInternal
		})
		s.order("a")
		s.run(s.relay())
		successor := s.await(1, func(m outbox.Message) bool { return strings.Contains(m.LastError, "may have applied") })[0].Successor
		s.ledger.Advance(30 * 24 * time.Hour)
		s.answer(nil)
		if got := s.status("a").Successor(); got != successor {
			t.Errorf("after keep_log the original names %q, want %q", got, successor)
		}
		s.rule(chargeStep, successor, pb.VerdictKind_VERDICT_KIND_COMPLETED)
		s.wantResults("a completed")
		s.wantEffects("a")

		s.ledger.Advance(3 * 24 * time.Hour)
		s.ledger.Advance(time.Hour)
		if _, err := s.payments.Status(t.Context(), chargeStep, "a"); !errors.Is(err, sdk.ErrUnknownOperation) {
			t.Errorf("once its successor is purged, reading the original gives %v", err)
		}
	})
}

func TestMessageWhoseHandlerMadeACallThatAppliedOrFailedGetsNoSuccessor(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for name, row := range map[string]struct {
			call error
			why  string
		}{
			"applied": {nil, "a call that its handler made may have applied"},
			"failed":  {sdk.WithOutcome(errors.New("sold out"), sdk.Failed), "has failed"},
		} {
			t.Run(name, func(t *testing.T) {
				s := newShop(t, on, brief, `reserve: {sender: "*", receiver: payments, function: true}`)
				s.handleWith(func(ctx context.Context) error {
					op, _ := sdk.OperationFrom(ctx)
					_, _ = s.payments.Do(ctx, "shop/reserve", op.ID, nil, func(context.Context) ([]byte, error) {
						s.effect("asked")
						return []byte{}, row.call
					})
					return errDown
				})
				s.order("a")
				s.run(s.relay())
				if m := s.await(1, parked)[0]; m.Successor != "" || !strings.Contains(m.LastError, row.why) {
					t.Errorf("got %+v", m)
				}
				s.wantEffects("asked")
			})
		}
	})
}

func TestSuccessorOfOneCallDoesNotRepeatAnotherOfTheSameRoute(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, brief, `reserve: {sender: "*", receiver: orders, function: true}`)
		s.answer(errDown)
		s.order("a")
		s.run(outbox.Relay{MaxTries: 2, Routes: map[string]outbox.Route{charge: func(ctx context.Context, m outbox.Message) error {
			_, err := s.orders.Do(ctx, "shop/reserve", m.ID, nil, func(context.Context) ([]byte, error) {
				s.effect("reserved")
				return []byte{}, nil
			})
			return cmp.Or(err, outbox.GRPC(s.conn)(ctx, m))
		}}})
		s.await(1, func(m outbox.Message) bool { return m.Successor != "" })
		s.answer(nil)
		s.drain()
		s.wantEffects("reserved", "a")
	})
}

func TestDoubtIsNeverResentWhereNothingDeduplicates(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		observedFunction := `book: {sender: "*", receiver: orders, function: true, mode: observe}`
		book := func(then func() error) func(*shop) outbox.Route {
			return func(s *shop) outbox.Route {
				return func(ctx context.Context, m outbox.Message) error {
					_, err := s.orders.Do(ctx, "shop/book", m.ID, nil, func(context.Context) ([]byte, error) {
						s.effect(m.ID)
						return nil, then()
					})
					return err
				}
			}
		}
		for name, row := range map[string]struct {
			fields string
			route  func(*shop) outbox.Route
		}{
			"an observed step":                 {"mode: observe", func(s *shop) outbox.Route { return outbox.GRPC(s.conn) }},
			"an observed function":             {"", book(func() error { return errInternal })},
			"an observed function that panics": {"", book(func() error { panic("bug") })},
			"a connection with no guard":       {"mode: observe", func(s *shop) outbox.Route { return outbox.GRPC(s.dial(s.conn.Target())) }},
			"a generated ID": {"generate_id: true", func(s *shop) outbox.Route {
				return func(ctx context.Context, m outbox.Message) error {
					_, err := shopv1.NewPaymentsClient(s.conn).Charge(ctx, &shopv1.ChargeRequest{RequestId: m.ID})
					return err
				}
			}},
		} {
			t.Run(name, func(t *testing.T) {
				s := newShop(t, on, row.fields, observedFunction)
				s.answer(errInternal)
				s.order("a")
				s.run(outbox.Relay{Routes: map[string]outbox.Route{charge: row.route(s)}})
				m := s.await(1, parked)[0]
				if !strings.Contains(m.LastError, "nothing would deduplicate") {
					t.Errorf("it was parked with %q", m.LastError)
				}
				s.wantEffects("a")
			})
		}
	})
}

func TestObservedMessageWhoseRelayDiedIsSentOnlyOnceRequeued(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "mode: observe")
		s.order("a")
		s.exec(`UPDATE retryledger_outbox SET tries = 1`)
		s.run(s.relay())
		m := s.await(1, parked)[0]
		s.wantEffects()
		s.must(s.app.Requeue(t.Context(), m.Serial))
		s.wantResults("a completed: charge of a")
		s.wantEffects("a")
	})
}

func TestObservedMessageThatNeverLeftWaits(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "mode: observe")
		mend := s.toPayments.cut()
		s.order("a")
		s.run(s.relay())
		s.await(1, waited(3))
		mend()
		s.conn.ResetConnectBackoff()
		s.wantResults("a completed: charge of a")
		s.wantEffects("a")
	})
}

func TestCallThatFitsNoStepIsParkedUnsent(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "")
		s.call("a")
		s.run(outbox.Relay{MaxTries: 2, Routes: map[string]outbox.Route{method: outbox.GRPC(s.conn)}})
		if m := s.await(1, parked)[0]; m.Tries != 2 || !strings.Contains(m.LastError, "no step has service orders sending") {
			t.Errorf("got %+v", m)
		}
	})
}

func TestHandlerWithGuardedEffectsIsCalledUntilItFinishes(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "effects: guarded, max_attempts: 1, cooldown: 1ms", `reserve: {sender: "*", receiver: payments, function: true}`)
		var runs atomic.Int32
		s.handleWith(func(ctx context.Context) error {
			_, err := s.payments.Do(ctx, "shop/reserve", "seat", nil, func(context.Context) ([]byte, error) {
				s.effect("reserved")
				return []byte("12A"), nil
			})
			if runs.Add(1) < 4 {
				return errInternal
			}
			return err
		})
		s.order("a")
		s.run(s.relay())
		s.wantResults("a completed: charge of a")
		// The shop counts each run of its handler, of which only the reservation is an effect here.
		s.wantEffects("reserved", "a", "a", "a", "a")
	})
}

func TestCancelFindsAMessageInItsScopeOrRefuses(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "max_attempts: 1, cooldown: 1h", `handle: {sender: "*", receiver: orders, function: true}`)
		write := func(ctx context.Context, id string) error {
			return s.app.Transact(ctx, func(tx stack.Tx) error {
				return tx.Call(ctx, charge, &shopv1.ChargeRequest{RequestId: id}, sdk.OperationID(id))
			})
		}
		inHandler := func(id string, f func(context.Context)) {
			_, err := s.orders.Do(t.Context(), "shop/handle", id, nil, func(ctx context.Context) ([]byte, error) {
				f(ctx)
				return []byte{}, nil
			}, sdk.Scope("tenant"))
			s.must(err)
		}
		wantRefusal := func(err error) {
			t.Helper()
			if sdk.Reason(err) != pb.Reason_REASON_BAD_REQUEST || !strings.Contains(err.Error(), "sdk.Scope") {
				t.Errorf("Cancel = %v, though the message may be in another scope", err)
			}
		}

		// The outbox does not ask the scope hook.
		hooked := s.ledger.Client("orders", sdk.WithScope(func(context.Context) (string, error) { return "tenant", nil }))
		s.must(write(t.Context(), "a"))
		wantRefusal(hooked.Cancel(t.Context(), chargeStep, "a"))
		s.must(hooked.Cancel(t.Context(), chargeStep, "a", sdk.Scope("")))

		// A handler's message has the handler's scope.
		inHandler("order", func(ctx context.Context) {
			s.must(write(ctx, "b"))
			wantRefusal(s.orders.Cancel(ctx, chargeStep, "b"))
		})
		s.answer(errDown)
		s.run(s.relay())
		s.await(1, waited(1))
		s.answer(nil)
		inHandler("withdrawal", func(ctx context.Context) { s.must(s.orders.Cancel(ctx, chargeStep, "b")) })
		s.ledger.Advance(time.Hour)
		s.makeDue()
		s.wantResults("a not applied, cancelled", "b not applied, cancelled")
		s.wantEffects()
	})
}

func TestStatusRouteAndFeedNameTheSuccessor(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		s := newShop(t, on, "", "pay: {sender: orders, receiver: payments, http: POST /pay, max_attempts: 1, max_rounds: 1, cooldown: 1h}")
		bank := httptest.NewServer(httpguard.Middleware(s.payments)(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			httpguard.SetOutcome(w, sdk.NotApplied)
			w.WriteHeader(http.StatusServiceUnavailable)
		})))
		defer bank.Close()
		s.run(outbox.Relay{Routes: map[string]outbox.Route{"bank": stack.Then(s.app, s.post(bank.URL+"/pay"), note[*pb.Reply])}})
		s.publish("bank", "a")
		successor := s.await(1, func(m outbox.Message) bool { return m.Successor != "" })[0].Successor

		reply := httptest.NewRecorder()
		httpguard.StatusHandler(s.payments).ServeHTTP(reply, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/?step=shop/pay&id=a", nil))
		if want := `"state":"not_applied","outcome":"uncertain","successor":"` + successor + `"`; !strings.Contains(reply.Body.String(), want) {
			t.Errorf("the status route says %s, want %s", reply.Body, want)
		}
		for got, err := range s.orders.Settlements(t.Context(), "shop/pay", 0) {
			if err != nil || got.GetState() != pb.State_STATE_NOT_APPLIED || got.GetSuccessor() != successor {
				t.Errorf("the feed has %v, %v", got, err)
			}
			break
		}
	})
}
