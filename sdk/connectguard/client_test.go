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
	"github.com/bufbuild/protocompile"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/emptypb"
	"google.golang.org/protobuf/types/known/structpb"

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
		"too large":       {connect.WithReadMaxBytes(1), "\x0a\x02ch"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, external+", not_applied_on: [RESOURCE_EXHAUSTED]")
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

func TestReplayFromTheLedgerHasItsRequiredFields(t *testing.T) {
	w := newWorld(t, external)
	type part = descriptorpb.UninterpretedOption_NamePart
	url := w.serve(connect.NewUnaryHandlerSimple(method, func(context.Context, *emptypb.Empty) (*part, error) {
		return &part{NamePart: new(fmt.Sprint("ch_", w.runs.Add(1))), IsExtension: new(true)}, nil
	}))
	source := `syntax = "proto2"; import "google/protobuf/descriptor.proto"; import "google/protobuf/empty.proto";
		service Payments { rpc Charge(google.protobuf.Empty) returns (google.protobuf.UninterpretedOption.NamePart); }`
	resolver := &protocompile.SourceResolver{Accessor: protocompile.SourceAccessorFromMap(map[string]string{"old.proto": source})}
	files, err := (&protocompile.Compiler{Resolver: protocompile.WithStandardImports(resolver)}).Compile(t.Context(), "old.proto")
	w.must(err)
	rl, schema, json := w.Client("orders"), connect.WithSchema(files[0].Services().Get(0).Methods().Get(0)), connect.WithProtoJSON()
	for i, opts := range [][]connect.ClientOption{nil, nil, {json}, {connect.WithGRPC()}, {connect.WithGRPC(), json}, {connect.WithGRPCWeb(), json}} {
		client := connectguard.NewClient(rl, connect.NewClient[emptypb.Empty, part], w.http1(), url+method, append(opts, schema)...)
		resp, err := client.CallUnary(connectguard.NewContext(t.Context(), sdk.OperationID("a")), connect.NewRequest(&emptypb.Empty{}))
		if err != nil || resp.Msg.GetNamePart() != "ch_1" {
			t.Errorf("call %d got %v, %v", i, resp, err)
		}
	}
}
