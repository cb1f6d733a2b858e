package integration

import (
	"context"
	"net"
	"os/exec"
	"path/filepath"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
)

const externalCharge = `
workflow: shop
steps:
  charge: {sender: orders, receiver: provider, external: true, grpc: /shop.v1.Payments/Charge, attempt_timeout: 20s, budget: 30s}`

// grpcProvider is a third party that charges, and then answers with err.
type grpcProvider struct {
	shopv1.UnimplementedPaymentsServer
	err     error
	addr    string
	effects atomic.Int32
}

func (p *grpcProvider) Charge(context.Context, *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	p.effects.Add(1)
	return &shopv1.ChargeResponse{}, p.err
}

func provideGRPC(t *testing.T, answer error) *grpcProvider {
	t.Helper()
	l, err := net.Listen("tcp", harness.AnyPort)
	harness.Must(t, err)
	p, server := &grpcProvider{err: answer, addr: l.Addr().String()}, grpc.NewServer()
	shopv1.RegisterPaymentsServer(server, p)
	go func() { _ = server.Serve(l) }()
	t.Cleanup(server.Stop)
	return p
}

func TestMiddlewareV1AfterTheGuardChargesOnce(t *testing.T) {
	t.Parallel()
	binary := filepath.Join(harness.Folder(t), "middleware-v1")
	build := exec.CommandContext(t.Context(), "go", "build", "-C", "testdata/middleware-v1", "-buildvcs=false", "-ldflags=-s -w", "-o", binary)
	if output, err := build.CombinedOutput(); err != nil {
		t.Fatalf("build middleware-v1: %v\n%s", err, output)
	}
	server := harness.Serve(t, harness.SQLite(t), harness.Agreements(t, externalCharge))
	provider := provideGRPC(t, status.Error(codes.Unavailable, "the reply was lost"))
	got := harness.Start(t, binary, server.Addr, provider.addr).Wait()
	if effects := provider.effects.Load(); effects != 1 || got.Stdout != "uncertain\n" {
		t.Errorf("%d effects, and the caller got %+v", effects, got)
	}
}
