package connectguard_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/internal/testkit/h2fault"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/connectguard"
)

const external = "sender: orders, external: true"

func TestNetHTTPCannotResendAfterAHangUp(t *testing.T) {
	for name, c := range map[string]struct {
		guarded bool
		runs    int32
	}{"without the guard": {false, 3}, "with it": {true, 2}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, external)
			var rl *sdk.Client
			if c.guarded {
				rl = w.Client("orders")
			}
			client := w.dial(rl, w.serve(connect.NewUnaryHandler(method, func(ctx context.Context, req *request) (*response, error) {
				resp, err := w.charge(ctx, req)
				if w.runs.Load() == 2 {
					panic(http.ErrAbortHandler)
				}
				return resp, err
			})))
			// net/http resends only on a connection that has served before.
			w.wantReply("ch_1")(w.call(client, "warm"))
			if _, err := w.call(client, "a"); c.guarded && !errors.Is(err, sdk.ErrUncertain) {
				t.Errorf("got %v, want it uncertain", err)
			}
			w.wantRuns(c.runs)
		})
	}
}

func TestOnlyAnUnprocessedCallIsSentAgain(t *testing.T) {
	for want, faults := range map[sdk.Outcome]map[string]h2fault.Fault{sdk.Completed: h2fault.Unprocessed, sdk.Uncertain: h2fault.Doubtful} {
		for name, fault := range faults {
			t.Run(name, func(t *testing.T) {
				w := newWorld(t, external+", max_attempts: 1")
				srv := &httptest.Server{Listener: h2fault.Listen(t, fault, 1), Config: &http.Server{Handler: connect.NewUnaryHandler(method, w.charge)}}
				url, h2c := w.start(srv), &http.Transport{Protocols: new(http.Protocols)}
				h2c.Protocols.SetUnencryptedHTTP2(true)
				defer h2c.CloseIdleConnections()
				_, err := w.call(dialWith(w.Client("orders"), &http.Client{Transport: h2c}, url, connect.WithGRPC()), "a")
				if ran := w.runs.Load() == 1; sdk.OutcomeOf(err) != want || ran != (want == sdk.Completed) {
					t.Errorf("got %v (%v) after %d runs, want %v", sdk.OutcomeOf(err), err, w.runs.Load(), want)
				}
			})
		}
	}
}

func TestFailedDialReleasesAnExternalClaim(t *testing.T) {
	w := newWorld(t, external)
	gone := httptest.NewUnstartedServer(nil)
	refusing := &http.Transport{DialContext: func(ctx context.Context, network, addr string) (net.Conn, error) {
		// A deadline in the past fails the dial, whoever has the port.
		return (&net.Dialer{Deadline: time.Unix(1, 0)}).DialContext(ctx, network, addr)
	}}
	w.wantOutcome(sdk.NotApplied)(w.call(dialWith(w.Client("orders"), &http.Client{Transport: refusing}, w.start(gone)), "a"))
}

func TestReplyThatCannotBeReadIsNoRejection(t *testing.T) {
	for name, c := range map[string]struct {
		opt  connect.ClientOption
		body string
	}{
		"not the message": {connect.WithProtoJSON(), "<html>"},
		"cut short":       {connect.WithGRPCWeb(), "\x00\x00\x00\x00\x09ab"},
		"no message":      {connect.WithGRPCWeb(), "\x80\x00\x00\x00\x10grpc-status: 0\r\n"},
		"too large":       {connect.WithReadMaxBytes(1), "\x0a\x02ch"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, external+", not_applied_on: [RESOURCE_EXHAUSTED, UNIMPLEMENTED]")
			client := w.dial(w.Client("orders"), w.serve(http.HandlerFunc(func(rw http.ResponseWriter, req *http.Request) {
				w.runs.Add(1)
				rw.Header().Set("Content-Type", req.Header.Get("Content-Type"))
				fmt.Fprint(rw, c.body)
			})), c.opt)
			w.wantOutcome(sdk.Uncertain)(w.call(client, "a"))
			w.wantRuns(1)
		})
	}
}

func TestGatewaysErrorInJSONIsNotTheReceivers(t *testing.T) {
	for name, c := range map[string]struct {
		status int
		body   string
		want   sdk.Outcome
		runs   int32
	}{
		"a timeout":         {504, `{"message": "Endpoint request timed out"}`, sdk.Uncertain, 1},
		"no code":           {503, `{"message": "Service Unavailable"}`, sdk.Uncertain, 1},
		"a code of its own": {503, `{"code": "UPSTREAM_RESET"}`, sdk.Uncertain, 1},
		"the receiver's":    {503, `{"code": "unavailable"}`, sdk.NotApplied, 3},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, external+", not_applied_on: [UNAVAILABLE]")
			client := w.dial(w.Client("orders"), w.serve(http.HandlerFunc(func(rw http.ResponseWriter, _ *http.Request) {
				w.runs.Add(1)
				rw.Header().Set("Content-Type", "application/json")
				rw.WriteHeader(c.status)
				fmt.Fprint(rw, c.body)
			})))
			_, err := w.call(client, "a")
			w.wantRuns(c.runs)
			w.wantOutcome(c.want)(nil, err)
		})
	}
}

func TestRedirectDeliversNothingAgain(t *testing.T) {
	w := newWorld(t, external)
	elsewhere := w.serve(connect.NewUnaryHandler(method, w.charge))
	w.wantOutcome(sdk.Uncertain)(w.call(w.dial(w.Client("orders"), w.serve(http.RedirectHandler(elsewhere+method, http.StatusTemporaryRedirect))), "a"))
	w.wantRuns(0)
}

func TestRequestThatCannotBeEncodedIsNotSentEmpty(t *testing.T) {
	w := newWorld(t, external)
	client := w.dial(w.Client("orders"), w.serve(connect.NewUnaryHandler(method, w.charge)))
	req := keyed("a")
	req.Msg.Customer = "\xff"
	w.wantOutcome(sdk.NotApplied)(client.CallUnary(t.Context(), req))
	w.wantRuns(0)
}

func TestSenderOneSchemaAheadMeetsNoConflictOnItsOwnRetry(t *testing.T) {
	w := newWorld(t, "sender: orders")
	url := w.serve(connect.NewUnaryHandlerSimple(method, func(context.Context, *emptypb.Empty) (*emptypb.Empty, error) {
		if w.runs.Add(1) < 3 {
			return nil, sdk.WithOutcome(connect.NewError(connect.CodeUnavailable, nil), sdk.NotApplied)
		}
		return &emptypb.Empty{}, nil
	}, guarding(w.Client("payments"))))
	labels := &structpb.Struct{Fields: map[string]*structpb.Value{}}
	for i := range 20 {
		labels.Fields[fmt.Sprint(i)] = structpb.NewBoolValue(true)
	}
	client := connectguard.NewClient(w.Client("orders"), connect.NewClient[structpb.Struct, emptypb.Empty], w.http1(), url+method)
	_, err := client.CallUnary(connectguard.NewContext(t.Context(), sdk.OperationID("a")), connect.NewRequest(labels))
	w.must(err)
}

func TestReplayFromTheLedgerFillsTheCallInfoAndLeavesTheRequestAlone(t *testing.T) {
	w := newWorld(t, "sender: orders")
	client := w.dial(w.Client("orders"), w.receive(w.Client("payments"), w.charge))
	req := connect.NewRequest(&shop.ChargeRequest{})
	for range 2 {
		ctx, info := connect.NewClientContext(connectguard.NewContext(t.Context(), sdk.OperationID("a")))
		if w.wantReply("ch_1")(client.CallUnary(ctx, req)); info.ResponseHeader().Get("Region") != "eu" || info.ResponseTrailer().Get("Retryledger-Outcome") != "completed" {
			t.Errorf("the call has %v and %v", info.ResponseHeader(), info.ResponseTrailer())
		}
	}
	w.wantReply("ch_2")(client.CallUnary(connectguard.NewContext(t.Context(), sdk.OperationID("b")), req))
	if h := req.Header(); h.Get("Idempotency-Key") != "" || h.Get("Retryledger-Permit") != "" {
		t.Errorf("the request has gained %v", h)
	}
}

func TestRetrierOfTheApplicationsAsksTheLedger(t *testing.T) {
	w := newWorld(t, external)
	twice := connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
			_, _ = next(ctx, req)
			return next(ctx, req)
		}
	})
	w.wantReply("ch_1")(w.call(w.dial(w.Client("orders"), w.serve(connect.NewUnaryHandler(method, w.charge)), connect.WithInterceptors(twice)), "a"))
	w.wantRuns(1)
}

// hexCodec is a codec of the application's own, which reads no empty body.
type hexCodec struct{}

func (hexCodec) Name() string { return "hex" }

func (hexCodec) Marshal(v any) ([]byte, error) {
	data, err := proto.Marshal(v.(proto.Message))
	return fmt.Appendf(nil, "%x", "."+string(data)), err
}

func (hexCodec) Unmarshal(text []byte, v any) error {
	var data []byte
	if _, err := fmt.Sscanf(string(text), "%x", &data); err != nil {
		return err
	}
	return proto.Unmarshal(data[1:], v.(proto.Message))
}

func TestReplayFromTheLedgerIsOfAnyTypeInAnyCodec(t *testing.T) {
	t.Parallel()
	t.Run("required fields", func(t *testing.T) {
		replays(t, &descriptorpb.UninterpretedOption_NamePart{NamePart: new("ch_1"), IsExtension: new(true)})
	})
	t.Run("no object in JSON", func(t *testing.T) { replays(t, wrapperspb.String("ch_1")) })
	t.Run("no empty form", func(t *testing.T) { replays(t, structpb.NewStringValue("ch_1")) })
}

func replays[Reply any](t *testing.T, want *Reply) {
	t.Helper()
	w := newWorld(t, external)
	json, hex := connect.WithProtoJSON(), connect.WithCodec(hexCodec{})
	url := w.serve(connect.NewUnaryHandlerSimple(method, func(context.Context, *emptypb.Empty) (*Reply, error) {
		w.runs.Add(1)
		return want, nil
	}, hex))
	rl := w.Client("orders")
	for i, opts := range [][]connect.ClientOption{{hex}, {hex}, nil, {json}, {connect.WithGRPC()}, {connect.WithGRPCWeb(), json}, {connect.WithSendGzip()}} {
		client := connectguard.NewClient(rl, connect.NewClient[emptypb.Empty, Reply], w.http1(), url+method, opts...)
		resp, err := client.CallUnary(connectguard.NewContext(t.Context(), sdk.OperationID("a")), connect.NewRequest(&emptypb.Empty{}))
		if err != nil || !proto.Equal(resp.Any().(proto.Message), any(want).(proto.Message)) {
			t.Errorf("call %d got %v, %v", i, resp, err)
		}
	}
	w.wantRuns(1)
}

func TestReplayFromTheLedgerIsOfItsOwnMethodsType(t *testing.T) {
	w := newWorld(t, external)
	payments := connectguard.NewClient(w.Client("orders"), func(c connect.HTTPClient, url string, opts ...connect.ClientOption) client {
		connect.NewClient[emptypb.Empty, emptypb.Empty](c, url+"/shop.v1.Payments/PreCharge", opts...)
		return connect.NewClient[shop.ChargeRequest, shop.ChargeResponse](c, url+method, opts...)
	}, w.http1(), w.serve(http.StripPrefix("/api", connect.NewUnaryHandler(method, w.charge)))+"/api")
	for range 2 {
		w.wantReply("ch_1")(w.call(payments, "a"))
	}
}
