package httpguard

import (
	"bufio"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/internal/httpwire"
)

// recorder holds one run's reply until the ledger has its outcome.
type recorder struct {
	client http.ResponseWriter
	// header is the handler's map. sent is its state at WriteHeader; what changes later is a trailer.
	header, sent http.Header
	status       int
	body         httpwire.Spool
	// broken means that the handler did not finish its reply.
	broken bool
}

func newRecorder(client http.ResponseWriter) *recorder {
	return &recorder{client: client, header: client.Header().Clone()}
}

func (rec *recorder) Header() http.Header { return rec.header }

func (rec *recorder) WriteHeader(status int) {
	if status < 100 || status > 999 {
		panic(fmt.Sprintf("invalid WriteHeader code %d", status))
	}
	if rec.status == 0 && final(status) {
		rec.status, rec.sent = status, rec.header.Clone()
	}
}

func final(status int) bool { return status >= 200 || status == http.StatusSwitchingProtocols }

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
	rec.serve(handler, r)
	rec.WriteHeader(http.StatusOK)
	if length, err := strconv.ParseInt(rec.sent.Get("Content-Length"), 10, 64); err == nil && rec.hasBody() && r.Method != http.MethodHead {
		rec.broken = rec.broken || rec.body.Err() == nil && length != rec.body.Len()
	}
	if rec.broken {
		return guard.Return{Status: guard.Disconnected}
	}
	// What middleware further out has set belongs to this request, and is not stored.
	own := rec.sent.Clone()
	maps.DeleteFunc(own, func(name string, values []string) bool {
		outer, set := rec.client.Header()[name]
		return set && slices.Equal(values, outer)
	})
	// Nothing has left yet, so the outcome counts however late it was set.
	own[httpwire.OutcomeHeader] = rec.header.Values(httpwire.OutcomeHeader)
	return httpwire.ReturnOf(rec.status, own, &rec.body)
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
func (rec *recorder) send(c guard.Conclusion) {
	w := rec.client
	switch {
	case rec.broken:
		c.Message = "the reply broke off"
	case rec.body.Err() != nil:
		c.Reason, c.Message = pb.Reason_REASON_NO_RESULT, "its reply was too large for memory, and no temporary file could hold it"
	default:
		clear(w.Header())
		maps.Copy(w.Header(), rec.sent)
		w.Header().Set(httpwire.OutcomeHeader, guard.FormatOutcome(c.Outcome))
		for name := range rec.header {
			// The server must know of trailers before it picks a framing.
			if strings.HasPrefix(name, http.TrailerPrefix) {
				w.Header()[name] = nil
			}
		}
		w.WriteHeader(rec.status)
		// A client that has left can ask again.
		_, _ = io.Copy(w, rec.body.Reader())
		// The server takes the trailers from among these.
		rec.header.Del(httpwire.OutcomeHeader)
		maps.Copy(w.Header(), rec.header)
		return
	}
	httpwire.ProblemOf(c).Write(w)
}

func (rec *recorder) discard() {
	if rec != nil {
		rec.body.Close()
	}
}

// observer lets a reply leave as it would without the guard, but for its outcome.
type observer struct {
	http.ResponseWriter
	// ret has no status until the reply has one.
	ret guard.Return
}

func observe(handler http.Handler, w http.ResponseWriter, r *http.Request) guard.Return {
	o := &observer{ResponseWriter: w}
	handler.ServeHTTP(o, r)
	o.note(http.StatusOK)
	return o.ret
}

func (o *observer) note(status int) {
	if o.ret.Status != "" || !final(status) {
		return
	}
	o.ret = httpwire.ReturnOf(status, o.Header(), new(httpwire.Spool))
	o.ret.Reply = nil
	c := guard.Conclusion{Outcome: o.ret.Declared}
	switch {
	case c.Outcome == pb.Outcome_OUTCOME_UNSPECIFIED && o.ret.Class == guard.Success:
		c.Outcome = pb.Outcome_OUTCOME_COMPLETED
	case !c.Settled():
		c.Outcome = pb.Outcome_OUTCOME_UNCERTAIN
	}
	o.Header().Set(httpwire.OutcomeHeader, guard.FormatOutcome(c.Outcome))
}

func (o *observer) WriteHeader(status int) {
	o.note(status)
	o.ResponseWriter.WriteHeader(status)
}

func (o *observer) Write(p []byte) (int, error) {
	o.note(http.StatusOK)
	return o.ResponseWriter.Write(p)
}

func (o *observer) Flush() { _ = o.FlushError() }

func (o *observer) FlushError() error {
	o.note(http.StatusOK)
	return http.NewResponseController(o.ResponseWriter).Flush()
}

func (o *observer) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, rw, err := http.NewResponseController(o.ResponseWriter).Hijack()
	if err == nil && o.ret.Status == "" {
		o.ret.Status = strconv.Itoa(http.StatusSwitchingProtocols)
	}
	return conn, rw, err
}

func (o *observer) Unwrap() http.ResponseWriter { return o.ResponseWriter }
