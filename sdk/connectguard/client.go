package connectguard

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"sync/atomic"

	"connectrpc.com/connect"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/retryledger/retryledger/internal/client/grpcwire"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	option "github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/sdk"
)

// NewClient makes a client whose calls are guarded, as those under [sdk.Client.DialOptions]
// are. constructor is the generated one, or [connect.NewClient], and gets the other arguments:
//
//	payments := connectguard.NewClient(rl, shopv1connect.NewPaymentsClient, http.DefaultClient, url)
//
// It is called once more at the first replay, for a client that sends nothing.
//
// The guard comes after the interceptors in opts, so they run once for each call. An enforced
// call follows no redirect, and httpClient's transport cannot resend it. A call's error
// is a [connect.Error], and [sdk.OutcomeOf] says what it means. A reply that cannot be read is
// internal, and proves nothing. Neither does a gateway's error whose JSON has no Connect
// code, whatever not_applied_on lists.
func NewClient[Client any](
	client *sdk.Client, constructor func(connect.HTTPClient, string, ...connect.ClientOption) Client,
	httpClient *http.Client, url string, opts ...connect.ClientOption,
) Client {
	below := exchanger{cmp.Or(httpClient, http.DefaultClient)}
	blanks := newBlanks(func(opts ...connect.ClientOption) { constructor(below, url, opts...) }, slices.Clone(opts))
	guarded := connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, req connect.AnyRequest) (connect.AnyResponse, error) {
			c := &call{req: req, header: grpcwire.MetadataOf(req.Header()), next: next, blanks: blanks}
			return c.make(ctx, (*guard.Guard)(client))
		}
	})
	opts = slices.Concat([]connect.ClientOption{connect.WithCodec(orderedCodec{})}, opts, []connect.ClientOption{connect.WithInterceptors(guarded)})
	return constructor(below, url, opts...)
}

type callOptionsKey struct{}

// NewContext returns a context whose calls carry the options, such as [sdk.OperationID], after
// any that ctx already has. Use it for one operation: every call made with it gets the same ID.
func NewContext(ctx context.Context, opts ...sdk.CallOption) context.Context {
	return context.WithValue(ctx, callOptionsKey{}, slices.Concat(callOptions(ctx), opts))
}

func callOptions(ctx context.Context) []sdk.CallOption {
	opts, _ := ctx.Value(callOptionsKey{}).([]sdk.CallOption)
	return opts
}

// call is one call of a client's, on its way from the guard to Connect's protocol.
type call struct {
	req    connect.AnyRequest
	header metadata.MD
	next   connect.UnaryFunc
	blanks blanks
	// resp is the latest send's, if that succeeded.
	resp connect.AnyResponse
}

func (c *call) make(ctx context.Context, g *guard.Guard) (connect.AnyResponse, error) {
	var passedErr error
	answer := grpcwire.Send(ctx, g, grpcwire.Call{
		Request: grpcwire.Request{
			Method:    c.req.Spec().Procedure,
			Authority: cmp.Or(c.req.Header().Get("Host"), c.req.Peer().Addr),
			Message:   grpcwire.AsMessage(c.req.Any()),
		},
		Options:  option.Collect(callOptions(ctx)),
		Header:   c.header,
		Served:   func(name string) []string { return metadata.ValueFromIncomingContext(ctx, name) },
		NewReply: func() proto.Message { return c.newReply(ctx) },
		Pass: func(ctx context.Context, header metadata.MD) grpcwire.Response {
			c.resp, passedErr = c.through(ctx, func(client *http.Client, req *http.Request) (*http.Response, error) {
				return client.Do(relabel(req, c.header, header))
			})
			return grpcwire.Response{}
		},
		Send: c.send,
	})
	switch {
	case passedErr != nil:
		return nil, passedErr
	case answer.Err == nil && answer.Replayed():
		grpcwire.AddMetadata(c.resp.Header(), answer.Header)
		grpcwire.AddMetadata(c.resp.Trailer(), answer.Trailer)
		return c.resp, nil
	case answer.Err == nil:
		return c.resp, nil
	case answer.Replayed(), answer.Live && connect.IsWireError(answer.Err):
		return nil, connectError(connect.NewWireError, answer.Err, metadata.Join(answer.Header, answer.Trailer))
	}
	// It has no metadata, as a handler that returned it would pass this call's outcome off as its own.
	return nil, connectError(connect.NewError, answer.Err, nil)
}

// send makes one attempt, and reads what came back.
func (c *call) send(ctx context.Context, header metadata.MD, ticket guard.Ticket) grpcwire.Response {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// Connect may begin an exchange in the background, even after the call has returned. This bars that.
	var begun atomic.Bool
	var errorBody atomic.Pointer[bytes.Buffer]
	message := grpcwire.AsMessage(c.req.Any())
	var err error
	c.resp, err = c.through(ctx, func(client *http.Client, req *http.Request) (*http.Response, error) {
		// If it cannot encode a message, Connect posts an empty body, which a receiver takes for an empty message.
		if req.Method == http.MethodPost && req.ContentLength == 0 && proto.Size(message) > 0 || begun.Swap(true) {
			return nil, errors.New("retryledger: the request was not sent")
		}
		if !ticket.Observed {
			client = sendingOnce(client, ticket.IDHeader)
		}
		resp, err := client.Do(relabel(req, c.header, header))
		if err == nil {
			errorBody.Store(keepErrorBody(resp))
		}
		return resp, err
	})
	if err == nil {
		return responseOf(c.resp)
	}
	e, coded := errors.AsType[*connect.Error](err)
	if !coded {
		e = connect.NewError(connect.CodeUnknown, err)
	}
	body := errorBody.Load()
	confirmed := connect.IsWireError(e) && (body == nil || namesCode(body.Bytes()))
	r := grpcwire.Response{Err: statusError{err, statusOf(e)}, Trailer: metaOf(e), Unconfirmed: !confirmed}
	switch {
	case !begun.Swap(true), errors.As(err, new(httpwire.UnsentError)):
		r.Unsent = true
	case !confirmed && body == nil && slices.Contains(unreadableCodes, e.Code()):
		r.Err = statusError{err, status.New(codes.Internal, e.Message())}
	}
	return r
}

// unreadableCodes are Connect's own words for a 200 that it cannot read, and would pass for the receiver's.
var unreadableCodes = []connect.Code{connect.CodeInvalidArgument, connect.CodeResourceExhausted, connect.CodeUnimplemented}

// newReply makes the response for a stored reply, and returns its empty message.
func (c *call) newReply(ctx context.Context) proto.Message {
	if c.resp = c.blanks.response(ctx, c.req); c.resp == nil {
		return nil
	}
	return grpcwire.AsMessage(c.resp.Any())
}

// through has Connect encode the request, give it to x, and decode the reply.
func (c *call) through(ctx context.Context, x exchange) (connect.AnyResponse, error) {
	return c.next(withExchange(ctx, x), c.req)
}
