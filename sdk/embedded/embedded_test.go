package embedded_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/testkit/example"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/embedded"
	"github.com/retryledger/retryledger/server"
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler))
	goleak.VerifyTestMain(m)
}

const (
	step       = "billing/refund"
	notify     = "billing/notify"
	agreements = `
workflow: billing
steps:
  refund: {sender: "*", receiver: payments, function: true, lease: 30s}
  notify: {sender: payments, receiver: mailer, grpc: /mail.Mailer/Send}
`
)

var payments = sdk.AsService("payments")

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func on(db string) server.Config {
	return server.Config{DB: db, Agreements: example.Must(registry.Parse("agreements", []byte(agreements)))}
}

func file(t testing.TB) string { return filepath.Join(t.TempDir(), "ledger.db") }

func onEachEngine(t *testing.T, test func(t *testing.T, db string)) {
	t.Parallel()
	for name, db := range map[string]func(testing.TB) string{"sqlite": file, "postgres": pgtest.DSN} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, db(t))
		})
	}
}

func open(t *testing.T, config server.Config, opts ...sdk.Option) *sdk.Client {
	t.Helper()
	rl, err := embedded.Open(t.Context(), config, append(opts, payments)...)
	check(t, err)
	t.Cleanup(func() { check(t, rl.Close()) })
	return rl
}

// serve starts a stand-alone server.
func serve(t *testing.T, db string) *grpc.ClientConn {
	s, err := server.Open(t.Context(), server.Config{DB: db})
	check(t, err)
	listener := example.Must(net.Listen("tcp", "127.0.0.1:0"))
	served := make(chan error)
	go func() { served <- s.Serve(t.Context(), listener, nil) }()
	conn := example.Must(grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	t.Cleanup(func() { check(t, errors.Join(conn.Close(), <-served, s.Close())) })
	return conn
}

// refund has the given result if it runs.
func refund(ctx context.Context, rl *sdk.Client, id, result string) (string, error) {
	got, err := rl.Do(ctx, step, id, nil, func(context.Context) ([]byte, error) { return []byte(result), nil })
	return string(got), err
}

func wantRefund(t *testing.T, rl *sdk.Client, id, result, want string) {
	t.Helper()
	if got, err := refund(t.Context(), rl, id, result); got != want || err != nil {
		t.Errorf("%s gave %q and %v, want %q", id, got, err, want)
	}
}

func eventually(t *testing.T, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(45 * time.Second); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// total adds up a counter or a gauge.
func total(t *testing.T, metrics prometheus.Gatherer, name string) (sum float64) {
	families, err := metrics.Gather()
	check(t, err)
	for _, family := range families {
		for _, m := range family.GetMetric() {
			if family.GetName() == name {
				sum += m.GetCounter().GetValue() + m.GetGauge().GetValue()
			}
		}
	}
	return sum
}

func TestReplicasAndAServerShareOneLedger(t *testing.T) {
	onEachEngine(t, func(t *testing.T, db string) {
		clients := []*sdk.Client{open(t, on(db)), open(t, on(db))}
		remote, err := sdk.Dial(t.Context(), serve(t, db).Target(), payments)
		check(t, err)
		defer remote.Close()
		clients = append(clients, remote)

		var (
			runs    [20]atomic.Int32
			callers sync.WaitGroup
		)
		for i := range runs {
			for _, rl := range clients {
				callers.Go(func() {
					_, err := rl.Do(t.Context(), step, fmt.Sprint(i), nil, func(context.Context) ([]byte, error) {
						return fmt.Append(nil, "run ", runs[i].Add(1)), nil
					})
					if err != nil && sdk.Reason(err) != pb.Reason_REASON_IN_PROGRESS {
						t.Error(err)
					}
				})
			}
		}
		callers.Wait()
		for i := range runs {
			if n := runs[i].Load(); n != 1 {
				t.Errorf("%d ran %d times", i, n)
			}
			for _, rl := range clients {
				wantRefund(t, rl, fmt.Sprint(i), "again", "run 1")
			}
		}
	})
}

func TestLedgerWithTokensAdmitsOnlyItsHostWithoutOne(t *testing.T) {
	t.Parallel()
	db := file(t)
	conn := serve(t, db)
	_, err := pb.NewAccessClient(conn).CreateToken(t.Context(), &pb.CreateTokenRequest{Name: "ada", Role: pb.Role_ROLE_OPERATOR})
	check(t, err)
	rl := open(t, on(db), sdk.WithToken("for the day when it has a server"))

	// A handler's context has its own caller's credentials.
	ctx := metadata.NewIncomingContext(t.Context(), metadata.Pairs("authorization", "Bearer the-customer"))
	_, err = refund(ctx, rl, "a", "done")
	check(t, err)
	check(t, rl.Cancel(ctx, notify, "a"))
	for _, err := range rl.Settlements(ctx, notify, 0) {
		check(t, err)
		break
	}
	_, err = pb.NewLedgerClient(conn).Status(t.Context(), &pb.StatusRequest{Key: &pb.OperationKey{Step: step, Id: "a"}})
	if status.Code(err) != codes.Unauthenticated {
		t.Errorf("a caller from outside got %v", err)
	}
	stranger, err := embedded.Open(t.Context(), on(db), sdk.AsService("shipping"))
	check(t, err)
	defer stranger.Close()
	if _, err := stranger.Status(t.Context(), step, "a"); sdk.Reason(err) != pb.Reason_REASON_NOT_A_PARTY {
		t.Errorf("a service with no part in the step got %v", err)
	}
}

// holdWrites stalls every commit until release is called.
func holdWrites(t *testing.T, db string) (release func()) {
	ctx := t.Context()
	if strings.HasPrefix(db, "postgres") {
		conn := example.Must(pgx.Connect(ctx, db))
		example.Must(conn.Exec(ctx, "BEGIN; LOCK retryledger_operations IN EXCLUSIVE MODE"))
		return func() { check(t, conn.Close(ctx)) }
	}
	pool := example.Must(sql.Open("sqlite", "file:"+db+"?_txlock=immediate&_pragma=busy_timeout(10000)"))
	tx := example.Must(pool.BeginTx(ctx, nil))
	return func() { check(t, errors.Join(tx.Rollback(), pool.Close())) }
}

func TestCallerLeavesAStalledCommitAndCancelsNothing(t *testing.T) {
	onEachEngine(t, func(t *testing.T, db string) {
		metrics := prometheus.NewRegistry()
		rl := open(t, on(db), sdk.WithMetrics(metrics))
		queued := func(n float64) {
			eventually(t, "the request is queued", func() bool { return total(t, metrics, "retryledger_queued_requests") >= n })
		}
		release := holdWrites(t, db)

		ctx, leave := context.WithCancel(t.Context())
		left := make(chan error)
		go func() {
			_, err := refund(ctx, rl, "first", "ran without a claim")
			left <- err
		}()
		queued(1)
		var second sync.WaitGroup
		second.Go(func() { wantRefund(t, rl, "second", "done", "done") })
		queued(2)
		leave()
		if err := <-left; err == nil {
			t.Error("the first caller succeeded without a commit")
		}
		release()
		second.Wait()
		// Had the first caller been held until its commit timed out, or cancelled it, that would count.
		if n := total(t, metrics, "retryledger_database_errors_total"); n != 0 {
			t.Errorf("%v commits failed", n)
		}
		eventually(t, "the abandoned claim is released", func() bool {
			got, _ := refund(t.Context(), rl, "first", "done")
			return got == "done"
		})
	})
}

// scribble overwrites, in place, all that a message points to.
func scribble(m protoreflect.Message) {
	m.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch {
		case field.IsList() && field.Message() != nil:
			for i := range value.List().Len() {
				scribble(value.List().Get(i).Message())
			}
		case field.IsList():
		case field.Message() != nil:
			scribble(value.Message())
		case field.Kind() == protoreflect.BytesKind:
			clear(value.Bytes())
		}
		m.Clear(field)
		return true
	})
}

func TestScribblingOnWhatWasSentAndReceivedChangesNoRecord(t *testing.T) {
	t.Parallel()
	scribbler := sdk.WithDialOptions(grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			sent, got := proto.Clone(req.(proto.Message)), proto.Clone(reply.(proto.Message))
			err := invoke(ctx, method, sent, got, cc, opts...)
			proto.Merge(reply.(proto.Message), got)
			scribble(sent.ProtoReflect())
			scribble(got.ProtoReflect())
			return err
		}))
	for name, opts := range map[string][]sdk.Option{"in the application": nil, "in an interceptor too": {scribbler}} {
		t.Run(name, func(t *testing.T) {
			rl := open(t, on(":memory:"), opts...)
			read := func(id string) sdk.Operation {
				op, err := rl.Status(t.Context(), step, id)
				if err != nil || op.ID != id || op.Reference("order") != id || op.Record.GetCreatedAt().GetSeconds() == 0 {
					t.Errorf("%s is %v: %v", id, op.Record, err)
				}
				return op
			}
			var callers sync.WaitGroup
			for i := range 16 {
				callers.Go(func() {
					id := fmt.Sprint(i)
					for range 3 {
						payload := []byte("4200")
						result, err := rl.Do(t.Context(), step, id, payload, func(context.Context) ([]byte, error) {
							// The server has the record cached now, and writes its copy when the work ends.
							scribble(read(id).Record.ProtoReflect())
							return []byte("done"), nil
						}, sdk.Reference("order", id))
						if string(result) != "done" || err != nil {
							t.Errorf("%s gave %q and %v", id, result, err)
						}
						clear(payload)
						clear(result)
						scribble(read(id).Record.ProtoReflect())
					}
				})
			}
			callers.Wait()
		})
	}
}

func TestSweeperAndSignalsReachTheApplication(t *testing.T) {
	t.Parallel()
	var ahead atomic.Int64
	config := on(":memory:")
	config.Now = func() time.Time { return time.Now().Add(time.Duration(ahead.Load())) }
	log := example.Must(os.Create(filepath.Join(t.TempDir(), "log")))
	defer log.Close()
	logged := func(text string) bool { return strings.Contains(string(example.Must(os.ReadFile(log.Name()))), text) }
	metrics := prometheus.NewRegistry()
	metrics.MustRegister(collectors.NewGoCollector())
	rl := open(t, config, sdk.WithMetrics(metrics), sdk.WithLogger(slog.New(slog.NewTextHandler(log, nil))))

	_, err := rl.Do(t.Context(), step, "slow", nil, func(context.Context) ([]byte, error) {
		ahead.Store(int64(time.Hour))
		eventually(t, "the sweeper ends the lease", func() bool { return logged("operation is uncertain") })
		return nil, nil
	})
	check(t, err)
	if n := total(t, metrics, "retryledger_attempts_total"); n != 1 || logged("msg=attempt") {
		t.Errorf("the server counted %v attempts, and logged them: %t", n, logged("msg=attempt"))
	}

	other, err := embedded.Open(t.Context(), on(":memory:"), sdk.AsService("orders"), sdk.WithMetrics(metrics))
	check(t, err)
	ready := total(t, metrics, "retryledger_ready")
	check(t, errors.Join(other.Close(), rl.Close()))
	if _, err := metrics.Gather(); ready != 2 || err != nil {
		t.Errorf("%v servers were ready; after Close: %v", ready, err)
	}
	open(t, config, sdk.WithMetrics(metrics))
}

func TestWaitingReaderHearsOfAnotherReplicasWork(t *testing.T) {
	t.Parallel()
	db, metrics := file(t), prometheus.NewRegistry()
	reader, writer := open(t, on(db), sdk.WithMetrics(metrics)), open(t, on(db))
	// A wait that nothing woke would last 30 seconds.
	ctx, cancel := context.WithTimeout(t.Context(), 25*time.Second)
	defer cancel()
	var reading sync.WaitGroup
	reading.Go(func() {
		for s, err := range reader.Settlements(ctx, notify, 0) {
			if err != nil {
				t.Error(err)
			} else if s.GetKey().GetId() == "late" {
				return
			}
		}
	})
	eventually(t, "the reader waits", func() bool { return total(t, metrics, "retryledger_waiting_calls") == 1 })
	check(t, writer.Cancel(ctx, notify, "late"))
	reading.Wait()
}

func TestCloseDeliversWaitingReportsBeforeTheServerStops(t *testing.T) {
	t.Parallel()
	var (
		refusing atomic.Bool
		refusals atomic.Int32
	)
	db := file(t)
	rl := open(t, on(db), sdk.WithDialOptions(grpc.WithChainUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if refusing.Load() {
				refusals.Add(1)
				return status.Error(codes.Unavailable, "not now")
			}
			return invoke(ctx, method, req, reply, cc, opts...)
		})))
	var caller sync.WaitGroup
	caller.Go(func() {
		_, _ = rl.Do(t.Context(), step, "a", nil, func(context.Context) ([]byte, error) {
			refusing.Store(true)
			return []byte("done"), nil
		})
	})
	eventually(t, "the report waits between tries", func() bool { return refusals.Load() >= 3 })
	refusing.Store(false)
	check(t, rl.Close())
	caller.Wait()

	if _, err := os.Stat(db + "-wal"); err == nil {
		t.Error("the database is still open")
	}
	if _, err := refund(t.Context(), rl, "b", "done"); err == nil {
		t.Error("a closed client ran work")
	}
	wantRefund(t, open(t, on(db)), "a", "again", "done")
}

func TestAgreementFileLetsItStartWhileTheDatabaseIsDown(t *testing.T) {
	t.Parallel()
	cluster, withFile := pgtest.Start(t), sdk.WithAgreements(agreements)
	refused := func(config server.Config, want string, opts ...sdk.Option) {
		t.Helper()
		// On a slow machine the file may win a try.
		eventually(t, "Open fails with: "+want, func() bool {
			rl, err := embedded.Open(t.Context(), config, append(opts, payments)...)
			if err == nil {
				check(t, rl.Close())
			} else if !strings.Contains(err.Error(), want) {
				t.Fatalf("Open gave %v, want %q", err, want)
			}
			return err != nil
		})
	}
	// No wait would mend these.
	refused(on(""), "the database is missing", withFile)
	refused(on(strings.Replace(cluster.DSN(), "/postgres?", "/misspelt?", 1)), "does not exist", withFile)
	refused(server.Config{DB: cluster.DSN(), NoMigrate: true}, "run `retryledger migrate`", withFile)

	check(t, cluster.Stop())
	refused(on(cluster.DSN()), "connection refused")
	check(t, open(t, on(cluster.DSN()), withFile).Close())
	rl := open(t, on(cluster.DSN()), withFile)
	if _, err := refund(t.Context(), rl, "a", "ran unguarded"); sdk.Reason(err) != pb.Reason_REASON_LEDGER_UNAVAILABLE {
		t.Fatalf("without the database, got %v", err)
	}
	check(t, cluster.Restart())
	eventually(t, "the server opens", func() bool {
		got, _ := refund(t.Context(), rl, "a", "done")
		return got == "done"
	})
}

func TestReplicaUsesFourConnections(t *testing.T) {
	t.Parallel()
	db := pgtest.DSN(t)
	rl := open(t, on(db+"&application_name=four"))
	var callers sync.WaitGroup
	for i := range 200 {
		callers.Go(func() { wantRefund(t, rl, fmt.Sprint(i), "done", "done") })
		callers.Go(func() {
			_, _ = rl.Status(t.Context(), step, "unknown")
		})
	}
	callers.Wait()
	conn := example.Must(pgx.Connect(t.Context(), db))
	defer conn.Close(t.Context())
	var n int
	check(t, conn.QueryRow(t.Context(), "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'four'").Scan(&n))
	if n < 1 || n > 4 {
		t.Errorf("it has %d connections", n)
	}
}
