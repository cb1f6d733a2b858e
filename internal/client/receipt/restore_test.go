package receipt_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/store/sqlite"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/server"
)

// restorable is a world whose ledger is a file, so that an older copy can replace it.
type restorable struct {
	*world
	fields, path, addr string
	server             *server.Server
	ahead              atomic.Int64
}

func newRestorable(t *testing.T, on stack.Kind, fields ...string) *restorable {
	t.Parallel()
	w := &restorable{world: openDatabase(t, on, on.DSN(t)), fields: strings.Join(fields, "")}
	w.serve(filepath.Join(t.TempDir(), "ledger.db"))
	return w
}

// serve starts a ledger and a client of it.
func (w *restorable) serve(path string) {
	steps, err := registry.Parse("agreements", []byte(agreements(w.fields)))
	w.must(err)
	now := func() time.Time { return time.Now().Add(time.Duration(w.ahead.Load())) }
	s, err := server.Open(w.Context(), server.Config{DB: path, Agreements: steps, Now: now})
	w.must(err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	w.must(err)
	ctx, cancel := context.WithCancel(context.WithoutCancel(w.Context()))
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := errors.Join(s.Serve(ctx, listener, nil), s.Close()); err != nil {
			w.Error(err)
		}
	})
	w.Cleanup(func() { cancel(); serving.Wait() })
	rl, err := sdk.Dial(w.Context(), listener.Addr().String(), sdk.AsService("payments"))
	w.must(err)
	w.Cleanup(func() { _ = rl.Close() })
	// A handler that is under way keeps the world that it began in.
	w.world = &world{T: w.T, dsn: w.dsn, app: w.app, admin: w.admin, rl: rl}
	w.path, w.addr, w.server = path, listener.Addr().String(), s
}

// backUp copies the ledger, and returns what restores that copy.
func (w *restorable) backUp() (restore func()) {
	path := filepath.Join(w.TempDir(), "backup.db")
	w.must(sqlite.Backup(w.Context(), w.path, path))
	return func() { w.serve(path) }
}

func (w *restorable) advance(d time.Duration) {
	w.ahead.Add(int64(d))
	w.must(w.server.Sweep(w.Context()))
}

// wantNoRun sends an ID whose work must not even begin.
func (w *world) wantNoRun(id string, payload []byte) (string, error) {
	reply, err := w.rl.Do(w.Context(), step, id, payload, func(ctx context.Context) ([]byte, error) {
		return w.book(ctx, func(stack.Tx) error {
			w.Errorf("the work of %s ran again", id)
			return nil
		})
	})
	return string(reply), err
}

func (w *world) wantReplayed(id, want string) {
	w.Helper()
	if got, err := w.wantNoRun(id, nil); got != want || err != nil {
		w.Errorf("%s: got %q, %v; want %q", id, got, err, want)
	}
	w.wantState(id, pb.State_STATE_COMPLETED)
}

// release makes one attempt that applies nothing.
func (w *world) release(id string) {
	w.Helper()
	_, err := w.call(id, fail(errors.New("busy")))
	w.wantOutcome(err, sdk.NotApplied, "busy")
}

func TestRestoredLedgerRunsNothingTwice(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		// Each history takes a backup on its way, and ends with the work applied.
		for name, history := range map[string]func(w *restorable) (restore func(), reply string){
			"unknown": func(w *restorable) (func(), string) {
				restore := w.backUp()
				w.wantReply("a", "booked by 1")
				return restore, "booked by 1"
			},
			"pending, with the receipt's number used again": func(w *restorable) (func(), string) {
				w.release("a")
				restore := w.backUp()
				w.wantReply("a", "booked by 2")
				return restore, "booked by 2"
			},
			"pending, with the receipt's number yet to come": func(w *restorable) (func(), string) {
				w.release("a")
				restore := w.backUp()
				w.release("a")
				w.wantReply("a", "booked by 3")
				return restore, "booked by 3"
			},
			"processing": func(w *restorable) (func(), string) {
				w.verifyByHand()
				wake := w.sleeper("a")
				restore := w.backUp()
				w.must(wake())
				return restore, "booked by 1"
			},
			"uncertain, of a claim that did not commit": func(w *restorable) (func(), string) {
				w.verifyByHand()
				_, err := w.call("a", fail(sdk.WithOutcome(errors.New("lost"), sdk.Uncertain)))
				w.wantOutcome(err, sdk.Uncertain, "lost")
				restore := w.backUp()
				replica, err := sdk.Dial(w.Context(), w.addr, sdk.AsService("payments"))
				w.must(err)
				defer replica.Close()
				w.advance(time.Minute)
				w.must(replica.Verify(step, w.app.Verifier(replica)))
				w.eventually("a verdict", func() bool {
					w.advance(time.Second)
					return w.status("a").Record.GetState() == pb.State_STATE_PENDING
				})
				w.wantReply("a", "booked by 2")
				return restore, "booked by 2"
			},
		} {
			for _, kept := range []bool{true, false} {
				t.Run(fmt.Sprint(name, "/reply kept ", kept), func(t *testing.T) {
					w := newRestorable(t, on)
					restore, reply := history(w)
					if !kept {
						w.ageRows(pastKeepResult)
					}
					w.wantCleaned(0)
					restore()
					w.wantCleaned(0)
					w.advance(lease)
					w.verify()
					if op, _ := w.rl.Status(t.Context(), step, "a"); op.Record.GetEscalated() {
						w.await("a", pb.State_STATE_COMPLETED)
					}
					for range 2 {
						if kept {
							w.wantReplayed("a", reply)
						} else if _, err := w.wantNoRun("a", nil); sdk.OutcomeOf(err) != sdk.Completed || sdk.Reason(err) != pb.Reason_REASON_NO_RESULT {
							t.Errorf("got %v, want completed with no result", err)
						}
					}
					w.wantCount("bookings", 1)
				})
			}
		}
	})
}

// handlerShape is a handler that makes one call and has one transaction. It may leave the call for the background.
type handlerShape func(call func() error, book func() ([]byte, error)) (reply []byte, background func() error, err error)

func callFirst(call func() error, book func() ([]byte, error)) ([]byte, func() error, error) {
	if call() != nil {
		return nil, nil, status.Error(codes.InvalidArgument, "declined")
	}
	reply, err := book()
	return reply, nil, err
}

func callLast(call func() error, book func() ([]byte, error)) ([]byte, func() error, error) {
	reply, err := book()
	return reply, nil, errors.Join(err, call())
}

func callMeanwhile(call func() error, book func() ([]byte, error)) ([]byte, func() error, error) {
	called := make(chan error)
	go func() { called <- call() }()
	reply, err := book()
	return reply, nil, errors.Join(err, <-called)
}

func callInBackground(call func() error, book func() ([]byte, error)) ([]byte, func() error, error) {
	reply, err := book()
	return reply, call, err
}

func TestRestoredLedgerRepeatsNoCallOfAHandlerThatCommitted(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for name, row := range map[string]struct {
			rule, callee string
			handler      handlerShape
			// midRun takes the backup once the handler has its claim.
			midRun, completes bool
		}{
			"forgotten whole":           {guardedEffects, tracedStep, callFirst, false, true},
			"forgotten in part":         {guardedEffects, tracedStep, callFirst, true, true},
			"a call with no permit":     {guardedEffects, functionStep, callFirst, false, true},
			"effects of its own":        {"", tracedStep, callFirst, false, true},
			"a later call":              {"", tracedStep, callLast, false, false},
			"a later call, in part":     {"repeatable: 20h", tracedStep, callLast, true, false},
			"a call beside the receipt": {"", tracedStep, callMeanwhile, false, false},
			"a call in the background":  {"", tracedStep, callInBackground, false, true},
		} {
			t.Run(name, func(t *testing.T) {
				w, c := newRestorable(t, on, row.rule, row.callee), &callee{}
				restore := w.backUp()
				run := func(backUp bool) error {
					c.connect(w.world, row.callee)
					var background func() error
					_, err := w.do("a", func(ctx context.Context) (reply []byte, err error) {
						if backUp {
							restore = w.backUp()
						}
						reply, background, err = row.handler(
							func() error { return c.call(context.WithoutCancel(ctx), "x") },
							func() ([]byte, error) { return w.book(ctx) })
						return reply, err
					})
					if background != nil {
						return errors.Join(err, background())
					}
					return err
				}
				w.must(w.app.Setup(t.Context(), w.rl, step))
				w.must(run(row.midRun))

				restore()
				w.must(w.app.Setup(t.Context(), w.rl, step))
				w.advance(lease)
				if err := run(false); err != nil {
					w.wantOutcome(err, sdk.Uncertain, "")
				}
				if row.completes {
					w.await("a", pb.State_STATE_COMPLETED)
					w.wantReplayed("a", "booked by 1")
				}
				w.wantEffects(c, 1)
				w.wantCount("bookings", 1)
			})
		}
	})
}

func TestMarkerOfAForgottenClaimCostsOnlyAnAttempt(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newRestorable(t, on)
		w.release("a")
		restore := w.backUp()
		w.verify()
		wake := w.sleeper("a")
		w.advance(lease)
		w.await("a", pb.State_STATE_PENDING)
		restore()
		_, err := w.call("a")
		w.wantOutcome(err, sdk.NotApplied, "ruled not applied")
		w.wantReply("a", "booked by 3")
		w.must(wake())
		w.wantCount("bookings", 1)
	})
}

func TestForgottenClaimThatCommitsMeanwhileIsTheOutcome(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		for name, then := range map[string]error{"the new one commits": nil, "the new one rejects": status.Error(codes.AlreadyExists, "booked")} {
			t.Run(name, func(t *testing.T) {
				w := newRestorable(t, on)
				restore := w.backUp()
				w.release("a")
				wake := w.sleeper("a")
				restore()
				wakeNew := w.sleeper("a", fail(then))
				w.must(wake())
				w.must(wakeNew())
				w.wantReplayed("a", "booked by 2")
				w.wantCount("bookings", 1)
			})
		}
	})
}

func TestForgottenIDWithAnotherPayloadIsAConflict(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newRestorable(t, on)
		restore := w.backUp()
		w.wantReply("a", "booked by 1")
		restore()
		w.verifyByHand()
		got, err := w.wantNoRun("a", []byte("another seat"))
		if got != "" || sdk.OutcomeOf(err) != sdk.Uncertain || sdk.Reason(err) != pb.Reason_REASON_PAYLOAD_CHANGED {
			t.Errorf("got %q, %v; want a conflict", got, err)
		}
		if verdict, err := w.look("a"); verdict.Outcome != sdk.Uncertain || !strings.Contains(fmt.Sprint(err), "different payload") {
			t.Errorf("got %+v, %v; want no verdict", verdict, err)
		}
	})
}

func TestHandlerCannotDenyAForgottenReceipt(t *testing.T) {
	stack.Each(t, func(t *testing.T, on stack.Kind) {
		w := newRestorable(t, on)
		restore := w.backUp()
		w.wantReply("a", "booked by 1")
		erase(t, w.addr, "a")
		w.wantCleaned(0)
		restore()
		_, err := w.do("a", func(ctx context.Context) ([]byte, error) {
			_, err := w.book(ctx)
			return nil, sdk.WithOutcome(errors.New(fmt.Sprint("try again: ", err)), sdk.NotApplied)
		})
		w.wantOutcome(err, sdk.Completed, "not kept")
		w.wantCount("bookings", 1)
	})
}

// onRelease1Tables starts a world on the tables that the first release made.
func onRelease1Tables(t *testing.T, on stack.Kind) *restorable {
	w := newRestorable(t, on)
	schema, err := os.ReadFile("../appdb/testdata/release1.sql")
	w.must(err)
	w.exec(`DROP TABLE retryledger_receipts, retryledger_outbox;` + string(schema))
	return w
}

// bookAsRelease1 leaves only what the first release writes: the claim's row.
func (w *world) bookAsRelease1(id string) {
	w.Helper()
	w.wantReply(id, "booked by 1")
	pgtest.Exec(w, w.dsn, `DELETE FROM retryledger_receipts WHERE length(operation) > 16 AND id = '`+id+`'`)
}

// limitedPool has only the rights that the first release needed, and the one more that sqltx does.
func (w *world) limitedPool() *stack.App {
	role, rights := "app_"+strings.ToLower(rand.Text()), "SELECT, INSERT, DELETE"
	if w.app.Kind != stack.Pgx {
		rights += ", UPDATE"
	}
	w.exec(fmt.Sprintf(`CREATE ROLE %[1]s; GRANT USAGE ON SCHEMA %[2]s TO %[1]s; GRANT %[3]s ON retryledger_receipts, bookings TO %[1]s`,
		role, w.admin.Column(`SELECT current_schema()::text`)[0], rights))
	w.Cleanup(func() { w.exec(fmt.Sprintf(`DROP OWNED BY %[1]s; DROP ROLE %[1]s`, role)) })
	return w.connect("role=" + role)
}

func TestReceiptsOfRelease1AreFoundAfterARestore(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		for name, indexes := range map[string]int{"migrated": 5, "by a role that cannot migrate": 2} {
			t.Run(name, func(t *testing.T) {
				w := onRelease1Tables(t, on)
				restore := w.backUp()
				w.bookAsRelease1("cleaned")
				if name != "migrated" {
					w.app = w.limitedPool()
				}
				w.must(w.app.Migrate(t.Context()))
				w.wantCount(`pg_index WHERE indrelid = 'retryledger_receipts'::regclass`, indexes)
				w.wantCleaned(0)
				w.wantCount(committedClaims, 0)
				w.bookAsRelease1("beside")
				w.wantReply("new", "booked by 1")
				w.bookAsRelease1("erased")
				erase(t, w.addr, "erased")

				restore()
				w.wantReplayed("beside", "booked by 1")
				w.wantCleaned(0)
				for _, id := range []string{"cleaned", "new"} {
					w.wantReplayed(id, "booked by 1")
				}
				w.wantCount("bookings", 4)

				w.advance(pastKeepLog)
				w.wantReply("beside", "booked by 1")
				w.wantCount("bookings", 5)
			})
		}
	})
}

// The statements are those of the first release's verifier and Clean.
func TestRelease1ReplicaBesideThisOneSeesItsCommits(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		w := newRestorable(t, on)
		restore := w.backUp()
		w.wantReply("a", "booked by 1")
		var key, result []byte
		w.must(w.admin.SQL.QueryRowContext(t.Context(), `SELECT operation FROM `+committedClaims).Scan(&key))
		w.must(w.admin.SQL.QueryRowContext(t.Context(), `SELECT result FROM retryledger_receipts WHERE operation = $1 AND NOT marker`, key).Scan(&result))
		if !strings.Contains(string(result), "booked by 1") {
			t.Errorf("its verifier would find %q", result)
		}
		_, err := w.admin.SQL.ExecContext(t.Context(), `DELETE FROM retryledger_receipts WHERE NOT marker AND operation = $1`, key)
		w.must(err)
		restore()
		w.wantReplayed("a", "booked by 1")
	})
}
