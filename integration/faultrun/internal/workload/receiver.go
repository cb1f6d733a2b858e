package workload

import (
	"cmp"
	"context"
	cryptorand "crypto/rand"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"net"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/integration/faultrun/internal/history"
	"github.com/retryledger/retryledger/sdk"
)

// errBusy is in every step's not_applied_on.
var errBusy = status.Error(codes.ResourceExhausted, "nothing was charged")

type receiver struct{ bank Bank }

// Receive serves every step until ctx ends. It prints its address once it listens.
func Receive(ctx context.Context, config Config) error {
	p, err := join(ctx, config, "payments")
	if err != nil {
		return err
	}
	defer p.rl.Close()
	r := receiver{config.Bank}
	if err := p.rl.Verify(Verified, r.verify); err != nil {
		return err
	}
	desc := &grpc.ServiceDesc{ServiceName: service}
	for _, step := range Steps {
		info := &grpc.UnaryServerInfo{FullMethod: methodOf(step)}
		desc.Methods = append(desc.Methods, grpc.MethodDesc{
			MethodName: nameOf(step),
			Handler: func(_ any, ctx context.Context, decode func(any) error, guard grpc.UnaryServerInterceptor) (any, error) {
				req := new(shopv1.ChargeRequest)
				if err := decode(req); err != nil {
					return nil, err
				}
				if step == External {
					return r.charge(ctx, req)
				}
				return guard(ctx, req, info, r.charge)
			},
		})
	}
	srv := grpc.NewServer(grpc.UnaryInterceptor(p.rl.UnaryServerInterceptor()))
	srv.RegisterService(desc, nil)
	listener, err := net.Listen("tcp", config.Listen)
	if err != nil {
		return err
	}
	fmt.Println("ready", listener.Addr())
	defer context.AfterFunc(ctx, srv.GracefulStop)()
	return srv.Serve(listener)
}

// charge is a careless handler: it never looks at its context, so it acts
// however long ago it lost its lease.
func (r receiver) charge(ctx context.Context, req any) (any, error) {
	id := req.(*shopv1.ChargeRequest).GetRequestId()
	sent, err := strconv.ParseInt(cmp.Or(metadata.ValueFromIncomingContext(ctx, sentHeader)...), 10, 64)
	must(err)

	dawdle()
	// The ID picks the operations that are always declined, and those that are mostly refused.
	switch fate := crc32.ChecksumIEEE([]byte(id)) % 100; {
	case fate < 4:
		return nil, status.Error(codes.InvalidArgument, "the card is declined")
	case fate < 8 && chance(80), chance(4):
		return nil, errBusy
	case chance(1):
		return nil, status.Error(codes.Unavailable, "the bank hung up before the charge")
	}
	charge := r.apply(ctx, history.Effect{ID: id, Charge: cryptorand.Text()[:10], Sent: time.Duration(sent)})
	dawdle()
	switch {
	case charge == "":
		return nil, errBusy
	case chance(1):
		return nil, status.Error(codes.Unavailable, "the bank hung up after the charge")
	}
	return &shopv1.ChargeResponse{ChargeId: charge}, nil
}

// apply returns the charge to reply with, or "" if a verifier has fenced this attempt out.
func (r receiver) apply(ctx context.Context, effect history.Effect) string {
	switch stepOf(effect.ID) {
	case Repeatable:
		// The bank deduplicates on the ID, as the agreement promises.
		charge, err := r.bank.apply(effect, "once")
		must(err)
		return charge
	case Verified:
		op, _ := sdk.OperationFrom(ctx)
		charge, err := r.bank.apply(effect, strconv.Itoa(op.Attempt))
		must(err)
		if charge == "" || charge == effect.Charge {
			return charge
		}
		// One attempt has run twice, which must show as a second effect.
	}
	charge, err := r.bank.apply(effect, effect.Charge)
	must(err)
	return charge
}

// verify fences before it looks, as only that holds against a paused process.
func (r receiver) verify(_ context.Context, op sdk.Operation) (sdk.Verdict, error) {
	charge, err := r.bank.fenceOff(op.ID, strconv.Itoa(op.Attempt))
	if charge == "" {
		return sdk.Verdict{Outcome: sdk.NotApplied, Fenced: true}, err
	}
	return sdk.Verdict{Outcome: sdk.Completed, Reply: &shopv1.ChargeResponse{ChargeId: charge}}, err
}

// dawdle keeps work under way for faults to hit, some of it for longer than a lease.
func dawdle() {
	if chance(3) {
		time.Sleep(rand.N(1500 * time.Millisecond))
	}
	time.Sleep(rand.N(20 * time.Millisecond))
}

func chance(percent int) bool { return rand.IntN(100) < percent }
