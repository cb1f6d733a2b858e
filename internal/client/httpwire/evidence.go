package httpwire

import (
	"cmp"
	"net/http"
	"strconv"
	"strings"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/spool"
	"github.com/retryledger/retryledger/internal/protocol"
)

// Exchange is a request and its reply.
type Exchange struct {
	Request         *http.Request
	Status          int
	Header, Trailer http.Header
	// Body is empty if it was not held.
	Body *spool.Spool
}

// Return describes the reply as a sender sees it.
func (x Exchange) Return() guard.Return {
	ret := guard.Return{
		Evidence: protocol.Evidence{
			Status:        strconv.Itoa(x.Status),
			Declared:      guard.ParseOutcome(x.Header.Values(OutcomeHeader)),
			SlashRedirect: x.slashRedirect(),
		},
		RetryAfter: retryAfter(x.Header, time.Now()),
		NoRetry:    strings.EqualFold(x.Header.Get(RetryHeader), "false"),
	}
	enveloped := x.Status == http.StatusOK && Enveloped(x.Header)
	if enveloped {
		ret.Status, ret.Reason = x.rpcStatus()
	} else if x.Status >= 400 {
		ret.Reason = reasonOf(x.Header, x.Body)
	}
	ret.Reply = func() *pb.Reply {
		body, whole := x.Body.Result()
		if !whole {
			return nil
		}
		reply := Store(x.Status, x.Header, body)
		if enveloped {
			reply.GetHttp().Trailers = StoreHeader(x.Trailer)
		}
		return reply
	}
	return ret
}

// HandlerReturn describes the reply as that of a service's own handler.
func (x Exchange) HandlerReturn() guard.Return {
	ret := x.Return()
	ret.Relays(guard.ParseOutcome(x.Header.Values(GuardHeader)))
	return ret
}

// slashRedirect reports a redirect to the same host and query that only adds or
// removes the path's last slash. Routers answer so before any handler runs.
func (x Exchange) slashRedirect() bool {
	if !protocol.Redirects(strconv.Itoa(x.Status)) {
		return false
	}
	from := x.Request.URL
	to, err := from.Parse(x.Header.Get("Location"))
	if err != nil {
		return false
	}
	sameHost := strings.EqualFold(to.Host, from.Host) || strings.EqualFold(to.Host, cmp.Or(x.Request.Host, from.Host))
	return sameHost && to.RawQuery == from.RawQuery && (to.Path == from.Path+"/" || to.Path+"/" == from.Path)
}
