// Package shop has the gRPC services that tests guard. They keep their own
// counts, which owe nothing to the ledger.
package shop

import (
	"context"
	"crypto/rand"
	"net"
	"slices"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/sdk"
)

// Step is the step that [Agreement] registers.
const Step = "checkout/charge"

// Agreement is the server's flag for a step on Payments.Charge, received by
// payments. The fields must name its sender.
func Agreement(t testing.TB, fields string) string {
	t.Helper()
	return harness.Agreements(t, "workflow: checkout\nsteps:\n"+
		"  charge: {receiver: payments, grpc: /shop.v1.Payments/Charge, id_field: request_id, "+fields+"}\n")
}

// Payments charges whenever its handler runs. Its replicas share its counts.
type Payments struct {
	shopv1.UnimplementedPaymentsServer
	// AfterEffect, if set, runs between a charge and the reply, and can fail the call.
	AfterEffect func(id string) error

	mu       sync.Mutex
	arrivals map[string]int
	charges  map[string][]string
}

// Serve starts a guarded replica that uses the servers in target, and returns its address.
func (p *Payments) Serve(t testing.TB, target string, opts ...sdk.Option) string {
	t.Helper()
	return Serve(t, p, p.countArrival, harness.Client(t, target, "payments", opts...).UnaryServerInterceptor())
}

func (p *Payments) countArrival(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	p.mu.Lock()
	if p.arrivals == nil {
		p.arrivals, p.charges = map[string]int{}, map[string][]string{}
	}
	p.arrivals[req.(*shopv1.ChargeRequest).GetRequestId()]++
	p.mu.Unlock()
	return handler(ctx, req)
}

// Charge makes a charge with a new ID.
func (p *Payments) Charge(_ context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	id, charge := req.GetRequestId(), rand.Text()
	p.mu.Lock()
	p.charges[id] = append(p.charges[id], charge)
	p.mu.Unlock()
	if p.AfterEffect != nil {
		if err := p.AfterEffect(id); err != nil {
			return nil, err
		}
	}
	return &shopv1.ChargeResponse{ChargeId: charge}, nil
}

// Arrivals is how many requests with an ID reached the guard.
func (p *Payments) Arrivals(id string) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.arrivals[id]
}

// Charges lists the charges made for an ID.
func (p *Payments) Charges(id string) []string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clone(p.charges[id])
}

// WantOnce checks that a call succeeded, with the only charge made for its ID.
func (p *Payments) WantOnce(t testing.TB, id, charge string, err error) {
	t.Helper()
	if made := p.Charges(id); err != nil || !slices.Equal(made, []string{charge}) {
		t.Errorf("%s: the caller got %q and error %v, and the charges are %q", id, charge, err, made)
	}
}

// Hop is a layer between the two sides, whose work is the function.
type Hop func(ctx context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error)

// Serve starts the hop, and returns its address.
func (h Hop) Serve(t testing.TB) string {
	t.Helper()
	return Serve(t, hopServer{hop: h})
}

type hopServer struct {
	shopv1.UnimplementedPaymentsServer
	hop Hop
}

func (s hopServer) Charge(ctx context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	return s.hop(ctx, req)
}

// Relay passes a request on as a proxy would, and returns the reply's trailer with it.
func Relay(ctx context.Context, next *grpc.ClientConn, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, metadata.MD, error) {
	headers, _ := metadata.FromIncomingContext(ctx)
	var trailer metadata.MD
	reply, err := shopv1.NewPaymentsClient(next).Charge(metadata.NewOutgoingContext(ctx, headers), req, grpc.Trailer(&trailer))
	return reply, trailer, err
}

// Serve serves on a free port until the test ends, and returns the address.
func Serve(t testing.TB, service shopv1.PaymentsServer, interceptors ...grpc.UnaryServerInterceptor) string {
	t.Helper()
	return Listen(t, &shopv1.Payments_ServiceDesc, service, interceptors...)
}

// Listen is [Serve] for any service.
func Listen(t testing.TB, desc *grpc.ServiceDesc, service any, interceptors ...grpc.UnaryServerInterceptor) string {
	t.Helper()
	listener, err := net.Listen("tcp", harness.AnyPort)
	harness.Must(t, err)
	srv := grpc.NewServer(grpc.WaitForHandlers(true), grpc.ChainUnaryInterceptor(interceptors...))
	srv.RegisterService(desc, service)
	go srv.Serve(listener) //nolint:errcheck // callers notice if it fails
	t.Cleanup(srv.Stop)
	return listener.Addr().String()
}

// Orders is a guarded connection from the service orders to addr.
func Orders(t testing.TB, target, addr string) *grpc.ClientConn {
	t.Helper()
	return harness.Conn(t, addr, harness.Client(t, target, "orders").DialOptions()...)
}

// Charge calls Payments.Charge, and returns the ID of the charge.
func Charge(ctx context.Context, conn *grpc.ClientConn, id string) (string, error) {
	reply, err := shopv1.NewPaymentsClient(conn).Charge(ctx, &shopv1.ChargeRequest{RequestId: id, Amount: 100})
	return reply.GetChargeId(), err
}
