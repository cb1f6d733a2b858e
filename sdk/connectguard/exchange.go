package connectguard

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"io"
	"net/http"
	"slices"
	"strings"

	"connectrpc.com/connect"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/retryledger/retryledger/internal/client/httpwire"
)

// This file is the part of a guarded client that lies below Connect's protocols.

// exchange gets the reply to one HTTP request, for which it may use the application's client.
type exchange func(*http.Client, *http.Request) (*http.Response, error)

type exchangeKey struct{}

// exchanger is the HTTP client that Connect is given. A request with no exchange is a stream's.
type exchanger struct{ client *http.Client }

func (e exchanger) Do(req *http.Request) (*http.Response, error) {
	x, _ := req.Context().Value(exchangeKey{}).(exchange)
	if x == nil {
		return e.client.Do(req)
	}
	// A transport may open a stream of its own on this context.
	return x(e.client, req.WithContext(context.WithValue(req.Context(), exchangeKey{}, nil)))
}

// relabel is a copy of req whose metadata has changed from before to after.
// The application's own headers stay as they are, since it may use them again.
func relabel(req *http.Request, before, after metadata.MD) *http.Request {
	req = req.Clone(req.Context())
	for name := range metadata.Join(before, after) {
		if slices.Equal(before[name], after[name]) {
			continue
		}
		httpwire.Delete(req.Header, name)
		for _, value := range after[name] {
			// In canonical form, Idempotency-Key would invite net/http to resend even an observed request.
			req.Header[name] = append(req.Header[name], encode(name, value))
		}
	}
	return req
}

// sendingOnce is a copy of client that has a request processed at most once.
func sendingOnce(client *http.Client, keyHeader string) *http.Client {
	once := *client
	once.Transport = onceTransport{cmp.Or(client.Transport, http.DefaultTransport), keyHeader}
	once.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	return &once
}

type onceTransport struct {
	base      http.RoundTripper
	keyHeader string
}

func (t onceTransport) RoundTrip(req *http.Request) (*http.Response, error) {
	return httpwire.SendOnce(t.base, req, t.keyHeader)
}

// blankReply sends nothing, and answers with the method's smallest reply, in the request's protocol and codec.
func blankReply(spec connect.Spec) exchange {
	var blank proto.Message = new(emptypb.Empty)
	if method, known := spec.Schema.(protoreflect.MethodDescriptor); known && method.Output().RequiredNumbers().Len() > 0 {
		blank = withRequired(dynamicpb.NewMessage(method.Output())).Interface()
	}
	return func(_ *http.Client, req *http.Request) (*http.Response, error) {
		kind, marshal := req.Header.Get("Content-Type"), proto.Marshal
		if req.Method == http.MethodGet {
			kind = "application/" + req.URL.Query().Get("encoding")
		}
		if strings.Contains(kind, "json") {
			marshal = protojson.Marshal
		}
		body, err := marshal(blank)
		if strings.HasPrefix(kind, "application/grpc") {
			body = append(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(body))), body...)
		}
		if strings.HasPrefix(kind, "application/grpc-web") {
			body = append(body, "\x80\x00\x00\x00\x10grpc-status: 0\r\n"...)
		}
		return &http.Response{
			StatusCode: http.StatusOK,
			Header:     http.Header{"Content-Type": {kind}},
			Body:       io.NopCloser(bytes.NewReader(body)),
			Trailer:    http.Header{"Grpc-Status": {"0"}},
		}, err
	}
}

// withRequired sets the fields without which m cannot be read.
func withRequired(m protoreflect.Message) protoreflect.Message {
	for i, numbers := 0, m.Descriptor().RequiredNumbers(); i < numbers.Len(); i++ {
		field := m.Descriptor().Fields().ByNumber(numbers.Get(i))
		if m.Set(field, m.NewField(field)); field.Message() != nil {
			withRequired(m.Mutable(field).Message())
		}
	}
	return m
}
