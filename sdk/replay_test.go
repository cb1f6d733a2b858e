package sdk_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/sdk"
)

// labelled is a handler that sets metadata, and declines an amount of zero.
func (w *world) labelled(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
	if err := errors.Join(
		grpc.SetHeader(ctx, metadata.Pairs("region", "eu", "set-cookie", "session=1")),
		grpc.SetHeader(ctx, metadata.Pairs("region", "us")),
		grpc.SetTrailer(ctx, metadata.Pairs("fee", "30", "proof-bin", "\x00\xff,", "proof-bin", "2")),
	); err != nil {
		return nil, err
	}
	if req.GetAmount() == 0 {
		return nil, status.Error(codes.InvalidArgument, "declined")
	}
	return w.charge(ctx, req)
}

// received is the metadata of a reply.
type received struct{ header, trailer metadata.MD }

func (r *received) options() []grpc.CallOption {
	return []grpc.CallOption{grpc.Header(&r.header), grpc.Trailer(&r.trailer)}
}

// wantLabels checks a replay of what labelled did.
func (w *world) wantLabels(got received, outcome string) {
	w.Helper()
	if outcome == "failed" {
		// An error of Connect's has its headers and trailers in one map.
		got.header = metadata.Join(got.header, got.trailer)
	}
	have := [][]string{got.header["region"], got.header["set-cookie"],
		got.trailer["fee"], got.trailer["proof-bin"], got.trailer["retryledger-outcome"], got.trailer["idempotent-replayed"]}
	want := [][]string{{"eu", "us"}, nil, {"30"}, {"\x00\xff,", "2"}, {outcome}, {"true"}}
	if !slices.EqualFunc(have, want, slices.Equal) {
		w.Errorf("the replay has %q, want %q", have, want)
	}
}

func TestReplayHasTheOriginalsMetadata(t *testing.T) {
	for name, c := range map[string]struct {
		rule string
		dial func(*wire) shop.PaymentsClient
	}{
		"from the receiver": {`sender: "*"`, func(w *wire) shop.PaymentsClient { return w.dial(nil, w.receive(w.Client("payments"), w.labelled)) }},
		"from the ledger":   {"sender: orders", func(w *wire) shop.PaymentsClient { return w.pair(w.labelled) }},
		"of a third party":  {"external: true", func(w *wire) shop.PaymentsClient { return w.dial(w.Client("orders"), w.receive(nil, w.labelled)) }},
	} {
		t.Run(name, func(t *testing.T) {
			overEachTransport(t, func(w *wire) {
				client := c.dial(w)
				for outcome, amount := range map[string]int64{"completed": 100, "failed": 0} {
					var first, again received
					reply, err := client.Charge(keyed(w.Context(), outcome), &shop.ChargeRequest{Amount: amount}, first.options()...)
					replay, replayErr := client.Charge(keyed(w.Context(), outcome), &shop.ChargeRequest{Amount: amount}, again.options()...)
					if reply.GetChargeId() != replay.GetChargeId() || fmt.Sprint(err) != fmt.Sprint(replayErr) || (err == nil) != (amount > 0) {
						w.Errorf("got %v, %v and then %v, %v", reply, err, replay, replayErr)
					}
					if all := metadata.Join(first.header, first.trailer); len(all["set-cookie"]) != 1 || len(all["fee"]) != 1 || all["idempotent-replayed"] != nil {
						w.Errorf("the original has %v", all)
					}
					w.wantLabels(again, outcome)
				}
				if runs := w.runs.Load(); runs != 2 {
					w.Errorf("%d runs, want one for each ID", runs)
				}
			}, c.rule)
		})
	}
}

func TestMetadataCountsTowardsTheLimitAndIsEncrypted(t *testing.T) {
	w := newWorld(t)
	client := w.keyed(func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		_ = grpc.SetTrailer(ctx, metadata.Pairs("card", strings.Repeat("4242", 500)))
		return &shop.ChargeResponse{ChargeId: req.GetCustomer()}, nil
	}, "k1")
	call := func(id string, size int) (*shop.ChargeResponse, error) {
		return client.Charge(t.Context(), &shop.ChargeRequest{Customer: strings.Repeat("x", size)}, sdk.OperationID(id))
	}
	w.wantReply("x")(call("small", 1))
	resp, err := w.stub().Status(t.Context(), &pb.StatusRequest{Key: &pb.OperationKey{Step: step, Id: "small"}, WithResult: true})
	if stored := resp.GetResult().GetData(); err != nil || len(stored) < 2000 || bytes.Contains(stored, []byte("42424242")) {
		t.Errorf("the ledger holds %q, %v", stored, err)
	}
	for range 2 {
		if reply, err := call("exactly 1 MiB", 1<<20); len(reply.GetChargeId()) != 1<<20 {
			t.Errorf("got %d bytes, %v", len(reply.GetChargeId()), err)
		}
	}
	if _, err := call("large", ident.MaxResult-1000); err != nil {
		t.Fatal(err)
	}
	_ = w.wantError(sdk.Completed, pb.Reason_REASON_NO_RESULT)(call("large", ident.MaxResult-1000))
}

func TestMetadataSetAfterTheCallerLeftIsReplayed(t *testing.T) {
	w := newWorld(t, `sender: "*"`)
	ctx, leave := context.WithCancel(keyed(t.Context(), "a"))
	var caller context.Context
	client := w.dial(w.receive(w.Client("payments"), func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		_ = grpc.SetHeader(ctx, metadata.Pairs("early", "1"))
		leave()
		<-caller.Done()
		return w.labelled(ctx, req)
	}, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		if w.arrivals.Load() == 1 {
			caller = ctx
		}
		return next(ctx, req)
	}))
	_, _ = client.Charge(ctx, &shop.ChargeRequest{Amount: 100})
	w.awaitState("a", pb.State_STATE_COMPLETED)
	var got received
	w.wantReply("ch_1")(client.Charge(keyed(t.Context(), "a"), &shop.ChargeRequest{Amount: 100}, got.options()...))
	if w.wantLabels(got, "completed"); len(got.header["early"]) != 1 {
		t.Errorf("the replay has %v", got.header)
	}
}

func TestReplayHasItsOwnOuterMetadataAndNotTheOriginals(t *testing.T) {
	for name, wraps := range map[string]bool{"on gRPC's stream": false, "on a wrapped stream": true} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, `sender: "*"`)
			client := w.dial(w.receive(w.Client("payments"), func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
				_ = grpc.SetHeader(ctx, metadata.Pairs("served-by", "handler"))
				return w.labelled(ctx, req)
			}, func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
				_ = grpc.SetHeader(ctx, metadata.Pairs("served-by", fmt.Sprint("arrival ", w.arrivals.Load())))
				if wraps {
					ctx = grpc.NewContextWithServerTransportStream(ctx, struct{ grpc.ServerTransportStream }{grpc.ServerTransportStreamFromContext(ctx)})
				}
				return next(ctx, req)
			}))
			var got received
			for range 2 {
				w.wantReply("ch_1")(client.Charge(keyed(t.Context(), "a"), &shop.ChargeRequest{Amount: 100}, got.options()...))
			}
			if w.wantLabels(got, "completed"); !slices.Equal(got.header["served-by"], []string{"arrival 2", "handler"}) {
				t.Errorf("the replay has %v", got.header)
			}
		})
	}
}

func TestGuardedHandlerChoosesItsCompressorAndSendsItsHeaders(t *testing.T) {
	w := newWorld(t)
	client := w.pair(func(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		return &shop.ChargeResponse{ChargeId: "ch"}, errors.Join(grpc.SetSendCompressor(ctx, gzip.Name), grpc.SendHeader(ctx, metadata.Pairs("region", "eu")))
	})
	for range 2 {
		var got received
		if w.wantReply("ch")(w.call(client, "a", got.options()...)); !slices.Equal(got.header["region"], []string{"eu"}) {
			t.Errorf("the reply has %v", got.header)
		}
	}
}

func TestReplyOverTheSendersLimitIsNoRefusal(t *testing.T) {
	w := newWorld(t, "external: true", "not_applied_on: [RESOURCE_EXHAUSTED]")
	client := w.dial(w.receive(nil, w.charge), w.Client("orders").DialOptions()...)
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(client, "a", grpc.MaxCallRecvMsgSize(1)))
	w.wantCounts(1, 1)
}

func TestTrailerOfARefusalSpeaksOfTheWholeCall(t *testing.T) {
	w := newWorld(t, "repeatable: forever")
	var got received
	_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNCERTAIN)(w.call(w.pair(func(context.Context, *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		if w.runs.Load() == 1 {
			return nil, errUnavailable
		}
		return nil, errReleased
	}), "a", got.options()...))
	if outcomes := got.trailer["retryledger-outcome"]; !slices.Equal(outcomes, []string{"uncertain"}) {
		t.Errorf("the trailer has the outcomes %q", outcomes)
	}
}
