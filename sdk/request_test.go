package sdk_test

import (
	"context"
	"fmt"
	"math"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/bufbuild/protocompile"
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

// newerRequest is a ChargeRequest of a later schema, with 20 labels and a NaN.
func (w *world) newerRequest(label string) *dynamicpb.Message {
	sources := map[string]string{"newer.proto": `syntax = "proto3"; message ChargeRequest { map<int32, string> labels = 101; double risk = 102; }`}
	compiler := protocompile.Compiler{Resolver: &protocompile.SourceResolver{Accessor: protocompile.SourceAccessorFromMap(sources)}}
	files, err := compiler.Compile(w.Context(), "newer.proto")
	if err != nil {
		w.Fatal(err)
	}
	m := dynamicpb.NewMessage(files[0].Messages().Get(0))
	fields := m.Descriptor().Fields()
	for i := range int32(20) {
		m.Mutable(fields.ByName("labels")).Map().Set(protoreflect.ValueOf(i).MapKey(), protoreflect.ValueOf(label))
	}
	m.Set(fields.ByName("risk"), protoreflect.ValueOf(math.NaN()))
	return m
}

func (w *world) callNewer(conn *grpc.ClientConn, label string) (*shop.ChargeResponse, error) {
	reply := new(shop.ChargeResponse)
	return reply, conn.Invoke(w.Context(), shop.Payments_Charge_FullMethodName, w.newerRequest(label), reply, sdk.OperationID("k"))
}

func TestSenderOneSchemaAheadMeetsNoConflictOnItsOwnRetry(t *testing.T) {
	w := newWorld(t)
	conn := w.conn(w.receive(w.Client("payments"), func(ctx context.Context, req *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		if w.runs.Load() == 1 {
			return nil, errReleased
		}
		return w.charge(ctx, req)
	}), w.Client("orders").DialOptions()...)
	w.wantReply("ch_2")(w.callNewer(conn, "a"))
	w.wantCounts(2, 2)
}

func TestReplicasOfTwoSchemasShareAnOperation(t *testing.T) {
	w := newWorld(t, `sender: "*"`)
	guarded, orders := w.Client("payments").UnaryServerInterceptor(), w.Client("orders").DialOptions()
	older := w.conn(w.receive(nil, w.charge, guarded), orders...)
	newer := w.conn(w.receive(nil, w.charge, func(ctx context.Context, req any, info *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
		known := w.newerRequest("")
		if err := proto.Unmarshal(req.(proto.Message).ProtoReflect().GetUnknown(), known); err != nil {
			return nil, err
		}
		return guarded(ctx, known, info, func(ctx context.Context, _ any) (any, error) { return next(ctx, req) })
	}), orders...)

	for _, replica := range []*grpc.ClientConn{newer, older, newer} {
		w.wantReply("ch_1")(w.callNewer(replica, "a"))
		_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_PAYLOAD_CHANGED)(w.callNewer(replica, "b"))
	}
	w.wantCounts(6, 1)
}

type countingCodec struct {
	encoding.CodecV2
	requests *atomic.Int32
}

func (c countingCodec) Marshal(v any) (mem.BufferSlice, error) {
	c.requests.Add(1)
	return c.CodecV2.Marshal(v)
}

func TestSortingARequestChangesNothingElseOfTheCall(t *testing.T) {
	w := newWorld(t, "max_attempts: 1")
	client := w.pair(func(ctx context.Context, _ *shop.ChargeRequest) (*shop.ChargeResponse, error) {
		return &shop.ChargeResponse{ChargeId: metadata.ValueFromIncomingContext(ctx, "content-type")[0]}, nil
	})
	w.wantReply("application/grpc")(w.call(client, "plain"))

	own := countingCodec{encoding.GetCodecV2("proto"), new(atomic.Int32)}
	w.wantReply("application/grpc+proto")(w.call(client, "own codec", grpc.ForceCodecV2(own)))
	if own.requests.Load() != 1 {
		t.Error("the caller's codec was not used")
	}
	if _, err := client.Charge(t.Context(), &shop.ChargeRequest{RequestId: "\xff"}, sdk.OperationID("broken")); err == nil {
		t.Error("invalid UTF-8 was sent")
	}
	w.wantCounts(2, 2)
}

func TestMatchedMetadataIsPartOfTheRequest(t *testing.T) {
	for sender, arrivals := range map[string]int32{"orders": 1, `"*"`: 5} {
		t.Run(sender, func(t *testing.T) {
			w := newWorld(t, "sender: "+sender, "match_headers: [Account, Host]")
			client := w.pair(w.charge)
			charge := func(host string, pairs ...string) (*shop.ChargeResponse, error) {
				return client.Charge(metadata.AppendToOutgoingContext(t.Context(), pairs...), &shop.ChargeRequest{}, sdk.OperationID("k"), grpc.CallAuthority(host))
			}
			conflict := w.wantError(sdk.Uncertain, pb.Reason_REASON_PAYLOAD_CHANGED)
			w.wantReply("ch_1")(charge("eu.test", "account", "acme", "trace", "1"))
			w.wantReply("ch_1")(charge("EU.test", "account", "acme", "trace", "2"))
			_ = conflict(charge("eu.test", "account", "globex"))
			_ = conflict(charge("eu.test"))
			_ = conflict(charge("us.test", "account", "acme"))
			w.wantCounts(arrivals, 1)
		})
	}
}

func TestConflictWithWorkThatNeverAppliedSaysSo(t *testing.T) {
	w := newWorld(t, "max_attempts: 1")
	client := w.pair(failing(errReleased))
	if _, err := w.call(client, "k"); sdk.OutcomeOf(err) != sdk.NotApplied {
		t.Fatal(err)
	}
	err := w.wantError(sdk.NotApplied, pb.Reason_REASON_PAYLOAD_CHANGED)(client.Charge(t.Context(), &shop.ChargeRequest{Amount: 100, RequestId: "new"}, sdk.OperationID("k")))
	if !strings.Contains(err.Error(), "conflict") || !strings.Contains(err.Error(), "nothing applied") {
		t.Error(err)
	}
	w.wantCounts(1, 1)
}

func TestFunctionKnowsItsJSONInAnotherSpelling(t *testing.T) {
	w := newWorld(t, `sender: "*"`, "grpc: ", "function: true", "attempt_timeout: ", "budget: ", "backoff: ", "cooldown: ")
	rl := w.Client("payments")
	do := func(payload string) (string, pb.Reason) {
		result, err := rl.Do(t.Context(), step, "k", []byte(payload), func(context.Context) ([]byte, error) { return fmt.Append(nil, w.runs.Add(1)), nil })
		return string(result), sdk.Reason(err)
	}
	for _, payload := range []string{`{"a":1,"b":2}`, `{"b": 2, "a": 1}`} {
		if result, reason := do(payload); result != "1" {
			t.Errorf("%s got %q, %v", payload, result, reason)
		}
	}
	if _, reason := do(`{"a":2,"b":1}`); reason != pb.Reason_REASON_PAYLOAD_CHANGED {
		t.Errorf("other values got %v", reason)
	}
	w.wantCounts(0, 1)
}
