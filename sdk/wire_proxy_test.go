package sdk_test

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/proxy"
	"github.com/retryledger/retryledger/internal/client/proxy/schema"
	option "github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/sdk"
)

// This file has the proxy play both ends of a test that is written for the SDK. The
// services beside it say in metadata what they would otherwise say to the SDK.

func serveProxy(w *world, rl *sdk.Client, h handler) string {
	if rl == nil {
		return w.serve(h)
	}
	return w.proxy(rl, false, w.serve(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		reply, err := h(ctx, req)
		if outcome := guard.Declared(err); outcome != pb.Outcome_OUTCOME_UNSPECIFIED {
			_ = grpc.SetTrailer(ctx, metadata.Pairs(guard.OutcomeHeader, guard.FormatOutcome(outcome)))
		}
		return reply, err
	}))
}

func dialProxy(w *world, rl *sdk.Client, addr string) shop.PaymentsClient {
	if rl == nil {
		return w.dial(addr)
	}
	return w.dial(w.proxy(rl, true, addr), grpc.WithUnaryInterceptor(
		func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			if id := option.Collect(opts).ID; id != nil {
				ctx = keyed(ctx, *id)
			}
			var trailer metadata.MD
			err := invoke(ctx, method, req, reply, cc, append(opts, grpc.Trailer(&trailer))...)
			return guard.Conclusion{Outcome: guard.ParseOutcome(trailer[guard.OutcomeHeader]), Reason: rpcerr.Reason(err)}.Wrap(err)
		}))
}

func (w *world) proxy(rl *sdk.Client, outgoing bool, upstream string) string {
	file := filepath.Join(w.TempDir(), "shop.binpb")
	set, err := proto.Marshal(&descriptorpb.FileDescriptorSet{File: []*descriptorpb.FileDescriptorProto{protodesc.ToFileDescriptorProto(shop.File_shop_v1_shop_proto)}})
	err = errors.Join(err, os.WriteFile(file, set, 0o600))
	descriptors, readErr := schema.ReadFile(file)
	l, listenErr := net.Listen("tcp", "127.0.0.1:0")
	if err := errors.Join(err, readErr, listenErr); err != nil {
		w.Fatal(err)
	}
	p := proxy.NewGRPC(rl, proxy.Config{
		Upstream: &url.URL{Scheme: "grpc", Host: upstream}, Outgoing: outgoing,
		MaxBody: 4 << 20, ClientTimeout: time.Minute, StopTimeout: time.Millisecond, Logger: slog.Default(),
	}, proxy.GRPCConfig{Descriptors: descriptors})
	var serving sync.WaitGroup
	serving.Go(func() {
		if err := p.Serve(w.Context(), l, nil, nil); err != nil {
			w.Error(err)
		}
	})
	w.Cleanup(serving.Wait)
	return l.Addr().String()
}
