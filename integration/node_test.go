package integration

import (
	"context"
	"crypto/rand"
	"encoding/json"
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

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk"
)

const (
	nodeExample = "../examples/node"
	nodeStep    = "checkout/charge"
	// patientStep leaves a loaded machine no timeout to hit.
	patientStep = "sender: orders, attempt_timeout: 20s, budget: 50s, lease: 30s"
)

// startNode runs a script of an npm package whose dependencies are installed.
func startNode(t *testing.T, folder, script string, args ...string) *harness.Process {
	t.Helper()
	folder, err := filepath.Abs(folder)
	harness.Must(t, err)
	if _, err := os.Stat(filepath.Join(folder, "node_modules")); err != nil {
		pgtest.Missing(t, "npm packages", "`npm ci` has not run in "+folder)
	}
	return harness.Start(t, pgtest.Need(t, "node"), append([]string{filepath.Join(folder, script)}, args...)...)
}

// charged is what a caller learns, in the form that orders.js prints.
type charged struct {
	Outcome, Reason, Status, Message string
	ChargeID                         string `json:"charge_id"`
}

// language is a sender and a receiver of checkout/charge.
type language struct {
	charge func(t *testing.T, addr, id, customer string, amount int64) charged
	// addr is the receiver's, and log has a line for each of its effects.
	addr string
	log  func() string
}

// bilingual is one ledger, with both languages on it.
type bilingual struct {
	server       *harness.Server
	orders       *sdk.Client
	golang, node language
}

func nodeAgreement(rules string) string {
	return `
workflow: checkout
steps:
  charge: {receiver: payments, grpc: /shop.v1.Payments/Charge, ignore_fields: [client_time], ` + rules + "}"
}

func startBilingual(t *testing.T, rules, keys string) *bilingual {
	t.Helper()
	server := harness.Serve(t, harness.SQLite(t), harness.Agreements(t, nodeAgreement(rules)))
	flags, opts := []string{"--server=" + server.Addr}, []sdk.Option{}
	if keys != "" {
		ring, err := sdk.ParseKeyRing([]byte(keys))
		harness.Must(t, err)
		flags, opts = append(flags, "--keys="+harness.File(t, "keys", keys)), append(opts, sdk.WithKeyRing(ring))
	}
	b := &bilingual{server: server, orders: harness.Client(t, server.Addr, "orders", opts...)}
	b.node = nodeSide(t, flags)
	b.golang = goSide(t, b.orders, harness.Client(t, server.Addr, "payments", opts...))
	return b
}

func nodeSide(t *testing.T, flags []string) language {
	t.Helper()
	payments := startNode(t, nodeExample, "payments.js", append([]string{"--listen=" + harness.AnyPort}, flags...)...)
	charge := func(t *testing.T, addr, id, customer string, amount int64) (got charged) {
		t.Helper()
		args := []string{"--payments=" + addr, "--id=" + id, "--customer=" + customer, fmt.Sprint("--amount=", amount)}
		harness.Must(t, json.Unmarshal([]byte(startNode(t, nodeExample, "orders.js", append(args, flags...)...).Wait().Stdout), &got))
		return got
	}
	return language{charge: charge, addr: payments.Await(`listening on (\S+)\n`)[1], log: payments.Output}
}

// goSide behaves as orders.js and payments.js do.
func goSide(t *testing.T, orders, payments *sdk.Client) language {
	t.Helper()
	var (
		mu  sync.Mutex
		log string
	)
	addr := serveCharge(t, func(ctx context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
		op, _ := sdk.OperationFrom(ctx)
		switch {
		case req.Customer == "declined":
			return nil, status.Errorf(codes.FailedPrecondition, "card declined (%s)", rand.Text())
		case req.Customer == "busy" && op.Attempt == 1:
			return nil, sdk.WithOutcome(status.Error(codes.Unavailable, "try again"), sdk.NotApplied)
		}
		mu.Lock()
		defer mu.Unlock()
		reply := &shopv1.ChargeResponse{ChargeId: "ch_" + rand.Text()}
		log += fmt.Sprintf("charged %d for %s as %s\n", req.Amount, op.ID, reply.ChargeId)
		if req.Customer == "broken" {
			return nil, status.Error(codes.Internal, "the database went away")
		}
		return reply, nil
	}, grpc.UnaryInterceptor(payments.UnaryServerInterceptor()))

	charge := func(t *testing.T, addr, id, customer string, amount int64) charged {
		t.Helper()
		req := &shopv1.ChargeRequest{Customer: customer, Amount: amount, ClientTime: time.Now().UnixMilli()}
		reply, err := shopv1.NewPaymentsClient(harness.Conn(t, addr, orders.DialOptions()...)).Charge(t.Context(), req, sdk.OperationID(id))
		got := charged{Outcome: strings.ReplaceAll(sdk.OutcomeOf(err).String(), " ", "_"), ChargeID: reply.GetChargeId()}
		if err != nil {
			got.Status, got.Message = code.Code(status.Code(err)).String(), status.Convert(err).Message()
		}
		if reason := sdk.Reason(err); reason != pb.Reason_REASON_UNSPECIFIED {
			got.Reason = rpcerr.Name(reason)
		}
		return got
	}
	return language{charge: charge, addr: addr, log: func() string {
		mu.Lock()
		defer mu.Unlock()
		return log
	}}
}

type chargeHandler func(context.Context, *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error)

type chargeServer struct {
	shopv1.UnimplementedPaymentsServer
	handle chargeHandler
}

func (s chargeServer) Charge(ctx context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	return s.handle(ctx, req)
}

func serveCharge(t *testing.T, handle chargeHandler, opts ...grpc.ServerOption) string {
	t.Helper()
	listener, err := net.Listen("tcp", harness.AnyPort)
	harness.Must(t, err)
	server := grpc.NewServer(opts...)
	shopv1.RegisterPaymentsServer(server, chargeServer{handle: handle})
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	return listener.Addr().String()
}

// delivery is a receiver's reply to one arrival.
type delivery struct {
	chargeID, message, outcome string
	code                       codes.Code
	reason                     pb.Reason
	replayed, noRetry          bool
}

func deliverCharge(ctx context.Context, conn *grpc.ClientConn, md metadata.MD, req *shopv1.ChargeRequest) delivery {
	var trailer metadata.MD
	reply, err := shopv1.NewPaymentsClient(conn).Charge(metadata.NewOutgoingContext(ctx, md), req, grpc.Trailer(&trailer))
	value := func(name string) string { return strings.Join(trailer[name], ",") }
	return delivery{
		chargeID: reply.GetChargeId(), message: status.Convert(err).Message(), code: status.Code(err), reason: rpcerr.Reason(err),
		outcome: value("retryledger-outcome"), replayed: value("idempotent-replayed") == "true", noRetry: value("grpc-retry-pushback-ms") == "-1",
	}
}

// losingReplies delivers each request to the receivers in turn. Their replies go to the test, and never to the sender.
func losingReplies(t *testing.T, receivers ...language) (addr string, next func() delivery) {
	t.Helper()
	var conns []*grpc.ClientConn
	for _, receiver := range receivers {
		conns = append(conns, harness.Conn(t, receiver.addr))
	}
	lost := make(chan delivery, 16)
	addr = serveCharge(t, func(ctx context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		for _, conn := range conns {
			lost <- deliverCharge(ctx, conn, md, req)
		}
		return nil, status.Error(codes.Unavailable, "the connection broke")
	})
	return addr, func() delivery {
		t.Helper()
		if len(lost) == 0 {
			t.Fatal("a request did not arrive")
		}
		return <-lost
	}
}

// wantEffects counts an operation's effects at both receivers.
func (b *bilingual) wantEffects(t *testing.T, id string, want int) {
	t.Helper()
	// A pipe keeps its order, so once a later line is read, all the earlier ones are.
	last := b.golang.charge(t, b.node.addr, rand.Text(), "alice", 1)
	harness.Eventually(t, func() error {
		if !strings.Contains(b.node.log(), " as "+last.ChargeID+"\n") {
			return fmt.Errorf("payments.js has not printed %+v", last)
		}
		return nil
	})
	if got := strings.Count(b.node.log()+b.golang.log(), " for "+id+" as "); got != want {
		t.Errorf("%s took effect %d times, want %d", id, got, want)
	}
}

func wantCharged(t *testing.T, got, want charged) {
	t.Helper()
	if want.Message == "" {
		got.Message = ""
	}
	if got != want {
		t.Errorf("the caller got %+v, want %+v", got, want)
	}
}

func (b *bilingual) eachDirection(t *testing.T, name string, test func(t *testing.T, id string, from, to language)) {
	t.Helper()
	t.Run("node to go/"+name, func(t *testing.T) { test(t, rand.Text(), b.node, b.golang) })
	t.Run("go to node/"+name, func(t *testing.T) { test(t, rand.Text(), b.golang, b.node) })
}

func TestNodeAndGoReplayWhatTheOtherStored(t *testing.T) {
	t.Parallel()
	for name, keys := range map[string]string{"in the clear": "", "encrypted": "test=" + strings.Repeat("A", 43) + "="} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			b := startBilingual(t, patientStep, keys)
			for customer, want := range map[string]struct {
				outcome, status string
				effects         int
			}{"alice": {"completed", "", 1}, "declined": {"failed", "FAILED_PRECONDITION", 0}} {
				b.eachDirection(t, want.outcome, func(t *testing.T, id string, from, to language) {
					// The request is also resent to a replica in the sender's language.
					addr, next := losingReplies(t, to, from)
					got := from.charge(t, addr, id, customer, 1<<53+1)
					first, resent := next(), next()
					if first.outcome != want.outcome || first.replayed || first.chargeID+first.message == "" {
						t.Fatalf("the receiver answered %+v", first)
					}
					original := charged{Outcome: want.outcome, Status: want.status, ChargeID: first.chargeID, Message: first.message}
					wantCharged(t, got, original)
					wantCharged(t, to.charge(t, addr, id, customer, 1<<53+1), original)
					if first.replayed = true; resent != first {
						t.Errorf("the other receiver answered %+v, want %+v", resent, first)
					}
					b.wantEffects(t, id, want.effects)
				})
			}
		})
	}
}

func TestNodeAndGoGuardEachOthersCalls(t *testing.T) {
	t.Parallel()
	b := startBilingual(t, patientStep, "")

	b.eachDirection(t, "a released claim is retried, and another amount is a conflict", func(t *testing.T, id string, from, to language) {
		got := from.charge(t, to.addr, id, "busy", 100)
		for _, sender := range []language{from, to} {
			wantCharged(t, sender.charge(t, to.addr, id, "busy", 200), charged{Outcome: "uncertain", Reason: "PAYLOAD_CHANGED", Status: "FAILED_PRECONDITION"})
		}
		b.wantEffects(t, id, 1)
		if got.Outcome != "completed" || !strings.Contains(to.log(), "charged 100 for "+id+" as "+got.ChargeID+"\n") {
			t.Errorf("the caller got %+v, and the receiver did:\n%s", got, to.log())
		}
	})

	b.eachDirection(t, "an error after the effect is uncertain until it is resolved", func(t *testing.T, id string, from, to language) {
		wantCharged(t, from.charge(t, to.addr, id, "broken", 100), charged{Outcome: "uncertain", Reason: "UNCERTAIN", Status: "FAILED_PRECONDITION"})
		b.server.MustRun("ops", "resolve", nodeStep, id, "--as=completed", "--why=on the statement", `--reply={"chargeId": "ch_found"}`)
		wantCharged(t, from.charge(t, to.addr, id, "broken", 100), charged{Outcome: "completed", ChargeID: "ch_found"})
		b.wantEffects(t, id, 1)
	})

	b.eachDirection(t, "requests that come too late are not applied", func(t *testing.T, id string, from, to language) {
		delayed := make(chan metadata.MD, 16)
		addr := serveCharge(t, func(ctx context.Context, _ *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
			md, _ := metadata.FromIncomingContext(ctx)
			delayed <- md
			return nil, status.Error(codes.Unavailable, "the connection broke")
		})
		wantCharged(t, from.charge(t, addr, id, "alice", 100), charged{Outcome: "not_applied", Reason: "STOPPED", Status: "FAILED_PRECONDITION"})
		if len(delayed) != 3 {
			t.Errorf("%d requests were sent, want 3", len(delayed))
		}
		for range len(delayed) {
			got := deliverCharge(t.Context(), harness.Conn(t, to.addr), <-delayed, &shopv1.ChargeRequest{Customer: "alice", Amount: 100})
			if got.reason != pb.Reason_REASON_VOID_PERMIT || got.outcome != "not_applied" || !got.noRetry {
				t.Errorf("a late request got %+v", got)
			}
		}
		b.wantEffects(t, id, 0)
	})

	b.eachDirection(t, "a receiver refuses what has no ID or no permit", func(t *testing.T, id string, _, to language) {
		for _, c := range []struct {
			md     metadata.MD
			code   codes.Code
			reason pb.Reason
		}{
			{metadata.MD{}, codes.InvalidArgument, pb.Reason_REASON_BAD_ID},
			{metadata.MD{"idempotency-key": {id}}, codes.FailedPrecondition, pb.Reason_REASON_NO_PERMIT},
			{metadata.MD{"idempotency-key": {id}, "retryledger-permit": {"made-up"}}, codes.FailedPrecondition, pb.Reason_REASON_NO_PERMIT},
		} {
			got := deliverCharge(t.Context(), harness.Conn(t, to.addr), c.md, &shopv1.ChargeRequest{Amount: 100})
			if got.code != c.code || got.reason != c.reason || got.outcome != "uncertain" {
				t.Errorf("with %v: got %+v, want %s", c.md, got, c.reason)
			}
		}
		b.wantEffects(t, id, 0)
	})

	b.eachDirection(t, "a receiver with no guard is called once", func(t *testing.T, id string, from, to language) {
		var effects atomic.Int32
		addr := serveCharge(t, func(context.Context, *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
			return &shopv1.ChargeResponse{ChargeId: fmt.Sprint("ch_", effects.Add(1))}, nil
		})
		for _, sender := range []language{from, to} {
			wantCharged(t, sender.charge(t, addr, id, "alice", 100), charged{Outcome: "completed", ChargeID: "ch_1"})
		}
	})
}

func TestNodeAndGoReceiversReadTheSameMetadata(t *testing.T) {
	t.Parallel()
	b := startBilingual(t, `sender: "*", match_headers: [account, host], id_header: event-id`, "test="+strings.Repeat("A", 43)+"=")
	deliver := func(t *testing.T, to language, id, account, tenant string) delivery {
		md := metadata.Pairs("event-id", id, "account", account, "retryledger-scope", tenant)
		return deliverCharge(t.Context(), harness.Conn(t, to.addr, grpc.WithAuthority("Pay.test")), md, &shopv1.ChargeRequest{Amount: 100})
	}
	b.eachDirection(t, "a replay, and two conflicts", func(t *testing.T, id string, first, second language) {
		original := deliver(t, first, id, "acme", "one")
		if original.replayed = true; original.chargeID == "" || deliver(t, second, id, "acme", "one") != original {
			t.Errorf("%+v was not replayed", original)
		}
		for _, got := range []delivery{deliver(t, second, id, "globex", "one"), deliver(t, second, id, "acme", "two")} {
			if got.reason != pb.Reason_REASON_PAYLOAD_CHANGED {
				t.Errorf("got %+v", got)
			}
		}
		b.wantEffects(t, id, 1)
	})
}

func TestNodeReceiverRunsNothingUnderAnIDHeaderThatHasChanged(t *testing.T) {
	t.Parallel()
	b := startBilingual(t, `sender: "*"`, "")
	b.server.MustRun("apply", harness.File(t, "later.yaml", nodeAgreement(`sender: "*", id_header: event-id`)))
	md := metadata.Pairs("idempotency-key", "a", "event-id", "b")
	if got := deliverCharge(t.Context(), harness.Conn(t, b.node.addr), md, &shopv1.ChargeRequest{Amount: 100}); !strings.Contains(got.message, "restart") {
		t.Errorf("got %+v", got)
	}
}

func TestNodeReceiverRenewsItsLeaseUntilRunTimeout(t *testing.T) {
	t.Parallel()
	const lease = 4 * time.Second
	b := startBilingual(t, fmt.Sprintf("sender: orders, attempt_timeout: 1s, budget: 30s, lease: %s, run_timeout: %s", lease, lease+time.Second/2), "")

	// The sender's own attempt times out, so it has to wait on the ledger.
	wantCharged(t, b.node.charge(t, b.node.addr, "order-1", "stuck", 100), charged{Outcome: "uncertain", Reason: "UNCERTAIN", Status: "FAILED_PRECONDITION"})
	harness.Eventually(t, func() error {
		op, err := b.orders.Status(t.Context(), nodeStep, "order-1")
		harness.Must(t, err)
		claim := op.Record.Attempts[op.Attempt-1].Claim
		if held := claim.GetLeaseUntil().AsTime().Sub(claim.GetGrantedAt().AsTime()); held <= lease {
			t.Fatalf("the lease lasted %s, so it was not renewed", held)
		}
		if len(claim.GetReports()) == 0 {
			return errors.New("the handler has not been stopped")
		}
		return nil
	})
	b.wantEffects(t, "order-1", 0)
}

func TestNodeReceiverRunsNothingWithoutTheLedger(t *testing.T) {
	t.Parallel()
	b := startBilingual(t, patientStep, "")
	b.server.Pause()
	got := deliverCharge(t.Context(), harness.Conn(t, b.node.addr), metadata.MD{"idempotency-key": {"order-1"}}, &shopv1.ChargeRequest{Amount: 100})
	if got.code != codes.Unavailable || got.reason != pb.Reason_REASON_LEDGER_UNAVAILABLE || got.outcome != "not_applied" {
		t.Errorf("got %+v", got)
	}
	b.server.Resume()
	b.wantEffects(t, "order-1", 0)
}

func TestNodeReceiverRunsNothingUnderAnotherMethodsPermit(t *testing.T) {
	t.Parallel()
	b := startBilingual(t, patientStep+"}\n  trial: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Try, attempt_timeout: 10s", "")
	sent, err := pb.NewLedgerClient(harness.Conn(t, b.server.Addr)).RecordAttempt(t.Context(), &pb.RecordAttemptRequest{
		Key: &pb.OperationKey{Step: "checkout/trial", Id: "order-1"}, Service: "orders", Revision: 1, Token: []byte(rand.Text()),
		Intent: pb.Intent_INTENT_SEND, Fingerprint: &pb.Fingerprint{Scheme: "v1", Digest: []byte("digest")},
	})
	harness.Must(t, err)
	md := metadata.MD{"idempotency-key": {"order-1"}, "retryledger-permit": {sent.GetAnswer().GetPermit()}}
	if got := deliverCharge(t.Context(), harness.Conn(t, b.node.addr), md, &shopv1.ChargeRequest{Amount: 100}); got.reason != pb.Reason_REASON_NO_PERMIT {
		t.Errorf("got %+v", got)
	}
	b.wantEffects(t, "order-1", 0)
}

func TestNodeExampleMatchesThePublishedVectors(t *testing.T) {
	t.Parallel()
	if result := startNode(t, nodeExample, "vectors.test.js").Wait(); result.Status != 0 || !strings.Contains(result.Stdout, "grpc: ") {
		t.Errorf("status %d:\n%s", result.Status, result.Stdout)
	}
}
