package httpguard

import (
	"bufio"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/client/spool"
	"github.com/retryledger/retryledger/internal/protocol"
)

// recorder holds one run's reply until the ledger has its outcome.
type recorder struct {
	client http.ResponseWriter
	// header is the handler's map. sent is its state at WriteHeader; what changes later is a trailer.
	header, sent http.Header
	status       int
	body         spool.Spool
	// broken means that the handler did not finish its reply.
	broken bool
	// ret is how the run ended.
	ret guard.Return
}

func newRecorder(client http.ResponseWriter) *recorder {
	return &recorder{client: client, header: client.Header().Clone()}
}

func (rec *recorder) Header() http.Header { return rec.header }

func (rec *recorder) WriteHeader(status int) {
	if status < 100 || status > 999 {
		panic(fmt.Sprintf("invalid WriteHeader code %d", status))
	}
	if rec.status == 0 && finalStatus(status) {
		rec.status, rec.sent = status, rec.header.Clone()
	}
}

func finalStatus(status int) bool { return status >= 200 || status == http.StatusSwitchingProtocols }

func (rec *recorder) Write(p []byte) (int, error) {
	rec.WriteHeader(http.StatusOK)
	if !rec.hasBody() {
		return 0, http.ErrBodyNotAllowed
	}
	// A reply that cannot be held is no reason to stop the work, nor to doubt it.
	_, _ = rec.body.Write(p)
	return len(p), nil
}

func (rec *recorder) hasBody() bool {
	return rec.status != http.StatusNoContent && rec.status != http.StatusNotModified
}

func (rec *recorder) Flush() { rec.WriteHeader(http.StatusOK) }

func (rec *recorder) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	return nil, nil, fmt.Errorf("retryledger: a guarded route cannot be hijacked: %w", http.ErrNotSupported)
}

// Unwrap lets an http.ResponseController set deadlines.
func (rec *recorder) Unwrap() http.ResponseWriter { return rec.client }

// run runs the handler and describes its reply.
func (rec *recorder) run(handler http.Handler, r *http.Request) guard.Return {
	// The handler may change its request.
	asked := &http.Request{Host: r.Host, URL: new(*r.URL)}
	rec.serve(handler, r)
	ended := r.Context().Err() != nil
	rec.WriteHeader(http.StatusOK)
	if length, err := strconv.ParseInt(rec.sent.Get("Content-Length"), 10, 64); err == nil && rec.hasBody() && r.Method != http.MethodHead {
		rec.broken = rec.broken || rec.body.Err() == nil && length != rec.body.Len()
	}
	if rec.broken {
		return guard.Return{Evidence: protocol.Evidence{Status: protocol.Disconnected}}
	}
	// What middleware further out has set belongs to this request, and is not stored.
	own := rec.sent.Clone()
	maps.DeleteFunc(own, func(name string, values []string) bool {
		outer, set := rec.client.Header()[name]
		return set && slices.Equal(values, outer)
	})
	// Nothing has left yet, so the outcome counts however late it was set.
	for _, name := range []string{httpwire.OutcomeHeader, httpwire.GuardHeader} {
		own[name] = rec.header.Values(name)
	}
	rec.ret = httpwire.Exchange{Request: asked, Status: rec.status, Header: own, Trailer: trailers(rec.header), Body: &rec.body}.HandlerReturn()
	rec.ret.Silent = ended && defaultStatus(rec.status, own) && httpwire.EmptyBody(own, &rec.body)
	if rec.ret.Silent && rec.ret.Declared == pb.Outcome_OUTCOME_UNSPECIFIED {
		rec.ret.Status = protocol.Timeout
	}
	return rec.ret
}

// defaultStatus reports a status that, with no body, need not be the handler's
// choice. Gin writes a 200 for a handler that wrote nothing, and so does a flush.
func defaultStatus(status int, h http.Header) bool {
	return status == http.StatusOK && !httpwire.Enveloped(h)
}

// trailers are those that a handler has left in its header map, either way that net/http allows.
func trailers(h http.Header) http.Header {
	found := http.Header{}
	for _, name := range httpwire.Elements(h, "Trailer") {
		found[http.CanonicalHeaderKey(name)] = h.Values(name)
	}
	for name, values := range h {
		if name, ok := strings.CutPrefix(name, http.TrailerPrefix); ok {
			found[http.CanonicalHeaderKey(name)] = values
		}
	}
	return found
}

// serve takes an abort, as of a reverse proxy whose upstream hung up, for a broken reply. Other panics go on.
func (rec *recorder) serve(handler http.Handler, r *http.Request) {
	defer func() {
		p := recover()
		if rec.broken = p == any(http.ErrAbortHandler); p != nil && !rec.broken {
			panic(p)
		}
	}()
	handler.ServeHTTP(rec, r)
}

// send gives the client the reply.
func (rec *recorder) send(r *http.Request, c guard.Conclusion) {
	w := rec.client
	switch {
	case rec.broken:
		c.Message = "the reply broke off"
	case rec.ret.Silent && c.Outcome != pb.Outcome_OUTCOME_COMPLETED:
		c.Message = "the handler's time ran out, and it gave no reply"
	case rec.body.Err() != nil:
		c.Reason, c.Message = pb.Reason_REASON_NO_RESULT, "its reply was too large for memory, and no temporary file could hold it"
	default:
		clear(w.Header())
		maps.Copy(w.Header(), rec.sent)
		httpwire.SetOutcome(w.Header(), c.Outcome)
		for name := range rec.header {
			// The server must know of trailers before it picks a framing.
			if strings.HasPrefix(name, http.TrailerPrefix) {
				w.Header()[name] = nil
			}
		}
		status := rec.status
		if !rec.ret.SlashRedirect {
			status = httpwire.ShownStatus(c.Shown(), status)
		}
		w.WriteHeader(status)
		// A client that has left can ask again.
		_ = spool.Copy(w, rec.body.Reader())
		// The server takes the trailers from among these.
		httpwire.DeleteOutcome(rec.header)
		maps.Copy(w.Header(), rec.header)
		return
	}
	httpwire.ProblemOf(c).Write(w, r)
}

func (rec *recorder) discard() {
	if rec != nil {
		rec.body.Close()
	}
}
