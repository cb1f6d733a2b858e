package compat

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sqltx/outbox"
	"github.com/retryledger/retryledger/server"
)

// An application's tables are opened beside a new ledger, so that all it then knows comes from its own rows.

const (
	chargeMethod = shopv1.Payments_Charge_FullMethodName
	appAgreement = `{workflow: shop, steps: {charge: {sender: orders, receiver: payments, grpc: ` + chargeMethod + `, id_field: request_id,
  max_attempts: 1, max_rounds: 1, attempt_timeout: 5m, budget: 10m, lease: 5m, run_timeout: 5m, keep_log: forever}}}`
)

// application is a service with receipts and an outbox, which calls itself.
type application struct {
	*session
	*stack.App
	admin stack.Admin
	// dumps is only for PostgreSQL.
	dumps postgresEngine
}

func newApplication(t *testing.T, kind stack.Kind) application {
	dsn := kind.DSN(t)
	s := serve(t, server.Config{DB: filepath.Join(t.TempDir(), "ledger.db")}, &handles{})
	s.command("", appAgreement, "apply", "-")
	return application{s, kind.Connect(t, dsn), kind.Admin(t, dsn), postgresEngine{t: t, ledger: dsn}}
}

func (a application) dump() string {
	if a.Kind != stack.MariaDB {
		return a.dumps.dump()
	}
	dump := a.Schema()
	for _, table := range []string{"retryledger_receipts", "retryledger_outbox"} {
		columns := ` FROM information_schema.columns WHERE table_schema = DATABASE() AND table_name = '` + table + `' AND is_generated = 'NEVER' ORDER BY ordinal_position`
		names := strings.Join(a.admin.Column(`SELECT column_name`+columns), ", ")
		values := strings.Join(a.admin.Column(`SELECT REPLACE(IF(data_type IN ('varbinary', 'longblob'),
			'IFNULL(CONCAT("x''", HEX(@), "''"), "NULL")', 'QUOTE(@)'), '@', column_name)`+columns), ", ")
		for _, row := range a.admin.Column(`SELECT CONCAT_WS(', ', ` + values + `) FROM ` + table) {
			dump += fmt.Sprintf("INSERT INTO %s (%s) VALUES (%s);\n", table, names, row)
		}
	}
	return dump
}

// relayUntil delivers charges until that many messages match the condition.
func (a application) relayUntil(conn *grpc.ClientConn, count int, condition string, outcome func(outbox.Result[*shopv1.ChargeResponse]) error) {
	route := stack.Then(a.App, outbox.GRPC(conn), func(_ context.Context, _ stack.Tx, r outbox.Result[*shopv1.ChargeResponse]) error { return outcome(r) })
	ctx, stop := context.WithTimeout(a.t.Context(), 2*time.Minute)
	stopped, logger := make(chan error, 1), slog.New(slog.NewTextHandler(a.t.Output(), nil))
	go func() {
		// With that interval, each message is tried once.
		stopped <- a.Relay(ctx, outbox.Relay{Interval: time.Hour, Timeout: 10 * time.Minute, Logger: logger, Routes: map[string]outbox.Route{
			chargeMethod: route,
			"mail": func(context.Context, outbox.Message) error {
				return sdk.WithOutcome(errors.New("no such address"), sdk.Failed)
			},
		}})
	}()
	for ctx.Err() == nil && a.admin.Count("retryledger_outbox WHERE "+condition) != count {
		time.Sleep(20 * time.Millisecond)
	}
	late := ctx.Err()
	stop()
	check(a.t, errors.Join(late, <-stopped))
}

func TestApplicationRecordingHoldsEveryKindOfRow(t *testing.T) {
	stack.Each(t, func(t *testing.T, kind stack.Kind) {
		t.Parallel()
		a := newApplication(t, kind)
		check(t, a.Migrate(t.Context()))
		conn, stop := a.shop(nil, func(ctx context.Context, id string) (*shopv1.ChargeResponse, error) {
			if code := map[string]codes.Code{"declined": codes.InvalidArgument, "superseded": codes.Unavailable, "doubted": codes.Internal}[id]; code != codes.OK {
				err := status.Error(code, "card declined")
				if code == codes.Unavailable {
					err = sdk.WithOutcome(err, sdk.NotApplied)
				}
				return nil, err
			}
			return stack.Run(ctx, a.App, func(tx stack.Tx) (*shopv1.ChargeResponse, error) {
				if id == "partial" {
					return nil, errors.Join(tx.Exec(ctx, "COMMIT"), errors.New("too late"))
				}
				return &shopv1.ChargeResponse{ChargeId: "ch_" + id}, nil
			})
		})
		defer stop()
		must(shopv1.NewPaymentsClient(conn).Charge(t.Context(), chargeOf("receipt")))(t)
		if _, err := shopv1.NewPaymentsClient(conn).Charge(t.Context(), chargeOf("partial")); sdk.OutcomeOf(err) != sdk.Uncertain {
			t.Errorf("work that committed in part was answered %v", err)
		}

		write := func(ctx context.Context, id string, opts ...sdk.CallOption) {
			check(t, a.Transact(ctx, func(tx stack.Tx) error {
				return tx.Call(ctx, chargeMethod, chargeOf(id), append(opts, sdk.OperationID(id))...)
			}))
		}
		sender := a.client("orders", nil)
		defer sender.Close()
		check(t, sender.Cancel(t.Context(), chargeStep, "cancelled"))
		for _, id := range []string{"completed", "declined", "cancelled", "superseded", "doubted"} {
			write(t.Context(), id)
		}
		check(t, a.Transact(t.Context(), func(tx stack.Tx) error {
			return tx.Publish(t.Context(), "mail", []byte("\x00\xff"), sdk.OperationID("parked"))
		}))
		a.relayUntil(conn, 6, "last_error <> ''", func(outbox.Result[*shopv1.ChargeResponse]) error { return errors.New("not now") })
		traced := trace.ContextWithSpanContext(t.Context(), trace.NewSpanContext(trace.SpanContextConfig{
			TraceID: must(trace.TraceIDFromHex(traceID))(t), SpanID: trace.SpanID{1},
		}))
		write(traced, "untried", sdk.Scope("tenant-1"), sdk.Reference("invoice", "8472"), outbox.OrderingKey("customer-1"))

		a.recordMarker()
		a.wantCovered()
		if *recordAs != "" {
			check(t, os.WriteFile(filepath.Join(newRecording(t, string(kind)), "application.sql"), []byte(a.dump()), 0o666))
		}
	})
}

// recordMarker has the verifier fence out a claim that committed nothing.
func (a application) recordMarker() {
	t, key := a.t, chargeKey("fenced")
	permit := a.ask("", &pb.RecordAttemptRequest{Key: key, Service: "orders"})
	a.arrive("", &pb.ClaimRequest{Key: key, Service: "payments", Permit: permit, Verifier: true})
	a.report(&pb.CompleteRequest{Key: key, Service: "payments", Outcome: pb.Outcome_OUTCOME_UNCERTAIN, Status: "INTERNAL"})
	receiver := a.client("payments", nil)
	defer receiver.Close()
	must(a.Verifier(receiver)(t.Context(), must(receiver.Status(t.Context(), chargeStep, key.GetId()))(t)))(t)
	if a.admin.Count("retryledger_receipts WHERE marker") == 0 {
		t.Error("the recording lacks a marker")
	}
}

var (
	jsonTag = regexp.MustCompile(`json:"(\w+)`)
	jsonKey = regexp.MustCompile(`"(\w+)":`)
)

func (a application) wantCovered() {
	t, held := a.t, coverage{}
	for _, data := range a.admin.Column(`SELECT result FROM retryledger_receipts WHERE operation > ` + a.Pick(`'\xffffffffffffff02'`, `x'ffffffffffffff02'`)) {
		held.addStored(t, []byte(data), &pb.Receipt{})
	}
	// The ledger's recording answers for the messages within.
	for fields, i := new(pb.Receipt).ProtoReflect().Descriptor().Fields(), 0; i < fields.Len(); i++ {
		held.want(t, fields.Get(i).FullName())
	}
	for _, key := range a.storedKeys() {
		held[protoreflect.FullName("outbox."+key)] = true
	}
	for _, key := range knownKeys(t) {
		held.want(t, protoreflect.FullName("outbox."+key))
	}
}

// storedKeys are those in the JSON of the outbox's rows, but for a reference's and a trace's own.
func (a application) storedKeys() (keys []string) {
	rows := a.admin.Column(`SELECT concat_ws('', origin, progress) FROM retryledger_outbox`)
	for _, key := range jsonKey.FindAllStringSubmatch(strings.Join(rows, ""), -1) {
		if !slices.Contains([]string{"name", "value", "traceparent"}, key[1]) {
			keys = append(keys, key[1])
		}
	}
	return keys
}

// knownKeys are those that the code reads. They come from its source, as the types are not exported.
func knownKeys(t *testing.T) (keys []string) {
	for _, file := range []string{"outbox/table.go", "outbox/outcome.go", "guard/delivery.go"} {
		for _, tag := range jsonTag.FindAllStringSubmatch(read(t, "../internal/client/"+file), -1) {
			keys = append(keys, tag[1])
		}
	}
	return keys
}

func TestRecordedApplicationOpensWholeAndGoesOn(t *testing.T) {
	stack.Each(t, func(t *testing.T, kind stack.Kind) {
		t.Parallel()
		files := must(filepath.Glob(filepath.Join("testdata", "*", string(kind), "application.sql")))(t)
		if len(files) == 0 {
			t.Fatal("there are no recordings")
		}
		for _, file := range files {
			a := newApplication(t, kind)
			if kind == stack.MariaDB {
				a.admin.Exec(read(t, file))
			} else {
				a.dumps.restore(read(t, file))
			}
			check(t, a.Migrate(t.Context()))
			a.wantReceipts()
			a.wantMessages()
		}
	})
}

func (a application) wantReceipts() {
	conn, stop := a.shop(nil, func(ctx context.Context, _ string) (*shopv1.ChargeResponse, error) {
		return stack.Run(ctx, a.App, func(stack.Tx) (*shopv1.ChargeResponse, error) {
			return &shopv1.ChargeResponse{ChargeId: "again"}, nil
		})
	})
	defer stop()
	if reply, err := shopv1.NewPaymentsClient(conn).Charge(a.t.Context(), chargeOf("receipt")); reply.GetChargeId() != "ch_receipt" {
		a.t.Errorf("the receipt was replayed as %v and %v", reply, err)
	}
	if reply, err := shopv1.NewPaymentsClient(conn).Charge(a.t.Context(), chargeOf("partial")); sdk.OutcomeOf(err) != sdk.Uncertain {
		a.t.Errorf("the partial receipt was answered %v and %v", reply, err)
	}
}

func (a application) wantMessages() {
	t := a.t
	known := knownKeys(t)
	for _, key := range a.storedKeys() {
		if !slices.Contains(known, key) {
			t.Errorf("nothing reads the key %q in the outbox's rows", key)
		}
	}
	byID := map[string]outbox.Message{}
	for _, m := range must(a.List(t.Context()))(t) {
		byID[m.ID] = m
	}
	if m := byID["parked"]; !m.DueAt.IsZero() || string(m.Payload) != "\x00\xff" || m.Tries != 1 || !strings.Contains(m.LastError, "no such address") {
		t.Errorf("the parked message is %+v", m)
	}
	if m := byID["untried"]; m.Scope != "tenant-1" || m.OrderingKey != "customer-1" || !strings.Contains(fmt.Sprint(m.References), "8472") {
		t.Errorf("the untried message is %+v", m)
	}

	conn, stop := a.shop(nil, func(ctx context.Context, _ string) (*shopv1.ChargeResponse, error) {
		op, _ := sdk.OperationFrom(ctx)
		return &shopv1.ChargeResponse{ChargeId: "sent as " + op.ID}, nil
	})
	defer stop()
	a.admin.Exec(`UPDATE retryledger_outbox SET due_at = now(), last_error = '' WHERE due_at IS NOT NULL`)
	var mu sync.Mutex
	got := map[string]string{}
	a.relayUntil(conn, 0, "last_error = ''", func(r outbox.Result[*shopv1.ChargeResponse]) error {
		mu.Lock()
		defer mu.Unlock()
		got[r.ID] = r.Reply.GetChargeId()
		if r.Outcome == sdk.Failed {
			got[r.ID] = status.Convert(r.Err).Message()
		} else if r.Err != nil {
			got[r.ID] = sdk.Reason(r.Err).String()
		}
		return nil
	})
	want := map[string]string{
		"completed": "ch_completed", "declined": "card declined", "cancelled": "REASON_CANCELLED", "untried": "sent as untried",
		"doubted":    "sent as doubted", // Its doubt was the other ledger's to keep.
		"superseded": "sent as " + ident.SuccessorID(chargeKey("superseded")),
	}
	if !maps.Equal(got, want) {
		t.Errorf("the outcomes are %q, want %q", got, want)
	}
	if op := a.status(&pb.OperationKey{Step: chargeStep, Scope: "tenant-1", Id: "untried"}).GetOperation(); op.GetAttempts()[0].GetTraceId() != traceID {
		t.Errorf("the message lost its trace: %v", op)
	}
}
