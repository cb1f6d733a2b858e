package proxy

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net/http"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/client/spool"
)

// outbound is the upstream's copy of a client's request.
func (p *GRPC) outbound(r *http.Request) *http.Request {
	out := r.Clone(r.Context())
	out.RequestURI, out.Trailer = "", nil
	out.URL.Scheme, out.URL.Host = p.origin.Scheme, p.origin.Host
	// An upstream that echoes metadata would let the client declare the outcome.
	httpwire.DeleteOutcome(out.Header)
	out.Header.Del(httpwire.ReplayedHeader)
	if _, named := out.Header["User-Agent"]; !named {
		out.Header.Set("User-Agent", "") // This keeps net/http's own out.
	}
	if p.config.Outgoing {
		out.Host = p.origin.Host
		if !credential(p.config.ScopeHeader) {
			out.Header.Del(p.config.ScopeHeader)
		}
	}
	return out
}

// relay passes a call through as it comes, in both directions at once.
func (p *GRPC) relay(w http.ResponseWriter, out *http.Request) {
	// With a body that it cannot rewind, net/http never sends a request twice.
	resp, err := p.upstream.Transport.RoundTrip(out)
	if err != nil {
		statusReply(p.noReply(out, err)).write(w, p.config.ClientTimeout)
		return
	}
	defer resp.Body.Close()
	p.doubtNotApplied(resp.Header)
	writeHeader(w, resp.StatusCode, resp.Header)
	if onlyTrailers(resp) {
		return
	}
	client := flusher{w}
	if _, err = client.Write(nil); err == nil {
		err = spool.Copy(client, resp.Body)
	}
	trailer := resp.Trailer
	if err != nil {
		trailer = http.Header{}
		setStatus(trailer, p.noReply(out, err))
	}
	p.doubtNotApplied(trailer)
	writeTrailer(w, trailer)
}

func onlyTrailers(resp *http.Response) bool { return resp.Header.Get(statusHeader) != "" }

type flusher struct{ w http.ResponseWriter }

func (f flusher) Write(data []byte) (int, error) {
	n, err := f.w.Write(data)
	return n, cmp.Or(err, http.NewResponseController(f.w).Flush())
}

// doubtNotApplied turns an upstream's own "not applied" into "uncertain", as it speaks of one arrival only.
func (p *GRPC) doubtNotApplied(h http.Header) {
	if p.config.Outgoing && guard.ParseOutcome(h.Values(httpwire.OutcomeHeader)) == pb.Outcome_OUTCOME_NOT_APPLIED {
		httpwire.SetOutcome(h, pb.Outcome_OUTCOME_UNCERTAIN)
	}
}

// exchange has the upstream process a unary request at most once. unsent means that it provably did not.
func (p *GRPC) exchange(out *http.Request, body *spool.Spool) (_ reply, unsent bool) {
	ctx, cancel := context.WithCancel(out.Context())
	defer cancel()
	req := out.WithContext(ctx)
	req.Body, req.GetBody = httpwire.BodyOf(body), httpwire.Rewinder(body)
	resp, err := httpwire.SendOnce(p.upstream, req, httpwire.KeyHeader)
	if err != nil {
		return statusReply(p.noReply(out, err)), errors.As(err, new(httpwire.UnsentError))
	}
	defer resp.Body.Close()
	switch {
	case resp.StatusCode != http.StatusOK || grpcFormat(resp.Header) == "":
		code := cmp.Or(httpCodes[resp.StatusCode], codes.Unknown)
		return statusReply(status.Newf(code, "retryledger: the upstream answered with HTTP status %d, and not in gRPC", resp.StatusCode)), false
	case onlyTrailers(resp):
		return reply{trailer: resp.Header}, false
	}
	whole := reply{header: resp.Header, body: new(spool.Spool)}
	if err = spool.Copy(whole.body, resp.Body); whole.body.Err() != nil {
		// A reply that cannot be held is no reason to doubt the work. Its status comes last.
		_, err = io.Copy(io.Discard, resp.Body)
	}
	switch whole.trailer = resp.Trailer; {
	case err != nil:
		whole.dropBody()
		return statusReply(p.noReply(out, err)), false
	case whole.trailer.Get(statusHeader) == "":
		whole.dropBody()
		return statusReply(statusOf(nil)), false
	}
	return whole, false
}

// noReply is the status of a request whose reply did not come, or broke off. The
// error itself names addresses, which are no business of the client's.
func (p *GRPC) noReply(out *http.Request, err error) *status.Status {
	if !errors.Is(out.Context().Err(), context.Canceled) {
		p.config.Logger.Warn("the upstream did not answer", "method", out.URL.Path, "error", err)
	}
	code := codes.Unavailable
	if deadline, limited := out.Context().Deadline(); limited && !time.Now().Before(deadline) {
		code = codes.DeadlineExceeded
	}
	if errors.As(err, new(httpwire.UnsentError)) {
		return status.New(code, "retryledger: the upstream could not be reached")
	}
	return status.New(code, "retryledger: the upstream did not answer, and may have done the work")
}
