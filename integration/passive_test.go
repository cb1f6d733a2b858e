package integration

import (
	"context"
	"slices"
	"testing"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/retry"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/integration/internal/shop"
	"github.com/retryledger/retryledger/sdk"
)

// outerRetriers each make a failing call three times.
var outerRetriers = []struct {
	name string
	dial grpc.DialOption
	// refused is how many retries ask the ledger. The guard switches a service config off, so its never do.
	refused uint32
}{
	{"loop", grpc.WithChainUnaryInterceptor(func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) (err error) {
		for range 3 {
			if err = invoke(ctx, method, req, reply, cc, opts...); err == nil {
				break
			}
		}
		return err
	}), 2},
	{"middleware", grpc.WithChainUnaryInterceptor(retry.UnaryClientInterceptor(
		retry.WithMax(3), retry.WithCodes(codes.Unavailable, codes.FailedPrecondition))), 2},
	{"service-config", grpc.WithDefaultServiceConfig(`{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 3,
		"initialBackoff": "0.01s", "maxBackoff": "0.01s", "backoffMultiplier": 1, "retryableStatusCodes": ["UNAVAILABLE"]}}]}`), 0},
}

func failAfterEffect(string) error { return status.Error(codes.Unavailable, "the bank hung up") }

func TestPassivePartyDeliversOnceAndIsNamed(t *testing.T) {
	t.Parallel()
	for party, fields := range map[string]string{"orders": "owner: receiver", "gateway": "passive: [gateway]"} {
		t.Run(party, func(t *testing.T) {
			t.Parallel()
			harness.EachStore(t, func(t *testing.T, db string) {
				server := harness.Serve(t, db, shop.Agreement(t, unhurried+", "+fields))
				payments := &shop.Payments{AfterEffect: failAfterEffect}
				receiver, passive := payments.Serve(t, server.Addr), harness.Client(t, server.Addr, party)
				reader := harness.Client(t, server.Addr, "orders")
				for _, retrier := range outerRetriers {
					id := retrier.name
					conn := harness.Conn(t, receiver, append([]grpc.DialOption{retrier.dial}, passive.DialOptions()...)...)
					if party == "gateway" {
						next := shopv1.NewPaymentsClient(conn)
						conn = shop.Orders(t, server.Addr, shop.Hop(func(ctx context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
							return next.Charge(ctx, req)
						}).Serve(t))
					}

					_, err := shop.Charge(t.Context(), conn, id)
					if sdk.OutcomeOf(err) != sdk.Uncertain || payments.Arrivals(id) != 1 || len(payments.Charges(id)) != 1 {
						t.Errorf("%s: %d arrivals, charges %q, error %v; want one of each, and uncertain", id, payments.Arrivals(id), payments.Charges(id), err)
					}
					op, err := reader.Status(t.Context(), shop.Step, id)
					harness.Must(t, err)
					if !sentBy(op.Record, party) || passiveRetriesBy(op.Record, party) != retrier.refused {
						t.Errorf("%s: the log should name %s for one send and %d retries:\n%v", id, party, retrier.refused, op.Record)
					}
				}
			})
		})
	}
}

func sentBy(op *pb.Operation, party string) bool {
	var layers []string
	for _, attempt := range op.GetAttempts() {
		layers = append(layers, attempt.GetLayer())
		for _, forward := range attempt.GetForwards() {
			layers = append(layers, forward.GetLayer())
		}
	}
	return len(op.GetAttempts()) == 1 && slices.Contains(layers, party)
}

func passiveRetriesBy(op *pb.Operation, party string) (count uint32) {
	for _, finding := range op.GetFindings() {
		if finding.GetKind() == pb.FindingKind_FINDING_KIND_PASSIVE_RETRY && finding.GetLayer() == party {
			count += finding.GetCount()
		}
	}
	return count
}

// Without this, a retrier that was set up wrongly would pass for one that was refused.
func TestOuterRetriersDoResendWithoutTheGuard(t *testing.T) {
	t.Parallel()
	for _, retrier := range outerRetriers {
		arrivals := make(chan struct{}, 10)
		addr := shop.Hop(func(context.Context, *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
			arrivals <- struct{}{}
			return nil, failAfterEffect("")
		}).Serve(t)
		if _, err := shop.Charge(t.Context(), harness.Conn(t, addr, retrier.dial), "order-1"); len(arrivals) != 3 {
			t.Errorf("%s: %d arrivals, want 3; the error is %v", retrier.name, len(arrivals), err)
		}
	}
}
