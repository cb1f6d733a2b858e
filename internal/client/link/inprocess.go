package link

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync/atomic"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/inprocess"
)

// maxIdleWorkers keep their grown stacks from call to call.
const maxIdleWorkers = 512

// InProcess among [Options.Dial] has the link open a server of its own in place of connecting to one.
type InProcess struct {
	grpc.EmptyDialOption
	Open func(context.Context, Options) (inprocess.Server, error)
}

// local is a server in this process. Requests about an operation reach it as they are,
// and listings, waits and agreements through a pipe.
type local struct {
	server inprocess.Server
	// intercepted means that the application's own interceptors see the messages.
	intercepted bool

	calls  chan *localCall
	idle   atomic.Int32
	closed chan struct{}
}

// openLocal returns nil unless the options ask for a server in this process.
func openLocal(ctx context.Context, opts Options) (*local, error) {
	for _, opt := range opts.Dial {
		if p, ok := opt.(InProcess); ok {
			server, err := p.Open(ctx, opts)
			if err != nil {
				return nil, err
			}
			return &local{server: server, intercepted: len(opts.Dial) > 1, calls: make(chan *localCall), closed: make(chan struct{})}, nil
		}
	}
	return nil, nil
}

func (c *local) connect(opts Options) (*grpc.ClientConn, error) {
	conn, err := grpc.NewClient("passthrough:///embedded", append(slices.Clip(opts.Dial),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return c.server.Dial(ctx) }),
		reconnect,
		grpc.WithChainUnaryInterceptor(c.invoke))...)
	if err != nil {
		return nil, errors.Join(err, c.close())
	}
	return conn, nil
}

func (c *local) close() error {
	close(c.closed)
	return c.server.Close()
}

// localCall is a batch on its way. Once done is closed, resp or err is set.
type localCall struct {
	ctx  context.Context
	req  *pb.BatchRequest
	resp *pb.BatchResponse
	err  error
	done chan struct{}
}

// invoke is the last interceptor. It runs a batch on another goroutine, which may end up committing
// for many callers. So this caller can leave when its context ends, and cancels nothing of theirs.
func (c *local) invoke(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, pipe grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	batch, ok := req.(*pb.BatchRequest)
	if !ok {
		return pipe(ctx, method, req, reply, cc, opts...)
	}
	copied := c.intercepted || slices.ContainsFunc(batch.GetItems(), reachesApplication)
	if copied {
		batch = proto.CloneOf(batch)
	}
	call := &localCall{ctx: ctx, req: batch, done: make(chan struct{})}
	select {
	case c.calls <- call:
	default:
		go c.work(call)
	}
	select {
	case <-call.done:
	case <-ctx.Done():
		return status.FromContextError(ctx.Err()).Err()
	}
	if copied {
		call.resp = proto.CloneOf(call.resp)
	}
	reply.(*pb.BatchResponse).Results = call.resp.GetResults()
	return call.err
}

// reachesApplication reports whether part of a request or its answer may be in the application's hands, as
// a record is. The three that every call makes are the guard's alone: it changes nothing in them, and
// a result crosses only by being encoded.
func reachesApplication(item *pb.BatchItem) bool {
	return item.GetRecordAttempt() == nil && item.GetClaim() == nil && item.GetComplete() == nil
}

func (c *local) work(call *localCall) {
	for ; call != nil; call = c.next() {
		call.resp, call.err = c.server.Batch(call.ctx, call.req)
		close(call.done)
	}
}

// next waits for a call, unless enough workers do.
func (c *local) next() *localCall {
	defer c.idle.Add(-1)
	if c.idle.Add(1) > maxIdleWorkers {
		return nil
	}
	select {
	case call := <-c.calls:
		return call
	case <-c.closed:
		return nil
	}
}
