package transport

import (
	"bytes"
	"context"
	"net"
	"runtime"
	"runtime/debug"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding/gzip"
	"google.golang.org/grpc/status"
	"google.golang.org/grpc/test/bufconn"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/memory"
)

// echo is a server that answers a report with its result.
type echo struct {
	pb.UnimplementedLedgerServer
	*testing.T
	memory *memory.Memory
	pipe   *bufconn.Listener
	conn   *grpc.ClientConn
}

func (*echo) Complete(_ context.Context, req *pb.CompleteRequest) (*pb.CompleteResponse, error) {
	return &pb.CompleteResponse{Answer: &pb.Answer{Result: req.GetResult()}}, nil
}

// onEcho runs a test with one client, and fails it if any memory is held after that has left.
func onEcho(t *testing.T, test func(*echo), changes ...func(*echo, Server)) {
	// A collection would give back what gRPC does not, and so hide that.
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	synctest.Test(t, func(t *testing.T) {
		e := &echo{T: t, memory: memory.New(limits.Default, prometheus.NewCounter(prometheus.CounterOpts{Name: "refusals"})), pipe: bufconn.Listen(1 << 20)}
		s := NewServer(e.memory, insecure.NewCredentials())
		if len(changes) == 0 {
			pb.RegisterLedgerServer(s, e)
		}
		for _, change := range changes {
			change(e, s)
		}
		go func() { _ = s.Serve(e.pipe) }()
		defer s.Stop()
		var err error
		if e.conn, err = grpc.NewClient("passthrough:///echo", grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithStaticStreamWindowSize(window),
			grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return e.pipe.DialContext(ctx) })); err != nil {
			t.Fatal(err)
		}
		defer e.conn.Close()
		e.wantEcho(1)
		test(e)
		e.wantHeld("after the calls", 0)
		e.conn.Close()
		e.wantHeld("after the connection", -connectionBytes)
	})
}

// wantHeld compares what is held besides one connection.
func (e *echo) wantHeld(when string, want int) {
	e.Helper()
	if synctest.Wait(); e.memory.Used()-connectionBytes != want {
		e.Errorf("%s: %d bytes are held, want %d", when, e.memory.Used()-connectionBytes, want)
	}
}

func report(size int) *pb.CompleteRequest {
	return &pb.CompleteRequest{Result: &pb.Result{Data: bytes.Repeat([]byte("abc"), size)[:size]}}
}

func (e *echo) wantEcho(size int, options ...grpc.CallOption) {
	e.Helper()
	resp, err := pb.NewLedgerClient(e.conn).Complete(e.Context(), report(size), options...)
	if !proto.Equal(resp.GetAnswer().GetResult(), report(size).GetResult()) {
		e.Errorf("sent %d bytes, and got %d: %v", size, len(resp.GetAnswer().GetResult().GetData()), err)
	}
}

var sizes = []int{0, 1000, 2000, 20_000, window - 8, window, 1 << 20, limits.MessageBytes - 100}

func TestMessagesOfEverySizeArriveWholeAndLeaveNothing(t *testing.T) {
	onEcho(t, func(e *echo) {
		for _, size := range sizes {
			e.wantEcho(size)
			e.wantEcho(size, grpc.UseCompressor(gzip.Name))
		}
	})
}

// This fails if gRPC's stream loses the methods of wire.
func TestLargeRequestIsNotReadBeforeItsTurn(t *testing.T) {
	onEcho(t, func(e *echo) {
		others, leave := e.memory.HoldOf(e.Context())
		if !others.Try(memory.Requests, int(limits.Default.RoomBytes)) {
			e.Fatal("the room is taken")
		}
		answered := make(chan struct{})
		go func() {
			defer close(answered)
			e.wantEcho(1 << 20)
		}()
		e.wantEcho(window - 8)
		e.wantHeld("while it waits", callBytes+window)
		leave()
		<-answered
	})
}

func TestRequestsAreServedWithoutGRPCsOwnStream(t *testing.T) {
	onEcho(t, func(e *echo) {
		for _, size := range sizes {
			e.wantEcho(size)
		}
	}, func(e *echo, s Server) {
		service := pb.Ledger_ServiceDesc
		service.Methods = slices.Clone(service.Methods)
		for i, method := range service.Methods {
			service.Methods[i].Handler = func(srv any, ctx context.Context, decode func(any) error, interceptor grpc.UnaryServerInterceptor) (any, error) {
				promised := struct{ grpc.ServerTransportStream }{grpc.ServerTransportStreamFromContext(ctx)}
				return admitUnary(method, memory.Ordinary)(srv, grpc.NewContextWithServerTransportStream(ctx, promised), decode, interceptor)
			}
		}
		s.Server.RegisterService(&service, e)
	})
}

// This fails if gRPC gives a buffer back sooner, or not at all.
func TestReplyIsHeldUntilItIsSentOrCancelled(t *testing.T) {
	onEcho(t, func(e *echo) {
		for _, reads := range []bool{true, false} {
			ctx, cancel := context.WithCancel(e.Context())
			stream, err := e.conn.NewStream(ctx, &grpc.StreamDesc{}, pb.Ledger_Complete_FullMethodName)
			if err != nil || stream.SendMsg(report(1<<20)) != nil {
				e.Fatal(err)
			}
			e.wantHeld("unread", replyBytes+proto.Size(&pb.CompleteResponse{Answer: &pb.Answer{Result: report(1 << 20).GetResult()}}))
			if reads {
				if err := stream.RecvMsg(new(pb.CompleteResponse)); err != nil {
					e.Error(err)
				}
			}
			cancel()
			e.wantHeld("afterwards", 0)
		}
	})
}

func TestBufferThatGRPCDropsIsGivenBackByTheCollector(t *testing.T) {
	m := memory.New(limits.Default, nil)
	client, err := m.Connect(0, nil)
	if err != nil {
		t.Fatal(err)
	}
	hold := client.Hold()
	if err := hold.Send(replyBytes, false); err != nil {
		t.Fatal(err)
	}
	if _, err := newCodec().Marshal(newReply(&pb.CompleteResponse{}, hold)); err != nil {
		t.Fatal(err)
	}
	for deadline := time.Now().Add(time.Minute); m.Used() > 0; runtime.GC() {
		if time.Now().After(deadline) {
			t.Fatalf("%d bytes are still held", m.Used())
		}
	}
}

func TestBadRequestsAreRefusedAndLeaveNothing(t *testing.T) {
	onEcho(t, func(e *echo) {
		call := func(req proto.Message) error {
			return e.conn.Invoke(e.Context(), pb.Ledger_Batch_FullMethodName, req, new(pb.BatchResponse))
		}
		if err := call(report(limits.MessageBytes)); status.Code(err) != codes.ResourceExhausted || rpcerr.Reason(err) == pb.Reason_REASON_OVERLOADED {
			e.Errorf("too long: %v", err)
		}
		nested := &pb.BatchItem{Request: &pb.BatchItem_Complete{Complete: &pb.CompleteRequest{References: slices.Repeat([]*pb.Reference{{}}, maxFields)}}}
		if err := call(&pb.BatchRequest{Items: []*pb.BatchItem{nested}}); rpcerr.Reason(err) != pb.Reason_REASON_TOO_LARGE {
			e.Errorf("too many fields: %v", err)
		}
		for _, size := range []int{10, 1 << 20} {
			damaged := new(emptypb.Empty)
			damaged.ProtoReflect().SetUnknown(bytes.Repeat([]byte{0xff}, size))
			if err := call(damaged); status.Code(err) != codes.Internal {
				e.Errorf("%d damaged bytes: %v", size, err)
			}
		}
		stream, err := e.conn.NewStream(e.Context(), &grpc.StreamDesc{ClientStreams: true}, pb.Ledger_Batch_FullMethodName)
		if err != nil || stream.CloseSend() != nil {
			e.Fatal(err)
		}
		if err := stream.RecvMsg(new(pb.BatchResponse)); status.Code(err) != codes.Internal {
			e.Errorf("no message: %v", err)
		}
	})
}

func TestConnectionThatIsNoClientLeavesNothing(t *testing.T) {
	onEcho(t, func(e *echo) {
		for _, greeting := range []string{"", "GET / HTTP/1.1\r\nHost: ledger\r\n\r\n", "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"} {
			conn, err := e.pipe.Dial()
			if err != nil {
				e.Fatal(err)
			}
			e.wantHeld("before its greeting", connectionBytes)
			_, _ = conn.Write([]byte(greeting))
			conn.Close()
			e.wantHeld("after it", 0)
		}
	})
}
