package sim

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"strconv"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/retryledger/retryledger/sdk"
)

const (
	keyHeader = "idempotency-key"
	// callHeader carries the number of the shop's call.
	callHeader = "sim-call"
)

func (r *replica) grpcSender(to *service) func(context.Context, request) answer {
	conn := r.connect(to.dial, r.client.DialOptions()...)
	return func(ctx context.Context, req request) answer {
		md := metadata.Pairs(callHeader, strconv.Itoa(req.call.number))
		if req.key != "" {
			md.Set(keyHeader, req.key)
		}
		var opts []grpc.CallOption
		for _, opt := range req.opts {
			opts = append(opts, opt)
		}
		receipt := new(wrapperspb.StringValue)
		err := conn.Invoke(metadata.NewOutgoingContext(ctx, md), to.step.method(req.version), wrapperspb.Int64(req.amount), receipt, opts...)
		return answer{outcome: sdk.OutcomeOf(err), reason: sdk.Reason(err), receipt: receipt.GetValue(), err: err}
	}
}

func (s *service) serveGRPC() {
	server := grpc.NewServer(grpc.ReadBufferSize(0), grpc.WriteBufferSize(1<<10), grpc.WaitForHandlers(true))
	for version := 1; version <= 2; version++ {
		service, method := path.Split(s.step.method(version))
		server.RegisterService(&grpc.ServiceDesc{ServiceName: strings.Trim(service, "/"), Methods: []grpc.MethodDesc{{
			MethodName: method,
			Handler: func(_ any, ctx context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
				amount := new(wrapperspb.Int64Value)
				if err := decode(amount); err != nil {
					return nil, err
				}
				return s.receiveGRPC(ctx, version, amount)
			},
		}}}, nil)
	}
	go server.Serve(s.listener) //nolint:errcheck // It ends with Stop.
	s.t.Cleanup(server.Stop)
}

// grpcReply is a reply on its way back, which the path may yet lose.
type grpcReply struct {
	grpc.ServerTransportStream
	trailer metadata.MD
	message any
	err     error
}

func (r *grpcReply) SetTrailer(md metadata.MD) error {
	r.trailer = metadata.Join(r.trailer, md)
	return nil
}

func (s *service) receiveGRPC(ctx context.Context, version int, amount *wrapperspb.Int64Value) (any, error) {
	header := func(name string) string { return cmp.Or(metadata.ValueFromIncomingContext(ctx, name)...) }
	req := request{call: s.callNumbered(header(callHeader)), amount: amount.GetValue(), version: version, key: header(keyHeader)}
	reply, mishap := deliver(ctx, s, req.call, func(ctx context.Context, r *replica) (reply *grpcReply) {
		reply = &grpcReply{ServerTransportStream: grpc.ServerTransportStreamFromContext(ctx)}
		defer recoverAs(&reply.err)
		handler := func(ctx context.Context, _ any) (any, error) {
			receipt, err := s.handle(r, ctx, req).grpc()
			if receipt == "" {
				return (*wrapperspb.StringValue)(nil), err
			}
			return wrapperspb.String(receipt), err
		}
		if r.client == nil {
			reply.message, reply.err = handler(ctx, amount)
			return reply
		}
		info := &grpc.UnaryServerInfo{FullMethod: s.step.method(version)}
		reply.message, reply.err = r.client.UnaryServerInterceptor()(grpc.NewContextWithServerTransportStream(ctx, reply), amount, info, handler)
		return reply
	})
	switch mishap {
	case delivered:
		_ = grpc.SetTrailer(ctx, reply.trailer) // The caller may have left.
		return reply.message, reply.err
	case timedOut:
		return nil, status.Error(codes.DeadlineExceeded, string(mishap))
	}
	return nil, status.Error(codes.Unavailable, string(mishap))
}

var errCrash = errors.New("the handler's own panic")

// recoverAs turns a handler's panic into an error. A panic of the SDK goes on.
func recoverAs(err *error) {
	if p := recover(); p != nil {
		if p != errCrash { //nolint:errorlint // It is not wrapped.
			panic(p)
		}
		*err = status.Error(codes.Internal, "recovered")
	}
}

// grpc is the reply as a gRPC handler or a function returns it.
func (r reply) grpc() (receipt string, err error) {
	if a := r.relayed; a != nil {
		if a.err == nil && a.response != nil {
			return "", status.Errorf(codes.Internal, "the next service answered %d", a.response.status)
		}
		return a.receipt, a.err
	}
	if r.ending.code == codes.OK {
		return r.receipt, nil
	}
	if err = status.Error(r.ending.code, r.ending.name); r.ending.declared != nil {
		err = sdk.WithOutcome(err, *r.ending.declared)
	}
	return "", err
}

// consume hands a request to a replica as a queue would.
func (s *service) consume(ctx context.Context, req request) answer {
	a, mishap := deliver(ctx, s, req.call, func(ctx context.Context, r *replica) (a answer) {
		defer recoverAs(&a.err)
		receipt, err := r.client.Do(ctx, s.step.key(), req.call.order.id, fmt.Append(nil, req.amount), func(ctx context.Context) ([]byte, error) {
			receipt, err := s.handle(r, ctx, req).grpc()
			return []byte(receipt), err
		})
		return answer{outcome: sdk.OutcomeOf(err), reason: sdk.Reason(err), receipt: string(receipt), err: err}
	})
	if mishap != delivered {
		a.err = errors.New(string(mishap))
	}
	return a
}
