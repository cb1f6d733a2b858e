package proxy

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/testing/protocmp"
)

// unbound is an agreement that names none of the upstream's methods.
var unbound = grpcStep("/shop.v1.Payments/Charge", received)

// mirror shows in its reply what it got, and ends as the request's response_status says.
func mirror(ctx context.Context, req *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
	md, _ := metadata.FromIncomingContext(ctx)
	trailer := metadata.Pairs("trailer-bin", "\x00\xff,", "trailer-bin", "")
	for name, values := range md {
		trailer.Append("got-"+strings.TrimPrefix(name, ":"), values...)
	}
	var err error
	if req.GetFillUsername() {
		err = grpc.SetHeader(ctx, metadata.Pairs("header", "one", "header", "two, three", "header-bin", "\xfe"))
	}
	if err := errors.Join(err, grpc.SetTrailer(ctx, trailer)); err != nil {
		return nil, err
	}
	if code := req.GetResponseStatus().GetCode(); code != 0 {
		s, _ := status.New(codes.Code(code), "100% ünusual\n+ so/on").WithDetails(&errdetails.ErrorInfo{Reason: "DECLINED"})
		return nil, s.Err()
	}
	return &testpb.SimpleResponse{Payload: payload(int(req.GetResponseSize()))}, nil
}

func differences(want, got result, except ...string) string {
	view := func(r result) []any {
		trailer := r.trailer.Copy()
		for _, name := range append(except, "retryledger-outcome", "retryledger-guard-outcome") {
			trailer.Delete(name)
		}
		return []any{len(r.reply.GetPayload().GetBody()), r.status.Proto(), r.header, trailer}
	}
	return cmp.Diff(view(want), view(got), protocmp.Transform())
}

func TestGRPCCallLooksAsItWouldWithoutTheProxy(t *testing.T) {
	t.Parallel()
	declined := &testpb.EchoStatus{Code: int32(codes.FailedPrecondition)}
	for name, c := range map[string]struct {
		agreement string
		change    func(*Config)
		size      int
	}{
		"no step":           {unbound, func(*Config) {}, 5 << 20},
		"observed":          {grpcStep(unaryCall, received+", mode: observe"), func(*Config) {}, 5 << 20},
		"enforced":          {grpcStep(unaryCall, received), func(*Config) {}, 500},
		"outgoing":          {unbound, outgoing, 5 << 20},
		"outgoing observed": {grpcStep(unaryCall, sent+", mode: observe"), outgoing, 5 << 20},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newGRPCRig(t, c.agreement, &service{handle: mirror}, c.change)
			var changed []string
			if strings.HasPrefix(name, "outgoing") {
				changed = []string{"got-authority", "got-account"}
			}
			for id, call := range map[string]struct {
				req  *testpb.SimpleRequest
				opts []grpc.CallOption
			}{
				"empty":         {req: &testpb.SimpleRequest{}},
				"headers":       {req: &testpb.SimpleRequest{FillUsername: true, ResponseSize: 3}},
				"large":         {req: &testpb.SimpleRequest{Payload: payload(c.size), ResponseSize: 5 << 20}},
				"compressed":    {req: &testpb.SimpleRequest{Payload: payload(c.size), ResponseSize: 900}, opts: []grpc.CallOption{grpc.UseCompressor("gzip")}},
				"subtype":       {req: &testpb.SimpleRequest{}, opts: []grpc.CallOption{grpc.CallContentSubtype("proto")}},
				"error":         {req: &testpb.SimpleRequest{FillUsername: true, ResponseStatus: declined}},
				"only-trailers": {req: &testpb.SimpleRequest{ResponseStatus: declined}},
			} {
				ctx := r.of(id, "note", "a", "note", "b", "note-bin", "\x00\x01\xff")
				want := r.callAt(ctx, r.origin.Addr().String(), call.req, call.opts...)
				if diff := differences(want, r.callAt(ctx, r.addr, call.req, call.opts...), changed...); diff != "" {
					t.Errorf("%s: %.2000s", id, diff)
				}
			}
			r.saw(14)
		})
	}
}

func TestGRPCStreamsGoBothWaysAtOnceAndMayBeIdle(t *testing.T) {
	t.Parallel()
	const patience = time.Second
	r := newGRPCRig(t, unbound, &service{}, func(c *Config) { c.ClientTimeout = patience })
	// A client that passes on all its metadata shows its own permit to a stream.
	stream, err := testpb.NewTestServiceClient(r.dial(r.addr)).FullDuplexCall(r.of("1", "retryledger-permit", "own"))
	r.must(err)
	for _, size := range []int{0, 5 << 20, 1} {
		if size == 1 {
			<-time.After(patience * 3 / 2)
		}
		r.must(stream.Send(&testpb.StreamingOutputCallRequest{Payload: payload(size)}))
		resp, err := stream.Recv()
		if r.must(err); len(resp.GetPayload().GetBody()) != size {
			t.Errorf("got %d bytes, want %d", len(resp.GetPayload().GetBody()), size)
		}
	}
	r.must(stream.CloseSend())
	if _, err := stream.Recv(); !errors.Is(err, io.EOF) {
		t.Errorf("the stream ended with %v", err)
	}
}

func TestGRPCStreamEndsOnBothSides(t *testing.T) {
	t.Parallel()
	type ending struct {
		limited bool
		err     error
	}
	ended := make(chan ending, 3)
	r := newGRPCRig(t, unbound, &service{stream: func(stream testpb.TestService_FullDuplexCallServer) error {
		if err := stream.SendHeader(metadata.Pairs("early", "yes")); err != nil {
			return err
		}
		_, limited := stream.Context().Deadline()
		if _, err := stream.Recv(); err != nil {
			ended <- ending{limited, err}
		}
		return status.Error(codes.Aborted, "enough")
	}})
	open := func(ctx context.Context) testpb.TestService_FullDuplexCallClient {
		stream, err := testpb.NewTestServiceClient(r.dial(r.addr)).FullDuplexCall(ctx)
		r.must(err)
		if header, err := stream.Header(); !slices.Equal(header["early"], []string{"yes"}) {
			t.Fatalf("before any message, the header is %v, %v", header, err)
		}
		return stream
	}

	ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
	open(ctx)
	cancel()
	if got := <-ended; !got.limited || status.Code(got.err) != codes.Canceled {
		t.Errorf("the upstream saw %+v, want a deadline and a cancellation", got)
	}

	stream := open(t.Context())
	r.must(stream.Send(&testpb.StreamingOutputCallRequest{}))
	if _, err := stream.Recv(); status.Code(err) != codes.Aborted {
		t.Errorf("a client that is still sending got %v", err)
	}

	stream = open(t.Context())
	r.server.Stop()
	if _, err := stream.Recv(); status.Code(err) != codes.Unavailable {
		t.Errorf("with the upstream gone, the client got %v", err)
	}
}

func TestGRPCStalledStreamHoldsUpNoOtherCall(t *testing.T) {
	t.Parallel()
	r := newGRPCRig(t, unbound, &service{stream: func(stream testpb.TestService_FullDuplexCallServer) error {
		<-stream.Context().Done()
		return nil
	}})
	client := testpb.NewTestServiceClient(r.dial(r.addr))
	for i := range 300 {
		stream, err := client.FullDuplexCall(t.Context())
		if r.must(err); i == 0 {
			r.must(stream.Send(&testpb.StreamingOutputCallRequest{Payload: payload(15 << 20)}))
		}
	}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	_, err := client.UnaryCall(ctx, &testpb.SimpleRequest{Payload: payload(2 << 20)})
	r.must(err)
}

func TestGRPCHealthAndReflectionAreTheUpstreams(t *testing.T) {
	t.Parallel()
	r := newGRPCRig(t, unbound, &service{})
	conn := r.dial(r.addr)
	health, err := healthpb.NewHealthClient(conn).Check(t.Context(), &healthpb.HealthCheckRequest{})
	if r.must(err); health.GetStatus() != healthpb.HealthCheckResponse_SERVING {
		t.Errorf("the health is %v", health)
	}
	stream, err := reflectionpb.NewServerReflectionClient(conn).ServerReflectionInfo(t.Context())
	r.must(err)
	r.must(stream.Send(&reflectionpb.ServerReflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}}))
	list, err := stream.Recv()
	if r.must(err); !strings.Contains(list.String(), "grpc.testing.TestService") {
		t.Errorf("reflection lists %v", list)
	}
}

func TestGRPCProxyLeavesNoWayPastTheGuard(t *testing.T) {
	t.Parallel()
	r := newGRPCRig(t, grpcStep(unaryCall, received), &service{})
	conn := r.dial(r.addr)
	for _, method := range []string{unaryCall + "?x", unaryCall + "/", "/" + unaryCall, strings.ToLower(unaryCall), "/grpc.testing.TestService/%55naryCall"} {
		err := conn.Invoke(r.of("1"), method, &testpb.SimpleRequest{}, &testpb.SimpleResponse{})
		if s := status.Convert(err); s.Code() != codes.Unimplemented || !strings.Contains(s.Message(), "does not forward") {
			t.Errorf("%s: got %v", method, err)
		}
	}

	transport := &http.Transport{Protocols: new(http.Protocols)}
	transport.Protocols.SetUnencryptedHTTP2(true)
	defer transport.CloseIdleConnections()
	for _, kind := range []string{"application/grpc-web", "application/json", "application/connect+proto"} {
		req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, "http://"+r.addr+unaryCall, strings.NewReader("{}"))
		r.must(err)
		req.Header.Set("Content-Type", kind)
		resp, err := transport.RoundTrip(req)
		r.must(err)
		if resp.Body.Close(); resp.StatusCode != http.StatusUnsupportedMediaType {
			t.Errorf("%s: got %s", kind, resp.Status)
		}
	}
	r.saw(0)
}
