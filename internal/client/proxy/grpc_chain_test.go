package proxy

import (
	"context"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

func TestGRPCRedeployWithoutASchemaRejectsNoRetry(t *testing.T) {
	t.Parallel()
	eachSide(t, func(t *testing.T, fields string, side func(*Config)) {
		r := newGRPCRig(t, grpcStep(unaryCall, fields+", uncertain_as: UNKNOWN"), &service{}, side)
		r.call(r.of("1")).is(codes.OK, "completed", "1")
		r.deploy(func(*grpc.Server) {})
		// It is a replay until the proxy has seen its connection end.
		got := r.call(r.of("1"))
		for got.status.Code() == codes.OK {
			got = r.call(r.of("1"))
		}
		got.is(codes.Unknown, "uncertain", "--descriptors")
		r.saw(1)
	})
}

func TestGRPCServiceSeesNoPermitThatWasClaimed(t *testing.T) {
	t.Parallel()
	r := newGRPCRig(t, grpcStep(unaryCall, "sender: orders, receiver: payments, attempt_timeout: 20s, budget: 30s"), &service{
		handle: func(ctx context.Context, _ *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
			if permit := metadata.ValueFromIncomingContext(ctx, "retryledger-permit"); permit != nil {
				t.Errorf("the service saw %q", permit)
			}
			return &testpb.SimpleResponse{}, nil
		},
	})
	_, err := testpb.NewTestServiceClient(r.dial(r.addr, r.ledger.Client("orders").DialOptions()...)).UnaryCall(t.Context(), &testpb.SimpleRequest{}, sdk.OperationID("1"))
	r.must(err)
	r.saw(1)
}

func TestGRPCHopBetweenTwoProxiesForwardsEachPermitOnce(t *testing.T) {
	t.Parallel()
	agreement := grpcStep(unaryCall, "sender: orders, passive: [payments], receiver: cards, attempt_timeout: 20s, budget: 30s")
	out := newGRPCRig(t, agreement, &service{}, outgoing)
	out.deploy(func(s *grpc.Server) { reflection.Register(s) }, grpc.UnaryInterceptor(out.ledger.Client("cards").UnaryServerInterceptor()))
	// The hop passes on its metadata, and sends everything twice.
	hop := &service{handle: func(ctx context.Context, req *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		ctx = metadata.NewOutgoingContext(ctx, md)
		out.callAt(ctx, out.addr, req).is(codes.OK, "completed", "1")
		again := out.callAt(ctx, out.addr, req).is(codes.OK, "completed", "1")
		if again.trailer["idempotent-replayed"] == nil {
			t.Errorf("the second send got %v", again.trailer)
		}
		return again.reply, again.status.Err()
	}}
	in := newGRPCRigOn(t, out.ledger, hop)
	orders := testpb.NewTestServiceClient(in.dial(in.addr, out.ledger.Client("orders").DialOptions()...))
	for range 2 {
		_, err := orders.UnaryCall(t.Context(), &testpb.SimpleRequest{}, sdk.OperationID("1"))
		in.must(err)
	}
	in.saw(1)
	out.saw(1)
}

func TestGRPCHopCannotRetryWhatItsSenderOwns(t *testing.T) {
	t.Parallel()
	agreement := grpcStep(unaryCall, "sender: orders, passive: [payments], receiver: cards, attempt_timeout: 20s, budget: 30s, backoff: {initial: 1ms, max: 2ms}")
	cards := &service{}
	cards.handle = func(context.Context, *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
		if cards.arrivals.Load() == 1 {
			return nil, sdk.WithOutcome(status.Error(codes.Unavailable, "no database"), sdk.NotApplied)
		}
		return &testpb.SimpleResponse{}, nil
	}
	out := newGRPCRig(t, agreement, cards, outgoing)
	out.deploy(func(s *grpc.Server) { reflection.Register(s) }, grpc.UnaryInterceptor(out.ledger.Client("cards").UnaryServerInterceptor()))
	// The hop tries again with the permit and without it, and then loses whatever it got.
	in := newGRPCRigOn(t, out.ledger, &service{handle: func(ctx context.Context, req *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		if first := out.callAt(metadata.NewOutgoingContext(ctx, md), out.addr, req); first.reply == nil {
			first.is(codes.Unavailable, "uncertain", "no database")
			out.callAt(metadata.NewOutgoingContext(ctx, md), out.addr, req).is(codes.FailedPrecondition, "uncertain")
			md.Delete("retryledger-permit")
			md.Set("account", "acme")
			out.callAt(metadata.NewOutgoingContext(ctx, md), out.addr, req).is(codes.FailedPrecondition, "uncertain")
			out.saw(1)
		}
		return nil, status.Error(codes.Unavailable, "lost")
	}})
	orders := testpb.NewTestServiceClient(in.dial(in.addr, out.ledger.Client("orders").DialOptions()...))
	if reply, err := orders.UnaryCall(t.Context(), &testpb.SimpleRequest{}, sdk.OperationID("1")); reply.GetServerId() != "2" {
		t.Errorf("got %v, %v", reply, err)
	}
	in.saw(2)
	out.saw(2)
}

func TestGRPCDoubtThatAServicePassesOnWithoutDetailsIsNoRejection(t *testing.T) {
	t.Parallel()
	for outcome, code := range map[string]codes.Code{"uncertain": codes.Internal, "failed": codes.FailedPrecondition} {
		out := newGRPCRig(t, grpcStep(unaryCall, sent), &service{handle: func(context.Context, *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
			return nil, status.Error(code, "the provider's own words")
		}}, outgoing)
		in := newGRPCRig(t, grpcStep(unaryCall, received), &service{handle: func(_ context.Context, req *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
			child := out.callAt(out.of("1"), out.addr, req).is(codes.FailedPrecondition, outcome)
			return nil, status.Error(child.status.Code(), child.status.Message())
		}})
		in.call(in.of("1")).is(codes.FailedPrecondition, outcome, "the provider's own words")
	}
}

func TestGRPCObservedCallThatCannotBeNamedIsNeverNotApplied(t *testing.T) {
	t.Parallel()
	r := newGRPCRig(t, grpcStep(unaryCall, sent+", mode: observe, id_field: missing"), &service{
		handle: func(ctx context.Context, _ *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
			_ = grpc.SetTrailer(ctx, metadata.Pairs("retryledger-outcome", "not_applied"))
			return nil, status.Error(codes.Unavailable, "no database")
		},
	}, outgoing)
	r.call(r.of("1")).is(codes.Unavailable, "uncertain", "no database")
	r.saw(1)
}

func TestGRPCUpstreamThatDiesHasNotSaidUnavailable(t *testing.T) {
	t.Parallel()
	eachSide(t, func(t *testing.T, fields string, side func(*Config)) {
		s, entered, release := gated()
		defer close(release)
		r := newGRPCRig(t, grpcStep(unaryCall, fields+", not_applied_on: [UNAVAILABLE]"), s, side)
		go func() {
			<-entered
			r.server.Stop()
		}()
		if got := r.call(r.of("1")); got.trailer["retryledger-outcome"][0] != "uncertain" {
			t.Errorf("got %v with %v", got.status, got.trailer)
		}
		r.reaches("1", pb.State_STATE_UNCERTAIN)
	})
}
