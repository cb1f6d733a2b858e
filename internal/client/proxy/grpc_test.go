package proxy

import (
	"bytes"
	"compress/zlib"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

// eachSide runs a test on a step that the proxy receives, and on one that it sends to a third party.
func eachSide(t *testing.T, test func(t *testing.T, fields string, side func(*Config))) {
	t.Helper()
	t.Run("incoming", func(t *testing.T) { t.Parallel(); test(t, received, func(*Config) {}) })
	t.Run("outgoing", func(t *testing.T) { t.Parallel(); test(t, sent, outgoing) })
}

func TestGRPCReplayIsWholeAndOfItsOwnScope(t *testing.T) {
	t.Parallel()
	eachSide(t, func(t *testing.T, fields string, side func(*Config)) {
		r := newGRPCRig(t, grpcStep(unaryCall, fields), &service{handle: mirror}, side)
		declined := &testpb.EchoStatus{Code: int32(codes.FailedPrecondition)}
		for id, req := range map[string]*testpb.SimpleRequest{
			"completed": {FillUsername: true, ResponseSize: 3}, "failed": {FillUsername: true, ResponseStatus: declined},
		} {
			code := codes.Code(req.GetResponseStatus().GetCode())
			first := r.callAt(r.of(id), r.addr, req, grpc.UseCompressor("gzip")).is(code, id)
			again := r.callAt(r.of(id), r.addr, req).is(code, id, first.reply.GetServerId())
			first.header.Delete("grpc-accept-encoding")
			if diff := differences(first, again, "idempotent-replayed"); diff != "" || len(again.trailer["idempotent-replayed"]) != 1 {
				t.Errorf("%s: the replay has %v, and differs in %s", id, again.trailer, diff)
			}
		}
		r.call(r.of("completed")).is(codes.FailedPrecondition, "uncertain", "different payload")
		r.saw(2)
		r.call(metadata.AppendToOutgoingContext(t.Context(), "account", "other", "idempotency-key", "completed")).is(codes.OK, "completed", "3")
		r.call(metadata.AppendToOutgoingContext(t.Context(), "idempotency-key", "completed")).is(codes.InvalidArgument, "uncertain", "no Account header")
	})
}

func TestGRPCProxyAndSDKStandOnEitherSideOfOneStep(t *testing.T) {
	t.Parallel()
	agreement := grpcStep(unaryCall, "sender: payments, receiver: cards, attempt_timeout: 20s, budget: 30s, backoff: {initial: 1ms, max: 2ms}")
	r := newGRPCRig(t, agreement, &service{}, outgoing)
	r.deploy(func(s *grpc.Server) { reflection.Register(s) }, grpc.UnaryInterceptor(r.ledger.Client("cards").UnaryServerInterceptor()))
	req := &testpb.SimpleRequest{OrcaPerQueryReport: &testpb.TestOrcaReport{RequestCost: map[string]float64{"a": 1, "b": 2, "c": 3, "d": 4}}}
	r.ledger.LoseNextReply("shop/pay")
	r.callAt(r.of("1"), r.addr, req).is(codes.OK, "completed", "1")

	// The SDK as sender takes the proxy's operation for its own.
	conn := r.dial(r.origin.Addr().String(), r.ledger.Client("payments").DialOptions()...)
	reply, err := testpb.NewTestServiceClient(conn).UnaryCall(t.Context(), req, sdk.OperationID("1"), sdk.Scope(acme))
	if r.must(err); reply.GetServerId() != "1" {
		t.Errorf("the SDK got %v", reply)
	}
	r.saw(1)
}

func TestGRPCCallThatCannotBeGuardedIsRefusedByName(t *testing.T) {
	t.Parallel()
	const missing, stream = "/grpc.testing.TestService/Gone", testpb.TestService_FullDuplexCall_FullMethodName
	for name, c := range map[string]struct {
		method, fields string
		size           int
		opts           []grpc.CallOption
		reflects       bool
		want           string
	}{
		"method":        {missing, "", 0, nil, true, "has no such method"},
		"id_field":      {unaryCall, ", id_field: order_id", 0, nil, true, "id_field is order_id, but grpc.testing.SimpleRequest has no"},
		"stream":        {stream, "", 0, nil, true, "streaming method"},
		"no reflection": {unaryCall, "", 0, nil, false, "--descriptors"},
		"size":          {unaryCall, "", 1025, nil, true, "limit of 1024 bytes"},
		"inflated size": {unaryCall, "", 9000, []grpc.CallOption{grpc.UseCompressor("gzip")}, true, "limit of 1024 bytes"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			eachSide(t, func(t *testing.T, fields string, side func(*Config)) {
				invoke := func(fields string) (*grpcRig, error) {
					r := newGRPCRig(t, grpcStep(c.method, fields), &service{}, side)
					if !c.reflects {
						r.deploy(func(*grpc.Server) {})
					}
					return r, r.dial(r.addr).Invoke(r.of("1"), c.method, &testpb.SimpleRequest{Payload: payload(c.size)}, &testpb.Empty{}, c.opts...)
				}
				code := codes.FailedPrecondition
				if c.size > 0 {
					code = codes.InvalidArgument
				}
				r, err := invoke(fields + c.fields)
				if s := status.Convert(err); s.Code() != code || !strings.Contains(s.Message(), c.method+", on step shop/pay") || !strings.Contains(s.Message(), c.want) {
					t.Errorf("got %v, want %q", err, c.want)
				}
				r.saw(0)

				switch r, err = invoke(fields + c.fields + ", mode: observe"); {
				case c.method != missing:
					r.must(err)
					r.saw(1)
				case status.Code(err) != codes.Unimplemented:
					t.Errorf("observed, got %v, want the upstream's own refusal", err)
				}
			})
		})
	}
}

// post sends a body as it is, and returns the reply's body and its status.
func (r *grpcRig) post(header http.Header, body io.Reader) ([]byte, *status.Status) {
	transport := &http.Transport{Protocols: new(http.Protocols)}
	transport.Protocols.SetUnencryptedHTTP2(true)
	defer transport.CloseIdleConnections()
	req, err := http.NewRequestWithContext(r.Context(), http.MethodPost, "http://"+r.addr+unaryCall, body)
	r.must(err)
	req.Header = http.Header{"Content-Type": {grpcType}, "Account": {"acme"}, "Idempotency-Key": {"1"}}
	for name, values := range header {
		req.Header[name] = values
	}
	resp, err := transport.RoundTrip(req)
	r.must(err)
	defer resp.Body.Close()
	reply, err := io.ReadAll(resp.Body)
	if r.must(err); onlyTrailers(resp) {
		return reply, statusOf(resp.Header)
	}
	return reply, statusOf(resp.Trailer)
}

func TestGRPCMalformedRequestIsRefusedBeforeAnyClaim(t *testing.T) {
	t.Parallel()
	r := newGRPCRig(t, grpcStep(unaryCall, received), &service{}, func(c *Config) { c.ClientTimeout = time.Second })
	stalled, _ := io.Pipe()
	defer stalled.Close()
	for want, c := range map[string]struct {
		header http.Header
		body   io.Reader
	}{
		"no message came":                        {nil, stalled},
		"broke off":                              {nil, strings.NewReader("\x00\x00\x00\x00\x09ab")},
		"more than one message":                  {nil, bytes.NewReader(append(frame(nil), frame(nil)...))},
		"limit of 1024":                          {nil, strings.NewReader("\x00\xff\xff\xff\xff")},
		"not a valid grpc.testing.SimpleRequest": {nil, bytes.NewReader(frame([]byte("\xff")))},
		`compressed with "zstd"`:                 {http.Header{encodingHeader: {"zstd"}}, strings.NewReader("\x01\x00\x00\x00\x01x")},
		"not valid gzip":                         {http.Header{encodingHeader: {"gzip"}}, strings.NewReader("\x01\x00\x00\x00\x01x")},
		"must be protobuf, not json":             {http.Header{"Content-Type": {grpcType + "+json"}}, bytes.NewReader(frame([]byte("{}")))},
	} {
		if _, s := r.post(c.header, c.body); s.Code() != codes.InvalidArgument || !strings.Contains(s.Message(), want) {
			t.Errorf("got %v, want %q", s, want)
		}
	}
	r.call(r.of("1")).is(codes.OK, "completed", "1")
}

// rawCodec gives a handler the bytes of its request, and sends them back.
type rawCodec struct{}

func (rawCodec) Name() string { return "proto" }

func (rawCodec) Marshal(v any) ([]byte, error) {
	if reply, ok := v.(*testpb.SimpleResponse); ok {
		return reply.GetPayload().GetBody(), nil
	}
	return proto.Marshal(v.(proto.Message))
}

func (rawCodec) Unmarshal(data []byte, v any) error {
	if req, ok := v.(*testpb.SimpleRequest); ok {
		req.Payload = &testpb.Payload{Body: slices.Clone(data)}
		return nil
	}
	return proto.Unmarshal(data, v.(proto.Message))
}

func TestGRPCRequestAndReplayKeepTheirBytes(t *testing.T) {
	t.Parallel()
	r := newGRPCRig(t, grpcStep(unaryCall, received), &service{handle: func(_ context.Context, req *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
		return &testpb.SimpleResponse{Payload: req.GetPayload()}, nil
	}})
	r.deploy(func(s *grpc.Server) { reflection.Register(s) }, grpc.ForceServerCodec(rawCodec{}))
	// An unknown field, then fields 4 and 2, the last with a varint that is longer than it need be.
	odd := frame([]byte("\xf8\x07\x01\x20\x01\x10\x81\x00"))
	var deflated bytes.Buffer
	w := zlib.NewWriter(&deflated)
	_, err := w.Write([]byte("\x10\x01\x20\x01\xf8\x07\x01"))
	r.must(errors.Join(err, w.Close()))
	same := frame(deflated.Bytes())
	same[0] = 1
	for _, body := range [][]byte{odd, same} {
		header := http.Header{}
		if body[0] == 1 {
			header.Set(encodingHeader, "deflate")
		}
		if got, s := r.post(header, bytes.NewReader(body)); !bytes.Equal(got, odd) {
			t.Errorf("got %x and %v, want %x", got, s, odd)
		}
	}
	r.saw(1)
}

func TestGRPCUpstreamIsNotAppliedOnlyIfTheCallNeverLeft(t *testing.T) {
	t.Parallel()
	eachSide(t, func(t *testing.T, fields string, side func(*Config)) {
		crash := make(chan struct{})
		r := newGRPCRig(t, grpcStep(unaryCall, fields), &service{handle: func(ctx context.Context, _ *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
			if len(metadata.ValueFromIncomingContext(ctx, "crash")) > 0 {
				close(crash)
				<-ctx.Done()
			}
			return &testpb.SimpleResponse{}, ctx.Err()
		}}, side)
		restart := func() { r.deploy(func(s *grpc.Server) { reflection.Register(s) }) }

		r.origin.behind.Store(&hall{done: closed()})
		// The sender's outcome is the operation's, and the receiver's that of one arrival.
		r.call(r.of("early")).is(codes.Unavailable, map[string]string{received: "not_applied", sent: "uncertain"}[fields], "was not sent")
		restart()
		r.call(r.of("early")).is(codes.OK, "completed", "1")

		// This call is on a connection that has served before, where a client is most tempted to resend.
		stopped := make(chan struct{})
		go func() {
			defer close(stopped)
			<-crash
			r.server.Stop()
		}()
		if got := r.call(r.of("cut", "crash", "yes")); got.status.Code() == codes.OK || got.trailer["retryledger-outcome"][0] != "uncertain" {
			t.Errorf("got %v with %v, want uncertain", got.status, got.trailer)
		}
		<-stopped
		r.call(r.of("early")).is(codes.OK, "completed", "1")
		if got := r.call(r.of("down")); got.status.Code() == codes.OK || got.trailer["retryledger-outcome"][0] != "not_applied" {
			t.Errorf("got %v with %v, want not applied", got.status, got.trailer)
		}

		restart()
		r.ledger.Advance(time.Hour)
		r.call(r.of("cut")).is(codes.FailedPrecondition, "uncertain", "may have applied")
		r.call(r.of("down")).is(codes.OK, "completed", "3")
		r.saw(3)
	})
}

func closed() chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}

func TestGRPCOnlyTheServiceDeclaresItsOutcome(t *testing.T) {
	t.Parallel()
	// The service echoes its request's metadata, with "say-" taken off the names.
	r := newGRPCRig(t, grpcStep(unaryCall, received), &service{handle: func(ctx context.Context, _ *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
		md, _ := metadata.FromIncomingContext(ctx)
		for name, values := range md {
			if strings.Contains(name, "retryledger") || name == "idempotent-replayed" {
				_ = grpc.SetTrailer(ctx, metadata.MD{strings.TrimPrefix(name, "say-"): values})
			}
		}
		return nil, status.Error(codes.InvalidArgument, "no")
	}})
	copied := func(outcome string) []string {
		return []string{"say-retryledger-outcome", outcome, "say-retryledger-guard-outcome", outcome}
	}
	for id, c := range map[string]struct {
		metadata []string
		want     string
	}{
		"client":             {[]string{"retryledger-outcome", "not_applied", "idempotent-replayed", "true"}, "failed"},
		"service":            {[]string{"say-retryledger-outcome", "not_applied"}, "not_applied"},
		"copied-not-applied": {copied("not_applied"), "uncertain"},
		"copied-completed":   {copied("completed"), "uncertain"},
		"copied-failed":      {copied("failed"), "failed"},
	} {
		if got := r.call(r.of(id, c.metadata...)).is(codes.InvalidArgument, c.want); len(got.trailer["idempotent-replayed"]) > 0 {
			t.Errorf("%s: got %v", id, got.trailer)
		}
	}
}

func TestGRPCUpstreamsOwnNotAppliedIsNotTheLedgers(t *testing.T) {
	t.Parallel()
	r := newGRPCRig(t, unbound, &service{handle: func(ctx context.Context, _ *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
		return nil, errors.Join(grpc.SetTrailer(ctx, metadata.Pairs("retryledger-outcome", "not_applied")), errors.New("no"))
	}}, outgoing)
	r.call(r.of("1")).is(codes.Unknown, "uncertain")
}

// gated is a service whose calls wait for release.
func gated() (s *service, entered chan time.Time, release chan struct{}) {
	entered, release = make(chan time.Time, 1), make(chan struct{})
	return &service{handle: func(ctx context.Context, _ *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
		deadline, _ := ctx.Deadline()
		entered <- deadline
		<-release
		return &testpb.SimpleResponse{}, ctx.Err()
	}}, entered, release
}

func TestGRPCWorkOutlastsItsClientAndIsTraced(t *testing.T) {
	t.Parallel()
	eachSide(t, func(t *testing.T, fields string, side func(*Config)) {
		s, entered, release := gated()
		r := newGRPCRig(t, grpcStep(unaryCall, fields), s, side)
		const trace = "4bf92f3577b34da6a3ce929d0e0e4736"
		ctx, leave := context.WithTimeout(r.of("1", "traceparent", "00-"+trace+"-00f067aa0ba902b7-01"), 24*time.Hour)
		go func() {
			defer leave()
			if deadline := <-entered; deadline.IsZero() || time.Until(deadline) > time.Hour {
				t.Errorf("the upstream's deadline is %v, which is not the step's", deadline)
			}
		}()
		r.call(ctx).is(codes.Canceled, "")
		// A call that comes after the cancellation gives that time to arrive.
		r.call(r.of("1", "account", "twice")).is(codes.InvalidArgument, "uncertain")
		close(release)
		if op := r.reaches("1", pb.State_STATE_COMPLETED); !strings.Contains(op.String(), trace) {
			t.Errorf("the log has no trace ID: %v", op)
		}
		r.call(r.of("1")).is(codes.OK, "completed", "1")
		r.saw(1)
	})
}

func TestGRPCStopFinishesTheCallsUnderWay(t *testing.T) {
	t.Parallel()
	s, entered, release := gated()
	r := newGRPCRig(t, grpcStep(unaryCall, received), s)
	bystander := r.dial(r.addr)
	_, err := testpb.NewTestServiceClient(bystander).EmptyCall(t.Context(), &testpb.Empty{})
	if status.Code(err) != codes.Unimplemented {
		t.Fatal(err)
	}
	state := bystander.GetState()
	go func() {
		defer close(release)
		<-entered
		r.stop()
		bystander.WaitForStateChange(t.Context(), state)
	}()
	r.call(r.of("1")).is(codes.OK, "completed", "1")
	r.stopped()
}

func TestGRPCStopFinishesACallWhoseClientLeft(t *testing.T) {
	t.Parallel()
	s, entered, release := gated()
	r := newGRPCRig(t, grpcStep(unaryCall, received), s)
	ctx, leave := context.WithCancel(r.of("1"))
	go func() {
		<-entered
		leave()
	}()
	r.call(ctx).is(codes.Canceled, "")
	r.stop()
	stopped := make(chan struct{})
	go func() {
		r.stopped()
		close(stopped)
	}()
	select {
	case <-stopped:
		t.Error("the proxy stopped with the call under way")
	case <-time.After(time.Second):
	}
	close(release)
	<-stopped
	r.reaches("1", pb.State_STATE_COMPLETED)
}

func TestGRPCVerifyURLSettlesWithAReplyInJSON(t *testing.T) {
	t.Parallel()
	eachSide(t, func(t *testing.T, fields string, side func(*Config)) {
		verify := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
			if asked, _ := io.ReadAll(req.Body); bytes.Contains(asked, []byte(`"id":"paid"`)) {
				fmt.Fprint(w, `{"outcome": "completed", "reply": {"body": "{\"serverId\": \"found\"}"}}`)
			} else {
				fmt.Fprint(w, `{"outcome": "failed", "reply": {"status": 9, "body": "declined"}}`)
			}
		}))
		t.Cleanup(verify.Close)
		lost := &service{handle: func(context.Context, *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
			return nil, status.Error(codes.Internal, "lost")
		}}
		r := newGRPCRig(t, grpcStep(unaryCall, fields), lost, side, func(c *Config) { c.VerifyURL, _ = url.Parse(verify.URL + "/verify") })
		r.call(r.of("paid"))
		r.reaches("paid", pb.State_STATE_COMPLETED)
		r.call(r.of("paid")).is(codes.OK, "completed", "found")
		// A sender's call waits for the verdict, which counts only once the attempt's time is over.
		var waiting sync.WaitGroup
		defer waiting.Wait()
		waiting.Go(func() { r.call(r.of("declined")) })
		r.reaches("declined", pb.State_STATE_UNCERTAIN)
		r.ledger.Advance(time.Hour)
		r.reaches("declined", pb.State_STATE_FAILED)
		r.call(r.of("declined")).is(codes.FailedPrecondition, "failed", "declined")
		r.saw(2)
	})
}
