package cli

import (
	"context"
	"crypto/rand"
	"encoding/csv"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/server"
)

const shopAgreements = `workflow: shop
steps:
  charge:
    sender: orders
    receiver: payments
    grpc: /shop.v1.Payments/Charge
    passive: [gateway]
    note: Page the payments on-call.
  authorize:
    sender: payments
    receiver: cards
    external: true
    http: POST /authorizations
  order:
    sender: "*"
    receiver: orders
    http: POST /orders
`

var testFingerprint = &pb.Fingerprint{Scheme: "v1", Digest: []byte{0xa1, 0xb2, 0xc3, 0xd4, 0xe5, 0xf6, 0x07}}

// fixture is a real server on a port of its own, with a clock that moves only when told.
type fixture struct {
	t        *testing.T
	server   *server.Server
	address  string
	ledger   pb.LedgerClient
	registry pb.RegistryClient
	elapsed  atomic.Int64
}

func newFixture(t *testing.T) *fixture {
	t.Helper()
	f := &fixture{t: t}
	agreements, err := registry.Parse("shop.yaml", []byte(shopAgreements))
	f.must(err)
	start := time.Date(2026, 3, 1, 6, 0, 0, 0, time.UTC)
	now := func() time.Time { return start.Add(time.Duration(f.elapsed.Load())) }
	f.server, err = server.Open(t.Context(), server.Config{DB: ":memory:", Agreements: agreements, Now: now})
	f.must(err)
	listener := loopbackListener(t)
	f.address = listener.Addr().String()
	served := make(chan error, 1)
	go func() { served <- f.server.Serve(t.Context(), listener, nil) }()
	conn, err := grpc.NewClient(f.address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	f.must(err)
	f.ledger, f.registry = pb.NewLedgerClient(conn), pb.NewRegistryClient(conn)
	t.Cleanup(func() {
		conn.Close()
		f.must(<-served)
		f.must(f.server.Close())
	})
	return f
}

func loopbackListener(t *testing.T) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { listener.Close() })
	return listener
}

func (f *fixture) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

// pass moves the clock, and has the server write what that implies.
func (f *fixture) pass(d time.Duration) {
	f.t.Helper()
	f.elapsed.Add(int64(d))
	f.must(f.server.Sweep(f.t.Context()))
}

// printed is what one command line came to.
type printed struct {
	t              *testing.T
	status         int
	stdout, stderr string
}

func runLine(ctx context.Context, t *testing.T, stdin string, args ...string) printed {
	var stdout, stderr strings.Builder
	status := Run(ctx, args, strings.NewReader(stdin), &stdout, &stderr)
	return printed{t, status, stdout.String(), stderr.String()}
}

func (f *fixture) run(args ...string) printed { return f.pipe("", args...) }

func (f *fixture) pipe(stdin string, args ...string) printed {
	return runLine(f.t.Context(), f.t, stdin, slices.Concat(args[:1], []string{"--server", f.address}, args[1:])...)
}

// words is the output with its white space evened out, as wrapping and alignment are no promise.
func (p printed) words() string { return strings.Join(strings.Fields(p.stdout+p.stderr), " ") }

func (p printed) want(status int, phrases ...string) printed {
	p.t.Helper()
	if p.status != status {
		p.t.Fatalf("exit status %d, want %d\n%.3000s%.3000s", p.status, status, p.stdout, p.stderr)
	}
	for _, phrase := range phrases {
		if !strings.Contains(p.words(), phrase) {
			p.t.Errorf("the output lacks %q\n%.3000s%.3000s", phrase, p.stdout, p.stderr)
		}
	}
	return p
}

func (p printed) without(phrases ...string) printed {
	p.t.Helper()
	for _, phrase := range phrases {
		if strings.Contains(p.words(), phrase) {
			p.t.Errorf("the output has %q\n%.3000s%.3000s", phrase, p.stdout, p.stderr)
		}
	}
	return p
}

func scratchFile(t *testing.T, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func chargeKey(id string) *pb.OperationKey { return &pb.OperationKey{Step: "shop/charge", Id: id} }

func orderKey(scope, id string) *pb.OperationKey {
	return &pb.OperationKey{Step: "shop/order", Scope: scope, Id: id}
}

func newToken() []byte { return []byte(rand.Text()) }

// ask fills in and sends a RecordAttempt; by default it is the sender's first of a charge.
func (f *fixture) ask(req *pb.RecordAttemptRequest) *pb.Answer {
	f.t.Helper()
	if req.Service == "" {
		req.Service = "orders"
	}
	req.Revision, req.Token, req.Intent, req.Fingerprint = 1, newToken(), pb.Intent_INTENT_SEND, testFingerprint
	resp, err := f.ledger.RecordAttempt(f.t.Context(), req)
	f.must(err)
	return resp.GetAnswer()
}

// claim claims for payments, and returns the claim's token.
func (f *fixture) claim(key *pb.OperationKey, permit string) []byte {
	f.t.Helper()
	token := newToken()
	_, err := f.ledger.Claim(f.t.Context(), &pb.ClaimRequest{
		Key: key, Service: "payments", Revision: 1, Token: token, Permit: permit, Fingerprint: testFingerprint, Instance: "payments-2",
	})
	f.must(err)
	return token
}

// begin sends and claims a charge, and returns the claim's token.
func (f *fixture) begin(key *pb.OperationKey, refs ...*pb.Reference) []byte {
	f.t.Helper()
	return f.claim(key, f.ask(&pb.RecordAttemptRequest{Key: key, References: refs}).GetPermit())
}

func (f *fixture) report(key *pb.OperationKey, claim []byte, outcome pb.Outcome) {
	f.t.Helper()
	_, err := f.ledger.Complete(f.t.Context(), &pb.CompleteRequest{
		Key: key, Service: "payments", ClaimToken: claim, Outcome: outcome, Result: &pb.Result{Data: []byte("original")},
	})
	f.must(err)
}

// orders makes operations of shop/order whose handlers ended with the outcome.
func (f *fixture) orders(outcome pb.Outcome, keys ...*pb.OperationKey) {
	f.t.Helper()
	for chunk := range slices.Chunk(keys, 250) {
		var items []*pb.BatchItem
		for _, key := range chunk {
			claim := &pb.ClaimRequest{Key: key, Service: "orders", Revision: 1, Token: newToken(), Fingerprint: testFingerprint}
			report := &pb.CompleteRequest{Key: key, Service: "orders", ClaimToken: claim.Token, Outcome: outcome, Result: &pb.Result{Data: []byte("original")}}
			items = append(items,
				&pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: claim}},
				&pb.BatchItem{Request: &pb.BatchItem_Complete{Complete: report}})
		}
		resp, err := f.ledger.Batch(f.t.Context(), &pb.BatchRequest{Items: items})
		f.must(err)
		for _, result := range resp.GetResults() {
			if result.GetError() != nil {
				f.t.Fatal(result.GetError())
			}
		}
	}
}

func (f *fixture) read(key *pb.OperationKey) *pb.StatusResponse {
	f.t.Helper()
	resp, err := f.ledger.Status(f.t.Context(), &pb.StatusRequest{Key: key, WithResult: true})
	f.must(err)
	return resp
}

func (f *fixture) wantState(want pb.State, keys ...*pb.OperationKey) {
	f.t.Helper()
	for _, key := range keys {
		if got := f.read(key).GetOperation().GetState(); got != want {
			f.t.Errorf("%v is %v, want %v", key, got, want)
		}
	}
}

// sheet is an exported file, open for editing.
type sheet [][]string

func (f *fixture) export() sheet {
	f.t.Helper()
	rows, err := csv.NewReader(strings.NewReader(f.run("ops", "list", "--state", "uncertain", "--csv").want(exitOK).stdout)).ReadAll()
	f.must(err)
	return rows
}

// set changes one cell in the row whose id cell is id, and returns that row's line.
func (s sheet) set(id, column, value string) int {
	i := slices.IndexFunc(s, func(row []string) bool { return row[slices.Index(s[0], "id")] == id })
	s[i][slices.Index(s[0], column)] = value
	return i + 1
}

func (s sheet) String() string {
	var b strings.Builder
	_ = csv.NewWriter(&b).WriteAll(s) // a Builder takes everything
	return b.String()
}
