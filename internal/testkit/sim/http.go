package sim

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"

	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

// response is an HTTP reply that has been read.
type response struct {
	status int
	header http.Header
	body   []byte
}

func (r *replica) httpSender(to *service) func(context.Context, request) answer {
	base := &http.Transport{DialContext: func(ctx context.Context, _, addr string) (net.Conn, error) { return to.dial(ctx, addr) }}
	r.t.Cleanup(base.CloseIdleConnections)
	client := &http.Client{
		Transport:     httpguard.Transport(r.client, base),
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
	}
	return func(ctx context.Context, req request) answer {
		out, err := http.NewRequestWithContext(httpguard.NewContext(ctx, req.opts...), http.MethodPost,
			"http://"+to.name+to.step.route(req.version), strings.NewReader(fmt.Sprint(req.amount)))
		r.must(err)
		out.Header.Set(callHeader, strconv.Itoa(req.call.number))
		if req.key != "" {
			out.Header.Set(keyHeader, req.key)
		}
		resp, err := client.Do(out)
		a := answer{outcome: httpguard.OutcomeOf(resp, err), reason: sdk.Reason(err), err: err}
		if err != nil {
			return a
		}
		defer resp.Body.Close()
		body, err := io.ReadAll(resp.Body)
		if err != nil {
			return answer{err: err}
		}
		if a.response = (&response{resp.StatusCode, resp.Header, body}); strings.HasPrefix(string(body), receiptPrefix) {
			a.receipt = string(body)
		}
		return a
	}
}

func (s *service) serveHTTP() {
	handlers := map[*replica]http.Handler{}
	for _, r := range s.replicas {
		handlers[r] = http.HandlerFunc(func(w http.ResponseWriter, in *http.Request) {
			req := request{call: s.callNumbered(in.Header.Get(callHeader)), key: in.Header.Get(keyHeader)}
			_, err := fmt.Fscan(in.Body, &req.amount)
			s.must(err)
			_, err = fmt.Sscanf(in.URL.Path, "/v%d/", &req.version)
			s.must(err)
			s.handle(r, in.Context(), req).write(w, in)
		})
		if r.client != nil {
			handlers[r] = httpguard.Middleware(r.client)(handlers[r])
		}
	}
	server := &http.Server{ErrorLog: log.New(io.Discard, "", 0)} //nolint:gosec // Its only clients are the simulation's.
	server.Handler = http.HandlerFunc(func(w http.ResponseWriter, in *http.Request) {
		body, err := io.ReadAll(in.Body)
		if err != nil {
			panic(http.ErrAbortHandler)
		}
		template := in.Clone(in.Context())
		reply, mishap := deliver(in.Context(), s, s.callNumbered(in.Header.Get(callHeader)), func(ctx context.Context, r *replica) *httptest.ResponseRecorder {
			return record(handlers[r], template.Clone(ctx), body)
		})
		switch mishap {
		case delivered:
			maps.Copy(w.Header(), reply.Header())
			w.WriteHeader(reply.Code)
			_, _ = w.Write(reply.Body.Bytes()) // The caller may have left.
		case badGateway:
			w.WriteHeader(http.StatusBadGateway)
		case timedOut:
			w.WriteHeader(oneOf(s.dice(s.name), http.StatusRequestTimeout, http.StatusGatewayTimeout))
		default:
			panic(http.ErrAbortHandler)
		}
	})
	go server.Serve(s.listener) //nolint:errcheck // It ends with Shutdown.
	s.t.Cleanup(func() { s.must(server.Shutdown(context.Background())) })
}

// record keeps a reply, which the path may yet lose.
func record(handler http.Handler, in *http.Request, body []byte) (reply *httptest.ResponseRecorder) {
	var crash error
	defer func() {
		if crash != nil {
			reply.WriteHeader(http.StatusInternalServerError)
		}
	}()
	defer recoverAs(&crash)
	reply, in.Body = httptest.NewRecorder(), io.NopCloser(strings.NewReader(string(body)))
	handler.ServeHTTP(reply, in)
	return reply
}

// write sends the reply as an HTTP handler does.
func (r reply) write(w http.ResponseWriter, in *http.Request) {
	switch a, e := r.relayed, r.ending; {
	case a != nil && a.response != nil:
		maps.Copy(w.Header(), a.response.header)
		w.WriteHeader(a.response.status)
		_, _ = w.Write(a.response.body)
	case a != nil:
		w.WriteHeader(http.StatusBadGateway)
	case e.silent:
	default:
		if e.declared != nil {
			httpguard.SetOutcome(w, *e.declared)
		}
		for name, value := range e.header {
			w.Header().Set(name, strings.ReplaceAll(value, "{path}", in.URL.Path))
		}
		w.WriteHeader(e.status)
		_, _ = io.WriteString(w, cmp.Or(r.receipt, e.name))
	}
}
