package connectguard

import (
	"context"
	"errors"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"

	"connectrpc.com/connect"
)

// blanks makes the empty responses that stored replies are read into. A client accepts only a
// response of its method's own type, and nothing but Connect knows that. So blanks builds a second
// client, whose requests go nowhere and whose replies no codec reads.
type blanks struct{ methods func() []connect.UnaryFunc }

// newBlanks calls construct when the first blank is needed.
func newBlanks(construct func(...connect.ClientOption), opts []connect.ClientOption) blanks {
	return blanks{sync.OnceValue(func() (methods []connect.UnaryFunc) {
		collect := connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
			methods = append(methods, next)
			return next
		})
		construct(slices.Concat(opts, []connect.ClientOption{connect.WithGRPC(), connect.WithCodec(nullCodec{}), connect.WithInterceptors(collect)})...)
		return methods
	})}
}

var errOtherMethod = errors.New("this is another method")

// response is an empty response to req, or nil if the client has no such method.
func (b blanks) response(ctx context.Context, req connect.AnyRequest) connect.AnyResponse {
	// A method shows its name only in the URL that it posts to.
	ctx = withExchange(context.WithoutCancel(ctx), func(_ *http.Client, posted *http.Request) (*http.Response, error) {
		if !strings.HasSuffix(posted.URL.Path, req.Spec().Procedure) {
			return nil, errOtherMethod
		}
		return &http.Response{
			StatusCode: http.StatusOK,
			Header:     http.Header{"Content-Type": {"application/grpc"}},
			Body:       io.NopCloser(strings.NewReader("\x00\x00\x00\x00\x00")),
			Trailer:    http.Header{"Grpc-Status": {"0"}},
		}, nil
	})
	for _, method := range b.methods() {
		if resp, err := method(ctx, req); err == nil {
			clear(resp.Header())
			clear(resp.Trailer())
			return resp
		}
	}
	return nil
}

type nullCodec struct{}

func (nullCodec) Name() string                { return "proto" }
func (nullCodec) Marshal(any) ([]byte, error) { return nil, nil }
func (nullCodec) Unmarshal([]byte, any) error { return nil }
