package httpguard

import (
	"cmp"
	"context"
	"net/http"
	"net/url"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/client/spool"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/sdk"
)

// OutcomeOf says how a call through a [Transport] ended, given what the client
// returned. Unlike the status, it can tell a 503 that applied nothing from one
// that may have. [sdk.Reason] says why an error was returned.
//
// A response that no Transport guarded is Completed or Failed if it says so,
// Completed if it is a 2xx that says nothing, and otherwise Uncertain.
func OutcomeOf(resp *http.Response, err error) sdk.Outcome {
	if err != nil {
		return sdk.OutcomeOf(err)
	}
	if resp == nil {
		return sdk.Uncertain
	}
	c, guarded := conclusionOf(resp)
	if !guarded {
		// Only the ledger may say "not applied": a reply speaks of one arrival.
		e := evidenceOf(resp, nil)
		e.Source = protocol.Path
		if c.Outcome = e.Proves(nil); !c.Settled() {
			return sdk.Uncertain
		}
	}
	return sdk.OutcomeOf(&guard.Error{Outcome: c.Outcome})
}

// evidenceOf is what an exchange shows before its body is read.
func evidenceOf(resp *http.Response, err error) protocol.Evidence {
	if err != nil {
		return protocol.Evidence{Status: protocol.Disconnected}
	}
	request := cmp.Or(resp.Request, &http.Request{URL: &url.URL{}})
	return httpwire.Exchange{Request: request, Status: resp.StatusCode, Header: resp.Header, Trailer: resp.Trailer, Body: new(spool.Spool)}.Return().Evidence
}

// SetOutcome lets a guarded handler say what its reply means, in place of what
// the status would imply. NotApplied releases the claim, so that the request may
// run again: say it only if the handler changed nothing. It sets the
// Retryledger-Outcome header, as a service in another language would.
func SetOutcome(w http.ResponseWriter, outcome sdk.Outcome) {
	httpwire.DeleteOutcome(w.Header())
	w.Header().Set(httpwire.OutcomeHeader, guard.FormatOutcome(protoOutcome(outcome)))
}

// protoOutcome is an outcome as the guard knows it.
func protoOutcome(outcome sdk.Outcome) pb.Outcome {
	return guard.ParseOutcome([]string{strings.ReplaceAll(outcome.String(), " ", "_")})
}

type conclusionKey struct{ of *http.Request }

// concluded is how a response's call ended.
type concluded struct {
	guard.Conclusion
	observed bool
	// again means that the reply sends the request to its other spelling, with nothing applied.
	again bool
}

// conclude makes resp remember how its call ended, where no header can forge it.
func conclude(resp *http.Response, req *http.Request, c concluded) {
	c.Reply = nil
	// The key is the new request, so that a later one that reuses its context inherits nothing.
	marked := new(http.Request)
	*marked = *req.WithContext(context.WithValue(req.Context(), conclusionKey{marked}, c))
	resp.Request = marked
}

func conclusionOf(resp *http.Response) (c concluded, guarded bool) {
	if resp != nil && resp.Request != nil {
		c, guarded = resp.Request.Context().Value(conclusionKey{resp.Request}).(concluded)
	}
	return c, guarded
}
