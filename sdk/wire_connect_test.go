package sdk_test

import (
	"context"
	"errors"
	"maps"
	"net/http"
	"strings"

	"connectrpc.com/connect"
	rpcstatus "google.golang.org/genproto/googleapis/rpc/status"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/anypb"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/examples/checkout/shop/v1/shopv1connect"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/connectguard"
)

// This file has Connect play both ends of a test that is written for grpc-go.

func serveConnect(w *world, rl *sdk.Client, h handler) string {
	var opts []connect.HandlerOption
	if rl != nil {
		opts = append(opts, connect.WithInterceptors(connectguard.Interceptor(rl)))
	}
	_, served := shopv1connect.NewPaymentsHandler(connectHandler(h), opts...)
	return w.serveHTTP(served)
}

type connectHandler handler

func (h connectHandler) Charge(ctx context.Context, req *connect.Request[shop.ChargeRequest]) (*connect.Response[shop.ChargeResponse], error) {
	info, _ := connect.CallInfoForHandlerContext(ctx)
	stream := connectStream{header: info.ResponseHeader(), trailer: http.Header{}}
	reply, err := h(grpc.NewContextWithServerTransportStream(metadata.NewIncomingContext(ctx, fromHTTP(req.Header())), stream), req.Msg)
	if err == nil {
		resp := connect.NewResponse(reply)
		maps.Copy(resp.Trailer(), stream.trailer)
		return resp, nil
	}
	s, coded := status.FromError(err)
	if !coded {
		return nil, err
	}
	e := connect.NewError(connect.Code(s.Code()), errors.New(s.Message()))
	for _, packed := range s.Proto().GetDetails() {
		detail, _ := connect.NewErrorDetail(packed)
		e.AddDetail(detail)
	}
	maps.Copy(e.Meta(), stream.trailer)
	if outcome := guard.Declared(err); outcome != pb.Outcome_OUTCOME_UNSPECIFIED {
		return nil, guard.Declare(e, outcome)
	}
	return nil, e
}

type connectStream struct {
	grpc.ServerTransportStream
	header, trailer http.Header
}

func (s connectStream) SetHeader(md metadata.MD) error  { toHTTP(s.header, md); return nil }
func (s connectStream) SetTrailer(md metadata.MD) error { toHTTP(s.trailer, md); return nil }

func dialConnect(opts ...connect.ClientOption) func(*world, *sdk.Client, string) shop.PaymentsClient {
	return func(w *world, rl *sdk.Client, addr string) shop.PaymentsClient {
		client := &http.Client{Transport: w.h2c()}
		if rl == nil {
			return connectClient{shopv1connect.NewPaymentsClient(client, "http://"+addr, opts...)}
		}
		return connectClient{connectguard.NewClient(rl, shopv1connect.NewPaymentsClient, client, "http://"+addr, opts...)}
	}
}

type connectClient struct{ client shopv1connect.PaymentsClient }

func (c connectClient) Charge(ctx context.Context, msg *shop.ChargeRequest, opts ...grpc.CallOption) (reply *shop.ChargeResponse, err error) {
	req := connect.NewRequest(msg)
	md, _ := metadata.FromOutgoingContext(ctx)
	toHTTP(req.Header(), md)
	for _, opt := range opts {
		if opt, ours := opt.(sdk.CallOption); ours {
			ctx = connectguard.NewContext(ctx, opt)
		}
	}
	var header, trailer http.Header
	resp, err := c.client.Charge(ctx, req)
	if e, failed := errors.AsType[*connect.Error](err); failed {
		trailer, err = e.Meta(), connectError{e}
	} else if err == nil {
		reply, header, trailer = resp.Msg, resp.Header(), resp.Trailer()
	}
	for _, opt := range opts {
		switch opt := opt.(type) {
		case grpc.HeaderCallOption:
			*opt.HeaderAddr = fromHTTP(header)
		case grpc.TrailerCallOption:
			*opt.TrailerAddr = fromHTTP(trailer)
		}
	}
	return reply, err
}

// connectError shows a test the status that a caller sees in Connect's error.
type connectError struct{ err *connect.Error }

func (e connectError) Error() string { return e.err.Error() }
func (e connectError) Unwrap() error { return e.err }

func (e connectError) GRPCStatus() *status.Status {
	s := &rpcstatus.Status{Code: int32(e.err.Code()), Message: e.err.Message()}
	for _, detail := range e.err.Details() {
		s.Details = append(s.Details, &anypb.Any{TypeUrl: "type.googleapis.com/" + detail.Type(), Value: detail.Bytes()})
	}
	return status.FromProto(s)
}

func toHTTP(h http.Header, md metadata.MD) {
	for name, values := range md {
		for _, value := range values {
			if strings.HasSuffix(name, "-bin") {
				value = connect.EncodeBinaryHeader([]byte(value))
			}
			h.Add(name, value)
		}
	}
}

func fromHTTP(h http.Header) metadata.MD {
	md := metadata.MD{}
	for name, values := range h {
		for _, value := range values {
			if strings.HasSuffix(name, "-Bin") {
				decoded, _ := connect.DecodeBinaryHeader(value)
				value = string(decoded)
			}
			md.Append(name, value)
		}
	}
	return md
}
