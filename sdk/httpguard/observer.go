package httpguard

import (
	"bufio"
	"cmp"
	"net"
	"net/http"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/client/spool"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// observer lets a reply leave as it would without the guard, but for its outcome.
type observer struct {
	http.ResponseWriter
	agreement *pb.Agreement
	// run is nil if the request named no operation.
	run *guard.Run
	// exchange has no status until the reply has one.
	exchange httpwire.Exchange
	hasBody  bool
}

func observe(handler http.Handler, w http.ResponseWriter, r *http.Request, a *pb.Agreement) guard.Return {
	o := &observer{ResponseWriter: w, agreement: a, run: guard.RunFrom(r.Context())}
	o.exchange = httpwire.Exchange{Request: &http.Request{Host: r.Host, URL: new(*r.URL)}, Body: new(spool.Spool)}
	defer o.exchange.Body.Close()
	handler.ServeHTTP(o, r)
	o.note(http.StatusOK)
	silent := r.Context().Err() != nil && defaultStatus(o.exchange.Status, o.exchange.Header) && !o.hasBody
	o.exchange.Trailer = trailers(o.Header())
	ret := o.exchange.HandlerReturn()
	if ret.Reply, ret.Silent = nil, silent; silent {
		httpwire.SetOutcome(o.Header(), pb.Outcome_OUTCOME_UNCERTAIN)
	}
	return ret
}

// note takes the reply's status, and adds its outcome as far as that is known before the handler returns.
func (o *observer) note(status int) {
	if o.exchange.Status != 0 || !finalStatus(status) {
		return
	}
	o.exchange.Status, o.exchange.Header = status, o.Header().Clone()
	e := o.exchange.HandlerReturn().Evidence
	// With no run, nothing counts the handler's calls.
	e.Child = o.run == nil
	outcome := cmp.Or(o.run, new(guard.Run)).Proves(o.agreement, e)
	if outcome == pb.Outcome_OUTCOME_NOT_APPLIED {
		// Observing never says that.
		outcome = pb.Outcome_OUTCOME_UNCERTAIN
	}
	httpwire.SetOutcome(o.Header(), outcome)
}

func (o *observer) WriteHeader(status int) {
	o.note(status)
	o.ResponseWriter.WriteHeader(status)
}

func (o *observer) Write(p []byte) (int, error) {
	o.note(http.StatusOK)
	o.hasBody = o.hasBody || len(p) > 0
	if body := o.exchange.Body; httpwire.Enveloped(o.exchange.Header) && body.Len() < ident.MaxResult {
		// Its status comes last. What could be stored is kept for that, and cannot fail.
		_, _ = body.Write(p[:min(int64(len(p)), ident.MaxResult-body.Len())])
	}
	return o.ResponseWriter.Write(p)
}

func (o *observer) Flush() { _ = o.FlushError() }

func (o *observer) FlushError() error {
	o.note(http.StatusOK)
	return http.NewResponseController(o.ResponseWriter).Flush()
}

func (o *observer) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, rw, err := http.NewResponseController(o.ResponseWriter).Hijack()
	if err == nil && o.exchange.Status == 0 {
		o.exchange.Status = http.StatusSwitchingProtocols
	}
	return conn, rw, err
}

func (o *observer) Unwrap() http.ResponseWriter { return o.ResponseWriter }
