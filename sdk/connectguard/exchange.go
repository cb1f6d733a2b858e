package connectguard

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"slices"

	"connectrpc.com/connect"
	"google.golang.org/grpc/metadata"

	"github.com/retryledger/retryledger/internal/client/grpcwire"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/client/spool"
)

// This file is the part of a guarded client that lies below Connect's protocols.

// exchange gets the reply to one HTTP request, for which it may use the application's client.
type exchange func(*http.Client, *http.Request) (*http.Response, error)

type exchangeKey struct{}

// withExchange has Connect give x the request of a call on this context, and decode its reply.
func withExchange(ctx context.Context, x exchange) context.Context {
	return context.WithValue(ctx, exchangeKey{}, x)
}

// exchanger is the HTTP client that Connect is given. A request with no exchange is a stream's.
type exchanger struct{ client *http.Client }

func (e exchanger) Do(req *http.Request) (*http.Response, error) {
	x, _ := req.Context().Value(exchangeKey{}).(exchange)
	if x == nil {
		return e.client.Do(req)
	}
	// A transport may open a stream of its own on this context.
	return x(e.client, req.WithContext(withExchange(req.Context(), nil)))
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
			req.Header[name] = append(req.Header[name], grpcwire.HeaderValue(name, value))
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

// keepErrorBody copies the body of a reply that is no 200, as Connect reads it. For a 200 it returns nil.
func keepErrorBody(resp *http.Response) *bytes.Buffer {
	if resp.StatusCode == http.StatusOK {
		return nil
	}
	kept := new(bytes.Buffer)
	resp.Body = spool.ReadCloser{Reader: io.TeeReader(resp.Body, kept), Closer: resp.Body}
	return kept
}

// namesCode reports an error's body that has one of Connect's codes. Connect takes any JSON for the
// receiver's error, an API gateway's {"message": "timed out"} too, and gives it the HTTP status's code.
func namesCode(body []byte) bool {
	var e struct{ Code connect.Code }
	return json.Unmarshal(body, &e) == nil && e.Code != 0
}
