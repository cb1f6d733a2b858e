package sim

import (
	"context"
	"fmt"
	"net"
	"slices"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/server"
)

const pipeSize = 16 << 10

// world is the ledger, the services and the books of one history.
type world struct {
	*History
	t    *testing.T
	seed uint64
	// plan holds the agreements as they began. The operator changes copies.
	plan  plan
	books books
	tasks sync.WaitGroup

	ledger *bufconn.Listener
	// operator is a connection to the ledger that no fault touches.
	operator *grpc.ClientConn
	// outage is when nobody can reach the ledger.
	outage                         span
	shop, gateway, payments, cards *service
	replicas                       []*replica

	mu     sync.Mutex
	orders []*order
	calls  []*call
	// current holds the steps as the ledger has them now.
	current map[string]step
	// everObserved means that a step has been in observe mode, and changed that a change was tried.
	everObserved, changed bool
	// paused is the step that the operator paused, and quiet is when no work may start on it.
	paused *step
	quiet  span
}

func newWorld(t *testing.T, seed uint64, h *History) *world {
	w := &world{History: h, t: t, seed: seed, current: map[string]step{}}
	d := w.dice("plan")
	w.plan = newPlan(d)
	for _, s := range w.plan.steps() {
		w.current[s.name], w.everObserved = *s, w.everObserved || s.observed
	}
	if d.percent(20) {
		w.outage = d.span(6 * time.Second)
	}
	// Clean-ups run in reverse, so this outlasts any verifier that stalls while its client closes.
	t.Cleanup(func() { time.Sleep(time.Minute) })
	w.log("plan", "%+v, outage %v\n%s", w.plan.summary(), w.outage, w.plan.agreements())
	w.startLedger()
	w.startServices()
	// The faults count from here, so that every process has started.
	h.start.Store(new(time.Now()))
	return w
}

func (p plan) summary() plan {
	p.charge, p.authorize = nil, nil
	return p
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatalf("seed %d: %v\n%s", w.seed, err, w.History)
	}
}

func (w *world) parse(p plan) []*pb.Agreement {
	agreements, err := registry.Parse("plan", []byte(p.agreements()))
	w.must(err)
	return agreements
}

func (w *world) startLedger() {
	s, err := server.Open(w.t.Context(), server.Config{DB: ":memory:", Agreements: w.parse(w.plan)})
	w.must(err)
	w.ledger = bufconn.Listen(pipeSize)
	ctx, stop := context.WithCancel(context.Background())
	served := make(chan error)
	go func() { served <- s.Serve(ctx, w.ledger, nil) }()
	w.t.Cleanup(func() {
		stop()
		w.must(<-served)
		w.must(s.Close())
	})
	w.operator = w.connect(dialer(w.ledger))
}

func dialer(l *bufconn.Listener) func(context.Context, string) (net.Conn, error) {
	return func(ctx context.Context, _ string) (net.Conn, error) { return l.DialContext(ctx) }
}

func pipeOptions(dial func(context.Context, string) (net.Conn, error)) []grpc.DialOption {
	return []grpc.DialOption{grpc.WithContextDialer(dial), grpc.WithReadBufferSize(0), grpc.WithWriteBufferSize(1 << 10)}
}

func (w *world) connect(dial func(context.Context, string) (net.Conn, error), opts ...grpc.DialOption) *grpc.ClientConn {
	opts = slices.Concat(opts, pipeOptions(dial), []grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		// With no jitter, which gRPC would not take from the seed.
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: time.Second, Multiplier: 1, MaxDelay: time.Second}, MinConnectTimeout: time.Second}),
	})
	conn, err := grpc.NewClient("passthrough:///pipe", opts...)
	w.must(err)
	w.t.Cleanup(func() { w.must(conn.Close()) })
	return conn
}

// at runs a task beside the rest, at a time of the history.
func (w *world) at(when time.Duration, task func()) {
	w.tasks.Go(func() {
		time.Sleep(when - w.now())
		task()
	})
}

// faulty reports whether things may go wrong now.
func (w *world) faulty() bool { return w.begun() && w.now() < stormy }

func (w *world) play() {
	d := w.dice("callers")
	for _, tenant := range w.plan.tenants {
		for id := range oneOf(d, 2, 4) / len(w.plan.tenants) {
			w.orders = append(w.orders, &order{tenant: tenant, id: fmt.Sprint("order-", id+1)})
		}
	}
	for _, o := range w.orders {
		when := d.between(0, 6*time.Second)
		for range oneOf(d, 1, 2, 3, 4) {
			w.at(when, func() { w.charge(o) })
			when += d.between(0, oneOf(d, 50*time.Millisecond, 3*time.Second, 6*time.Second))
		}
	}
	if !w.plan.falseFence && d.percent(35) {
		w.at(d.between(0, 8*time.Second), w.changeAgreements)
	}
	if w.plan.overload {
		w.at(w.gateway.replicas[0].overloaded.from, w.crowdGateway)
	}
	if w.plan.pauses {
		w.at(d.between(0, 5*time.Second), w.pauseStep)
	}
	if w.plan.charge.limitsRetries {
		w.at(d.between(0, 4*time.Second), w.spendRatio)
	}
	w.at(stormy, func() {})
	// Only another run can finish a handler with effects: guarded that did a part of its work.
	w.settle(func(o *order) bool { return w.plan.guarded && len(w.effectsOf(o)) > 0 })
	if w.plan.guarded {
		// A frozen handler reports late, and its cooldown counts from then.
		time.Sleep(max(stormy+longestFreeze+time.Second-w.now(), 0) + longestCooldown)
	}
	// What a caller learns at the end must be true as well.
	for _, o := range w.orders {
		w.charge(o)
	}
	w.settle(func(o *order) bool { return w.plan.guarded && (o.varied || w.plan.charge.receiverOwns) })
	w.judge()
}

// settle waits for the work under way, and then for the verifiers to end all doubt but over the orders that are excused.
func (w *world) settle(excused func(*order) bool) {
	w.tasks.Wait()
	if !w.plan.verifiers || w.everObserved || w.plan.guarded && w.changed {
		return
	}
	request := &pb.ListOperationsRequest{States: []pb.State{pb.State_STATE_PROCESSING, pb.State_STATE_UNCERTAIN}}
	for deadline := w.now() + 5*time.Minute; ; time.Sleep(2 * time.Second) {
		open, err := pb.NewLedgerClient(w.operator).ListOperations(w.t.Context(), request)
		w.must(err)
		i := slices.IndexFunc(open.GetOperations(), func(op *pb.Operation) bool {
			key := op.GetKey()
			// The noise has no verifier.
			return key.GetStep() != "shop/noise" && !slices.ContainsFunc(w.orders, func(o *order) bool {
				return key.GetStep() == "shop/charge" && o.tenant == key.GetScope() && o.id == key.GetId() && excused(o)
			})
		})
		if i < 0 {
			return
		}
		if op := open.GetOperations()[i]; w.now() > deadline {
			w.violate("%s is still %s, though its verifier knows the truth", nameOf(op.GetKey()), op.GetState())
			return
		}
	}
}

func nameOf(key *pb.OperationKey) string {
	return fmt.Sprintf("%s %s/%s", key.GetStep(), key.GetScope(), key.GetId())
}

// changeAgreements applies a few changes, as an operator who never overrides a refusal.
func (w *world) changeAgreements() {
	for range 2 {
		d := w.dice("operator")
		c, next := oneOf(d, changes...), w.currentPlan()
		if s := oneOf(d, next.steps()...); c.apply(next, s) {
			w.register(c, next, s)
		}
		time.Sleep(d.between(0, 4*time.Second))
	}
}

func (w *world) currentPlan() plan {
	w.mu.Lock()
	defer w.mu.Unlock()
	p := w.plan
	p.charge = new(w.current["charge"])
	if p.authorize != nil {
		p.authorize = new(w.current["authorize"])
	}
	return p
}

func (w *world) register(c change, next plan, s *step) {
	request := &pb.RegisterStepsRequest{Author: "operator"}
	for _, a := range w.parse(next) {
		request.Proposals = append(request.Proposals, &pb.Proposal{Agreement: a})
	}
	w.mu.Lock()
	w.changed, w.everObserved = true, w.everObserved || s.observed
	w.mu.Unlock()
	_, err := pb.NewRegistryClient(w.operator).RegisterSteps(w.t.Context(), request)
	w.log("operator", "changes the %s of %s: %+v: %v", c.name, s.name, *s, err)
	if err == nil {
		w.reach("change: " + c.name)
		w.mu.Lock()
		defer w.mu.Unlock()
		w.current[s.name] = *s
	}
}

// crowdGateway gives the gateway more new work than its link will repeat under overload.
func (w *world) crowdGateway() {
	r := w.gateway.replicas[0]
	ctx, cancel := context.WithDeadline(w.t.Context(), w.start.Load().Add(r.overloaded.to))
	defer cancel()
	var crowd sync.WaitGroup
	for n := 0; ctx.Err() == nil; n++ {
		crowd.Go(func() {
			_, _ = r.client.Do(ctx, "shop/noise", fmt.Sprint(n), nil, func(context.Context) ([]byte, error) { return nil, nil }, sdk.Scope(""))
		})
		time.Sleep(7 * time.Millisecond)
	}
	crowd.Wait()
}
