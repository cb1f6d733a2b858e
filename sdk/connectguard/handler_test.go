package connectguard_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"connectrpc.com/connect"
	"github.com/bufbuild/protocompile"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

func TestAuthenticationRunsBeforeAReplayAndGivesItsScope(t *testing.T) {
	w := newWorld(t, `sender: "*"`)
	type userKey struct{}
	auth := connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
			user := req.Header().Get("Authorization")
			if user == "" {
				return nil, connect.NewError(connect.CodeUnauthenticated, nil)
			}
			info, _ := connect.CallInfoForHandlerContext(ctx)
			info.ResponseHeader().Add("User", user)
			return next(context.WithValue(ctx, userKey{}, user), req)
		}
	})
	rl := w.Client("payments", sdk.WithScope(func(ctx context.Context) (string, error) { return ctx.Value(userKey{}).(string), nil }))
	c := w.dial(nil, w.receive(rl, w.charge, connect.WithInterceptors(auth)))
	w.wantReply("ch_1")(c.CallUnary(t.Context(), keyed("a", "Authorization", "ann")))
	if _, err := w.call(c, "a"); connect.CodeOf(err) != connect.CodeUnauthenticated {
		t.Errorf("a stranger got %v", err)
	}
	w.wantReply("ch_2")(c.CallUnary(t.Context(), keyed("a", "Authorization", "bob")))
	replay := w.wantReply("ch_1")(c.CallUnary(t.Context(), keyed("a", "Authorization", "ann")))
	if h := replay.Header(); !slices.Equal(h["User"], []string{"ann"}) || h.Get("Region") != "eu" {
		t.Errorf("the replay has %v", h)
	}
}

func TestPanicIsUncertainAndReachesTheRecovery(t *testing.T) {
	w := newWorld(t, `sender: "*"`)
	c := w.dial(nil, w.receive(w.Client("payments"), func(context.Context, *request) (*response, error) { panic(w.runs.Add(1)) },
		connect.WithRecover(func(context.Context, connect.Spec, http.Header, any) error {
			return connect.NewError(connect.CodeInternal, nil)
		})))
	for _, want := range []connect.Code{connect.CodeInternal, connect.CodeFailedPrecondition} {
		_, err := w.call(c, "a")
		if e, _ := errors.AsType[*connect.Error](err); e == nil || e.Code() != want || e.Meta().Get("Retryledger-Outcome") != "uncertain" {
			t.Errorf("got %v, want %v and uncertain", err, want)
		}
	}
	w.wantRuns(1)
}

func TestStatusOfAnotherLibraryIsNoRejection(t *testing.T) {
	w := newWorld(t, "sender: orders")
	c := w.dial(w.Client("orders"), w.receive(w.Client("payments"), func(context.Context, *request) (*response, error) {
		// Connect sends this as Unknown, and its handlers count on that.
		return nil, status.Error(codes.NotFound, "charged, and then a look-up failed")
	}))
	w.wantOutcome(sdk.Uncertain)(w.call(c, "a"))
}

func TestSharedErrorIsLeftAsItIs(t *testing.T) {
	w := newWorld(t, `sender: "*"`)
	declined := connect.NewError(connect.CodeFailedPrecondition, errors.New("declined"))
	c := w.dial(nil, w.receive(w.Client("payments"), func(context.Context, *request) (*response, error) { return nil, declined }))
	var calls sync.WaitGroup
	for _, id := range []string{"a", "b", "c"} {
		calls.Go(func() {
			if _, err := w.call(c, id); err == nil || err.Error() != declined.Error() {
				t.Errorf("got %v", err)
			}
		})
	}
	if calls.Wait(); len(declined.Meta()) > 0 {
		t.Errorf("the error has gained %v", declined.Meta())
	}
}

func TestGETIsGuardedLikeAnyCall(t *testing.T) {
	for name, sender := range map[string]string{"by the receiver": `"*"`, "by the sender": "orders"} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "sender: "+sender)
			safe := connect.WithIdempotency(connect.IdempotencyNoSideEffects)
			url := w.receive(w.Client("payments"), func(ctx context.Context, req *request) (*response, error) {
				if req.HTTPMethod() != http.MethodGet {
					t.Errorf("the request is a %s", req.HTTPMethod())
				}
				return w.charge(ctx, req)
			}, safe)
			rl := w.Client("orders")
			w.wantReply("ch_1")(w.call(w.dial(rl, url, safe, connect.WithHTTPGet()), "a"))
			for _, opt := range []connect.ClientOption{connect.WithHTTPGet(), connect.WithClientOptions(connect.WithHTTPGet(), connect.WithProtoJSON()), connect.WithSendGzip()} {
				w.wantReply("ch_1")(w.call(w.dial(rl, url, safe, opt), "a"))
			}
		})
	}
}

func TestStreamPassesThroughBothEnds(t *testing.T) {
	w := newWorld(t, "sender: orders")
	c := w.dial(w.Client("orders"), w.serve(connect.NewServerStreamHandler(method,
		func(_ context.Context, _ *request, out *connect.ServerStream[shop.ChargeResponse]) error {
			return out.Send(&shop.ChargeResponse{ChargeId: fmt.Sprint(w.runs.Add(1))})
		}, guarding(w.Client("payments")))))
	for _, want := range []string{"1", "2"} {
		stream, err := c.CallServerStream(t.Context(), keyed("a"))
		if w.must(err); !stream.Receive() || stream.Msg().GetChargeId() != want {
			t.Errorf("got %v, %v, want %s", stream.Msg(), stream.Err(), want)
		}
		w.must(stream.Close())
	}
}

func TestHandlerOfDynamicMessagesReplays(t *testing.T) {
	t.Parallel()
	w := &world{T: t, Ledger: sdktest.New(t, `{workflow: shop, steps: {charge: {sender: "*", receiver: payments, grpc: /Till/Ring}}}`)}
	sources := map[string]string{"till.proto": `syntax = "proto3"; service Till { rpc Ring(Sale) returns (Sale); } message Sale { int32 number = 1; }`}
	compiler := protocompile.Compiler{Resolver: &protocompile.SourceResolver{Accessor: protocompile.SourceAccessorFromMap(sources)}}
	files, err := compiler.Compile(t.Context(), "till.proto")
	w.must(err)
	ring := files[0].Services().Get(0).Methods().Get(0)
	url := w.serve(connect.NewUnaryHandlerSimple("/Till/Ring", func(_ context.Context, sale *dynamicpb.Message) (*dynamicpb.Message, error) {
		sale.Set(ring.Input().Fields().Get(0), protoreflect.ValueOf(w.runs.Add(1)))
		return sale, nil
	}, connect.WithSchema(ring), guarding(w.Client("payments")), connect.WithRequestInitializer(func(_ connect.Spec, m any) error {
		*m.(*dynamicpb.Message) = *dynamicpb.NewMessage(ring.Input())
		return nil
	})))
	for range 2 {
		req, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, url+"/Till/Ring", strings.NewReader("{}"))
		req.Header = http.Header{"Content-Type": {"application/json"}, "Idempotency-Key": {"a"}}
		resp, err := w.http1().Do(req)
		w.must(err)
		body, err := io.ReadAll(resp.Body)
		if resp.Body.Close(); err != nil || strings.ReplaceAll(string(body), " ", "") != `{"number":1}` || resp.Header.Get("Trailer-Retryledger-Outcome") != "completed" {
			t.Errorf("got %s with %v, %v", body, resp.Header, err)
		}
	}
}

func TestHandlerThatHandsItsRequestToAChildHasOneEffect(t *testing.T) {
	w := newWorld(t, "sender: orders, repeatable: forever", "sender: payments, receiver: last")
	parent := w.Client("payments")
	child := w.dial(parent, w.receive(w.Client("last"), w.charge))
	// The request has the parent's permit and key, and the response has the child's outcome.
	c := w.dial(w.Client("orders"), w.receive(parent, child.CallUnary))
	w.CrashAfterEffect(step)
	_, _ = w.call(c, "a")
	w.Advance(time.Hour)
	w.wantReply("ch_1")(w.call(c, "a"))
	w.wantRuns(1)
}

func TestChildsErrorSaysNothingOfItsParent(t *testing.T) {
	released := sdk.WithOutcome(connect.NewError(connect.CodeUnavailable, nil), sdk.NotApplied)
	for want, childErr := range map[sdk.Outcome]error{sdk.Uncertain: released, sdk.Failed: connect.NewError(connect.CodeInvalidArgument, nil)} {
		t.Run(want.String(), func(t *testing.T) {
			w := newWorld(t, "sender: orders", "sender: payments, receiver: last")
			parent := w.Client("payments")
			child := w.dial(parent, w.receive(w.Client("last"), func(context.Context, *request) (*response, error) { return nil, childErr }))
			w.wantOutcome(want)(w.call(w.dial(w.Client("orders"), w.receive(parent, child.CallUnary)), "a"))
		})
	}
}

func TestHopPassesItsPermitOnWithEitherLibrary(t *testing.T) {
	w := newWorld(t, "sender: orders, passive: [gateway]")
	hop, orders, last := w.Client("gateway"), w.Client("orders"), w.receive(w.Client("payments"), w.charge)
	conn, err := grpc.NewClient(strings.TrimPrefix(last, "http://"), append(hop.DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	w.must(err)
	defer conn.Close()
	for i, forward := range []handler{
		func(ctx context.Context, req *request) (*response, error) {
			return w.dial(hop, last).CallUnary(ctx, connect.NewRequest(req.Msg))
		},
		func(ctx context.Context, req *request) (*response, error) {
			reply, err := shop.NewPaymentsClient(conn).Charge(ctx, req.Msg)
			return connect.NewResponse(reply), err
		},
	} {
		w.wantReply(fmt.Sprint("ch_", i+1))(w.call(w.dial(orders, w.receive(hop, forward)), fmt.Sprint(i)))
	}
}

func TestInterceptorOnAClientSendsNothing(t *testing.T) {
	w := newWorld(t, "sender: orders, external: true")
	_, err := w.call(w.dial(nil, w.serve(connect.NewUnaryHandler(method, w.charge)), guarding(w.Client("orders"))), "a")
	if !strings.Contains(fmt.Sprint(err), "connectguard.NewClient") {
		t.Errorf("got %v", err)
	}
	w.wantRuns(0)
}

func TestOutcomeCopiedFromAnUnguardedCallIsNotShown(t *testing.T) {
	w := newWorld(t, `sender: "*"`)
	copied := http.Header{"Retryledger-Outcome": {"not_applied"}, "Retryledger-Guard-Outcome": {"not_applied"}}
	c := w.dial(nil, w.receive(w.Client("payments"), func(ctx context.Context, req *request) (*response, error) {
		if req.Header().Get("Idempotency-Key") == "error" {
			e := connect.NewError(connect.CodeUnavailable, nil)
			maps.Copy(e.Meta(), copied)
			return nil, e
		}
		resp, err := w.charge(ctx, req)
		maps.Copy(resp.Trailer(), copied)
		return resp, err
	}))
	if got := w.wantReply("ch_1")(w.call(c, "reply")).Trailer()["Retryledger-Outcome"]; !slices.Equal(got, []string{"completed"}) {
		t.Errorf("the reply has the outcomes %q", got)
	}
	_, err := w.call(c, "error")
	if e, _ := errors.AsType[*connect.Error](err); !slices.Equal(e.Meta()["Retryledger-Outcome"], []string{"uncertain"}) {
		t.Errorf("the error has %v", e.Meta())
	}
}
