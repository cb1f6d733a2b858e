package sim

import (
	"context"
	"errors"
	"net"
	"slices"
	"time"

	"google.golang.org/grpc/test/bufconn"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

type transport string

const (
	overGRPC   transport = "gRPC"
	overHTTP   transport = "HTTP"
	asFunction transport = "a function"
)

// request is a call as an application makes or receives it. Only the amount is
// in its payload, so two tenants' requests are the same bytes.
type request struct {
	// call is the shop's call that led to it, which only the simulation can know.
	call    *call
	amount  int64
	version int
	// key is its Idempotency-Key.
	key  string
	opts []sdk.CallOption
}

// answer is what a caller gets.
type answer struct {
	outcome sdk.Outcome
	reason  pb.Reason
	// receipt names the effect, if the reply holds one.
	receipt string
	err     error
	// response is set if an HTTP reply came.
	response *response
}

// reply is how a handler ends: in a way of its own, or with the answer that it got.
type reply struct {
	ending  *ending
	receipt string
	relayed *answer
}

// service is some replicas behind a load balancer.
type service struct {
	*world
	name     string
	step     *step
	replicas []*replica
	handle   func(*replica, context.Context, request) reply
	listener *bufconn.Listener
	// down is when it refuses connections.
	down span
}

func (w *world) startServices() {
	p := w.plan
	if p.authorize != nil {
		w.cards = w.newService("cards", p.authorize, (*replica).authorize, nil)
	}
	w.payments = w.newService("payments", p.charge, (*replica).pay, w.cards)
	front := w.payments
	if p.hop {
		w.gateway = w.newService("gateway", p.charge, (*replica).forward, w.payments)
		front = w.gateway
	}
	w.shop = w.newService("shop", nil, nil, front)
	if p.verifiers {
		w.startVerifiers()
	}
}

// newService starts a service that receives step s, unless that is nil, and calls next, unless that is.
func (w *world) newService(name string, s *step, handle func(*replica, context.Context, request) reply, next *service) *service {
	svc := &service{world: w, name: name, step: s, handle: handle, listener: bufconn.Listen(pipeSize)}
	switch {
	case s != nil && s.external:
		svc.replicas = []*replica{{world: w, name: name}}
		if d := w.dice(name); d.percent(20) {
			svc.down.to = d.between(0, stormy)
		}
	case name == "gateway":
		svc.replicas = []*replica{w.newReplica(name, 1)}
	default:
		svc.replicas = []*replica{w.newReplica(name, 1), w.newReplica(name, 2)}
	}
	for _, r := range svc.replicas {
		switch {
		case next == nil:
		case next.step.transport == overGRPC:
			r.send = r.grpcSender(next)
		case next.step.transport == overHTTP:
			r.send = r.httpSender(next)
		default:
			r.send = next.consume
		}
	}
	switch {
	case s == nil:
	case s.transport == overGRPC:
		svc.serveGRPC()
	case s.transport == overHTTP:
		svc.serveHTTP()
	}
	return svc
}

func (s *service) dial(ctx context.Context, _ string) (net.Conn, error) {
	if s.down.has(s.now()) {
		return nil, &net.OpError{Op: "dial", Net: "pipe", Err: errors.New("connection refused")}
	}
	return s.listener.DialContext(ctx)
}

func (s *service) pick(d dice) *replica {
	return oneOf(d, slices.DeleteFunc(slices.Clone(s.replicas), (*replica).crashed)...)
}

// mishap is what the path before a service answers in place of a replica.
type mishap string

const (
	delivered  mishap = ""
	brokenPath mishap = "a broken connection"
	badGateway mishap = "a bad gateway"
	timedOut   mishap = "a timeout"
)

// deliver is the path to a service: a mesh, a load balancer and a network. It
// returns the reply of a replica, or else what it answers itself.
func deliver[Reply any](ctx context.Context, s *service, c *call, serve func(context.Context, *replica) Reply) (Reply, mishap) {
	var none Reply
	d := s.dice(s.name + c.name())
	time.Sleep(d.between(time.Millisecond, 9*time.Millisecond))
	first, second := s.pick(d), s.pick(d)
	ctx = context.WithValue(ctx, tenantKey{}, c.order.tenant)
	// behind has a replica serve the request, though nobody waits for its reply.
	behind := func(delay time.Duration) {
		if s.step.transport == asFunction {
			c.redelivered = true
		}
		s.at(s.now()+delay, func() {
			s.noteMode(c.order)
			serve(context.WithoutCancel(ctx), second)
		})
	}
	fault, own := "", oneOf(d, brokenPath, badGateway, timedOut)
	if s.faulty() && d.percent(s.plan.pathFaults) {
		fault = oneOf(d, "loses the request", "holds the request", "repeats the request", "loses the reply")
		s.log(s.name, "the path %s of %s", fault, c.name())
	}
	switch fault {
	case "loses the request":
		return none, own
	case "holds the request":
		behind(d.between(0, longestDelay))
		_ = sleep(ctx, d.between(0, longestDelay))
		return none, own
	case "repeats the request":
		// Nothing can protect a third party from that, but its own deduplication.
		if !s.step.external {
			behind(d.between(0, oneOf(d, 10*time.Millisecond, longestDelay)))
		}
	}
	s.noteMode(c.order)
	reply := serve(ctx, first)
	time.Sleep(d.between(time.Millisecond, 9*time.Millisecond))
	if fault == "loses the reply" || first.crashed() {
		return none, own
	}
	return reply, delivered
}

type tenantKey struct{}

// tenantOf is the scope hook. It knows the tenant of an arrival, as authentication would, but not of a handler's call.
func tenantOf(ctx context.Context) (string, error) {
	tenant, _ := ctx.Value(tenantKey{}).(string)
	if _, inHandler := sdk.OperationFrom(ctx); inHandler {
		return "", nil
	}
	return tenant, nil
}
