package httpguard

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/client/spool"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// attempts sends one call's request, as often as the guard says.
type attempts struct {
	*transport
	req  *http.Request
	body *spool.Spool

	// The latest attempt: resp is nil if it got no whole reply.
	last     guard.Return
	resp     *http.Response
	held     *spool.Spool
	observed bool
}

func (a *attempts) send(ctx context.Context, ticket guard.Ticket) guard.Return {
	a.discard()
	if a.last.SlashRedirect {
		a.req = withOtherSlash(a.req)
	}
	out := a.req.Clone(ctx)
	if out.Header == nil {
		out.Header = http.Header{}
	}
	out.Body = httpwire.BodyOf(a.body)
	label(out.Header, ticket)
	var err error
	if a.held, a.observed = new(spool.Spool), ticket.Observed; a.observed {
		err = a.pass(out, ticket)
	} else {
		err = a.exchange(out, ticket)
	}
	if err != nil {
		a.last = noReply(ctx, err)
	} else {
		a.last = a.describe(ticket)
	}
	return a.last
}

// withOtherSlash is req with its path's last slash added or removed.
func withOtherSlash(req *http.Request) *http.Request {
	req = req.Clone(req.Context())
	for _, path := range []*string{&req.URL.Path, &req.URL.RawPath} {
		if trimmed, had := strings.CutSuffix(*path, "/"); had {
			*path = trimmed
		} else if *path != "" {
			*path += "/"
		}
	}
	return req
}

// label puts the ticket in a request's headers.
func label(h http.Header, ticket guard.Ticket) {
	for name, value := range map[string]string{httpwire.PermitHeader: ticket.Permit, httpwire.ScopeHeader: ticket.Scope} {
		if httpwire.Delete(h, name); value != "" {
			h.Set(name, value)
		}
	}
	for _, name := range ticket.KeyHeaders {
		httpwire.Delete(h, name)
		// In canonical form, Idempotency-Key would invite net/http to resend even an observed request.
		if h[name] = []string{ticket.Key}; name == guard.IDHeader {
			h[name][0] = httpwire.FormatKey(ticket.Key)
		}
	}
}

// exchange sends once, and reads the reply to its end while the attempt's context lasts.
func (a *attempts) exchange(out *http.Request, ticket guard.Ticket) error {
	ctx, cancel := context.WithCancel(out.Context())
	defer cancel()
	out.ContentLength, out.GetBody = a.body.Len(), httpwire.Rewinder(a.body)
	if len(out.Trailer) > 0 && a.body.Len() > 0 {
		out.ContentLength = -1
	}
	if !ticket.AsIs {
		httpwire.AskStorable(out.Header)
	}
	resp, err := httpwire.SendOnce(a.base, out.WithContext(ctx), ticket.IDHeader)
	if err != nil {
		return err
	}
	if resp.Body == nil {
		// http.Client forgives a transport this, and so must we.
		resp.Body = http.NoBody
	}
	if resp.Header == nil {
		resp.Header = http.Header{}
	}
	defer resp.Body.Close()
	if resp.StatusCode == http.StatusSwitchingProtocols {
		return errors.New("a guarded request cannot switch protocols")
	}
	if err := spool.Copy(a.held, resp.Body); err != nil {
		a.held.Close()
		return err
	}
	resp.Body, a.resp = a.held.Body(), resp
	return nil
}

// pass sends as the caller would have, and leaves the reply to stream, unless its outcome is read from its start.
func (a *attempts) pass(out *http.Request, ticket guard.Ticket) error {
	if a.body.Len() > 0 {
		// The request may still be leaving when the call returns, so base closes it.
		out.Body = a.body.Body()
	}
	resp, err := a.base.RoundTrip(out) //nolint:bodyclose // The body goes to the caller.
	if err != nil {
		return err
	}
	a.resp = resp
	if ticket.External && a.readOutcome != nil && resp.StatusCode != http.StatusSwitchingProtocols {
		// The caller meets any error again when it reads on.
		_ = a.held.Keep(resp.Body, resp.ContentLength, ident.MaxResult)
		resp.Body = reread{io.MultiReader(a.held.Reader(), resp.Body), a.held, resp.Body}
	}
	return nil
}

func noReply(ctx context.Context, err error) guard.Return {
	ret := guard.Return{Err: err}
	ret.Status, ret.Unsent = protocol.Disconnected, errors.As(err, new(httpwire.UnsentError))
	if errors.Is(ctx.Err(), context.DeadlineExceeded) {
		ret.Status = protocol.Timeout
	}
	return ret
}

// describe gathers the evidence in the latest reply.
func (a *attempts) describe(ticket guard.Ticket) guard.Return {
	ret := httpwire.Exchange{Request: a.req, Status: a.resp.StatusCode, Header: a.resp.Header, Trailer: a.resp.Trailer, Body: a.held}.Return()
	if ticket.Observed {
		ret.Reply = nil
	}
	if ticket.External && a.readOutcome != nil && ret.Declared == pb.Outcome_OUTCOME_UNSPECIFIED && ret.Reason == pb.Reason_REASON_UNSPECIFIED {
		if outcome, known := a.readOutcome(a.resp, httpwire.PlainBody(a.resp.Header, a.held)); known {
			ret.Declared = protoOutcome(outcome)
		}
	}
	return ret
}

// result is what the caller gets for a conclusion.
func (a *attempts) result(c guard.Conclusion) (*http.Response, error) {
	switch {
	case c.Live && a.resp != nil:
		return a.shown(c), nil
	case c.Live && a.observed:
		return nil, a.last.Err
	case c.Live:
		return nil, c.Wrap(a.last.Err)
	case a.resp != nil && a.resp.StatusCode >= 400 && a.last.Reason == pb.Reason_REASON_UNSPECIFIED &&
		(c.Reason == pb.Reason_REASON_STOPPED || c.Reason == pb.Reason_REASON_UNCERTAIN):
		// The receiver's own error says more than "stopped" would.
		return a.shown(c), nil
	}
	a.discard()
	if a.render != nil && c.Reply != nil && c.Reply.GetHttp() == nil {
		c.Reply = a.render(a.req, c.Reply)
	}
	if resp := httpwire.Replay(&c, a.req.Header); resp != nil {
		return resp, nil
	}
	return nil, c.Err()
}

// shown is the latest reply, under the status that the step has its application see.
func (a *attempts) shown(c guard.Conclusion) *http.Response {
	if status := httpwire.ShownStatus(c.Shown(), 0); status != 0 && !a.last.SlashRedirect {
		a.resp.StatusCode, a.resp.Status = status, strconv.Itoa(status)+" "+http.StatusText(status)
	}
	return a.resp
}

// end frees all but the reply, which is now the caller's to close.
func (a *attempts) end() {
	if a.held != nil {
		a.held.Yield()
	}
	if !a.observed {
		a.body.Close()
	}
}

func (a *attempts) discard() {
	if a.resp != nil {
		a.resp.Body.Close()
		a.resp = nil
	}
}
