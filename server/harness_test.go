package server

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/open"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	charge = "shop/charge" // orders calls payments
	hook   = "shop/hook"   // anyone calls payments
	ship   = "shop/ship"   // billing calls depot

	never = time.Hour
)

func agreement(step, sender, receiver string) *pb.Agreement {
	method := "/shop.v1.Shop/" + step[len("shop/"):]
	return &pb.Agreement{Step: step, Sender: sender, Receiver: receiver, Binding: &pb.Agreement_Grpc{Grpc: method}}
}

// onBothStores runs a test on an empty database of each engine.
func onBothStores(t *testing.T, test func(t *testing.T, db string)) {
	t.Parallel()
	for name, db := range map[string]func(testing.TB) string{"sqlite": sqliteFile, "postgres": pgtest.DSN} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, db(t))
		})
	}
}

func sqliteFile(t testing.TB) string { return filepath.Join(t.TempDir(), "ledger.db") }

// spy is a real store that counts its calls, and can be made to fail or stall.
type spy struct {
	store.Store
	commits, loads, polls, feedReads atomic.Int64
	ahead                            atomic.Int64
	around                           atomic.Pointer[commitHook]
	beforeLoad                       atomic.Pointer[func()]
	down                             atomic.Pointer[error]
	listsStall                       atomic.Bool
	journalsDown                     atomic.Bool
	frozen                           atomic.Pointer[time.Time]
}

type commitHook func(writes []store.Write, commit func() ([]bool, error)) ([]bool, error)

func (s *spy) onCommit(hook commitHook) { s.around.Store(&hook) }

func (s *spy) Now() time.Time {
	return cmp.Or(s.frozen.Load(), new(s.Store.Now())).Add(time.Duration(s.ahead.Load()))
}

// freeze stops the store's clock, but for what the test adds.
func (n *node) freeze() { n.db.frozen.Store(new(n.db.Now())) }

func (s *spy) fault() error {
	if err := s.down.Load(); err != nil {
		return *err
	}
	return nil
}

func (s *spy) Ping(ctx context.Context) error {
	if err := s.fault(); err != nil {
		return err
	}
	return s.Store.Ping(ctx)
}

func (s *spy) Commit(ctx context.Context, writes []store.Write) ([]bool, error) {
	s.commits.Add(1)
	if err := s.fault(); err != nil {
		return nil, err
	}
	commit := func() ([]bool, error) { return s.Store.Commit(ctx, writes) }
	if hook := s.around.Load(); hook != nil && *hook != nil {
		return (*hook)(writes, commit)
	}
	return commit()
}

func (s *spy) Skim(ctx context.Context, keys []store.Key) ([]store.Row, error) {
	s.loads.Add(1)
	if err := s.fault(); err != nil {
		return nil, err
	}
	return s.Store.Skim(ctx, keys)
}

// Load is how large results are read.
func (s *spy) Load(ctx context.Context, keys []store.Key) ([]store.Row, error) {
	if before := s.beforeLoad.Swap(nil); before != nil {
		(*before)()
	}
	return s.Store.Load(ctx, keys)
}

func (s *spy) Versions(ctx context.Context, keys []store.Key) (map[store.Key]int64, error) {
	defer s.polls.Add(1)
	return s.Store.Versions(ctx, keys)
}

func (s *spy) Settlements(ctx context.Context, step string, after uint64, limit int) ([]store.Entry, error) {
	defer s.feedReads.Add(1)
	return s.Store.Settlements(ctx, step, after, limit)
}

func (s *spy) Read(ctx context.Context, journal string, after uint64, limit int) ([]store.Entry, error) {
	if err := s.fault(); err != nil {
		return nil, err
	}
	if s.journalsDown.Load() {
		return nil, errDriver
	}
	return s.Store.Read(ctx, journal, after, limit)
}

func (s *spy) List(ctx context.Context, query store.Query) ([]store.Row, error) {
	if s.listsStall.Load() {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	return s.Store.List(ctx, query)
}

type logBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

func (b *logBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

// setup is what a test may change before its server opens.
type setup struct {
	Config
	limits.Set
	level slog.Level
}

// node is a server on real sockets, and plain stubs that call it.
type node struct {
	t  *testing.T
	s  *Server
	db *spy
	pb.LedgerClient
	pb.RegistryClient
	conn         *grpc.ClientConn
	address, web string
	log          logBuffer
	// stop begins a graceful stop, and served waits for its end.
	stop   context.CancelFunc
	served func() error
}

// openNode opens a server that, by default, does nothing on a timer.
func openNode(t *testing.T, db string, changes ...func(*setup)) *node {
	t.Helper()
	set := setup{Set: limits.Default, level: slog.LevelWarn}
	set.RefreshEvery, set.PollEvery, set.SweepEvery, set.CacheFor = never, never, never, never
	set.AgreementsEvery, set.AgreementsFor = never, never
	set.BacklogFor, set.SpreadFor = 0, 0
	set.KeysPerWriter = 0 // so that stall can occupy every writer
	set.Agreements = []*pb.Agreement{agreement(charge, "orders", "payments"), agreement(hook, "*", "payments"), agreement(ship, "billing", "depot")}
	for _, change := range changes {
		change(&set)
	}
	n := &node{t: t, db: &spy{Store: must(open.Open(t.Context(), db))(t)}}
	set.Logger = slog.New(slog.NewTextHandler(&n.log, &slog.HandlerOptions{Level: set.level}))
	n.s = must(newServer(t.Context(), n.db, set.Config, set.Set))(t)
	t.Cleanup(func() {
		if err := n.s.Close(); err != nil {
			t.Error(err)
		}
	})
	return n
}

func start(t *testing.T, db string, changes ...func(*setup)) *node {
	t.Helper()
	n := openNode(t, db, changes...)
	n.serve(listen(t), listen(t))
	return n
}

func listen(t *testing.T) net.Listener { return must(net.Listen("tcp", "127.0.0.1:0"))(t) }

func (n *node) serve(rpc, web net.Listener) {
	ctx, stop := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- n.s.Serve(ctx, rpc, web) }()
	n.stop, n.served = stop, sync.OnceValue(func() error { return <-done })
	n.t.Cleanup(func() {
		stop()
		if err := n.served(); err != nil {
			n.t.Errorf("Serve: %v", err)
		}
	})
	n.address, n.web = cmp.Or(n.address, rpc.Addr().String()), web.Addr().String()
	n.conn = n.dial(grpc.WithTransportCredentials(insecure.NewCredentials()))
	n.LedgerClient, n.RegistryClient = pb.NewLedgerClient(n.conn), pb.NewRegistryClient(n.conn)
}

func (n *node) dial(options ...grpc.DialOption) *grpc.ClientConn {
	conn := must(grpc.NewClient("passthrough:///"+n.address, options...))(n.t)
	n.t.Cleanup(func() { conn.Close() })
	return conn
}

// must fails the test on an error: must(call())(t).
func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func errOf[T any](_ T, err error) error { return err }

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func refused(t *testing.T, err error, reason pb.Reason) {
	t.Helper()
	if rpcerr.Reason(err) != reason || status.Code(err) != rpcerr.Code(reason) {
		t.Fatalf("got %v (%v), want %v", err, rpcerr.Reason(err), reason)
	}
}

// eventually waits for a condition that no event tells of.
func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// later runs a call in the background, and returns the function that waits for it.
func later[T any](call func() (T, error)) func() (T, error) {
	var (
		value T
		err   error
		done  sync.WaitGroup
	)
	done.Go(func() { value, err = call() })
	return func() (T, error) {
		done.Wait()
		return value, err
	}
}

func token() []byte { return []byte(rand.Text()) }

func keyOf(step, id string) *pb.OperationKey { return &pb.OperationKey{Step: step, Id: id} }

func fingerprint(request string) *pb.Fingerprint {
	return &pb.Fingerprint{Scheme: "v1", Digest: []byte(request)}
}

func sendRequest(id string) *pb.RecordAttemptRequest {
	return &pb.RecordAttemptRequest{
		Key: keyOf(charge, id), Service: "orders", Revision: 1, Token: token(), Intent: pb.Intent_INTENT_SEND, Fingerprint: fingerprint("a"),
	}
}

// claimRequest opens an operation of the step that needs no permit.
func claimRequest(id string) *pb.ClaimRequest {
	return &pb.ClaimRequest{Key: keyOf(hook, id), Service: "payments", Revision: 1, Token: token(), Fingerprint: fingerprint("a")}
}

func report(claim *pb.ClaimRequest, outcome pb.Outcome) *pb.CompleteRequest {
	return &pb.CompleteRequest{Key: claim.GetKey(), Service: "payments", ClaimToken: claim.GetToken(), Outcome: outcome}
}

func success(claim *pb.ClaimRequest, result string) *pb.CompleteRequest {
	req := report(claim, pb.Outcome_OUTCOME_COMPLETED)
	req.Status, req.Result = "OK", &pb.Result{Data: []byte(result)}
	return req
}

func claimItem(req *pb.ClaimRequest) *pb.BatchItem {
	return &pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: req}}
}

func completeItem(req *pb.CompleteRequest) *pb.BatchItem {
	return &pb.BatchItem{Request: &pb.BatchItem_Complete{Complete: req}}
}

func statusItem(req *pb.StatusRequest) *pb.BatchItem {
	return &pb.BatchItem{Request: &pb.BatchItem_Status{Status: req}}
}

func (n *node) claim(req *pb.ClaimRequest, want pb.Decision) *pb.Answer {
	n.t.Helper()
	answer := must(n.Claim(n.t.Context(), req))(n.t).GetAnswer()
	equal(n.t, "Claim", answer.GetDecision(), want)
	return answer
}

// claimed opens an operation and holds its claim.
func (n *node) claimed(id string) *pb.ClaimRequest {
	n.t.Helper()
	req := claimRequest(id)
	n.claim(req, pb.Decision_DECISION_GRANTED)
	return req
}

func (n *node) complete(req *pb.CompleteRequest) {
	n.t.Helper()
	equal(n.t, "Complete", must(n.Complete(n.t.Context(), req))(n.t).GetAnswer().GetDecision(), pb.Decision_DECISION_RECORDED)
}

func (n *node) batch(items ...*pb.BatchItem) []*pb.BatchResult {
	n.t.Helper()
	results := must(n.Batch(n.t.Context(), &pb.BatchRequest{Items: items}))(n.t).GetResults()
	equal(n.t, "results", len(results), len(items))
	return results
}

func (n *node) operation(key *pb.OperationKey) *pb.Operation {
	n.t.Helper()
	return must(n.Status(n.t.Context(), &pb.StatusRequest{Key: key}))(n.t).GetOperation()
}

// stored is a record as it is written, before any deadline is read into it.
func (n *node) stored(key *pb.OperationKey) *pb.Operation {
	n.t.Helper()
	for _, row := range must(n.db.Store.Load(n.t.Context(), []store.Key{ident.Hash(key)}))(n.t) {
		return must(database.Decode(row))(n.t).Operation
	}
	return nil
}

// after moves the clock on, and sweeps.
func (n *node) after(d time.Duration) {
	n.t.Helper()
	n.db.ahead.Add(int64(d))
	if err := n.s.Sweep(n.t.Context()); err != nil {
		n.t.Fatal(err)
	}
}

func (n *node) awaitWaiting(calls int) {
	n.t.Helper()
	eventually(n.t, "the calls wait", func() bool {
		_, metrics := n.fetch("GET", "/metrics", "")
		return strings.Contains(metrics, fmt.Sprintln("retryledger_waiting_calls", calls))
	})
}

func (n *node) awaitQueued(jobs int) {
	n.t.Helper()
	eventually(n.t, "the jobs are queued", func() bool { return n.s.parts.Committer.Len() == jobs })
}

// stall keeps every writer in a commit of one job until resume, which returns
// once the queue is empty, with the writes of each later commit.
func (n *node) stall() (stalled int, resume func() [][]store.Write) {
	var (
		mu      sync.Mutex
		commits [][]store.Write
		calls   sync.WaitGroup
	)
	entered, gate := make(chan struct{}), make(chan struct{})
	n.db.onCommit(func(writes []store.Write, commit func() ([]bool, error)) ([]bool, error) {
		select {
		case <-gate:
			mu.Lock()
			commits = append(commits, slices.Clone(writes))
			mu.Unlock()
		default:
			entered <- struct{}{}
			<-gate
		}
		return commit()
	})
	for range n.db.Writers() {
		calls.Go(func() {
			if _, err := n.Claim(context.Background(), claimRequest(rand.Text())); err != nil {
				n.t.Errorf("a stalled call: %v", err)
			}
		})
		<-entered
	}
	open := sync.OnceFunc(func() { close(gate) })
	n.t.Cleanup(open)
	return n.db.Writers(), func() [][]store.Write {
		open()
		calls.Wait()
		n.s.parts.Committer.Wait()
		return commits
	}
}
