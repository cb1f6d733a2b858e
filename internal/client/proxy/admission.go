package proxy

import (
	"cmp"
	"errors"
	"net/http"

	"golang.org/x/sync/semaphore"

	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/protocol"
)

const (
	// DefaultMaxRequests keeps the proxy under 256 MB.
	DefaultMaxRequests = 750

	maxHead = 64 << 10
	// fieldCost is about what a header takes in memory besides its text.
	fieldCost = 100
	// headPerPlace is the cost of headers for which a request or a connection counts once more.
	headPerPlace = 16 << 10
)

var errCrowded = errors.New("the proxy has too many requests under way")

func placesFor(head int64) int64 { return 1 + head/headPerPlace }

func (c Config) maxRequests() int64 { return int64(cmp.Or(c.MaxRequests, DefaultMaxRequests)) }

// admission bounds the requests under way, and those that wait their turn. A request
// waits here before it has taken anything else, so nothing that it holds can be waited for.
type admission struct {
	config           Config
	guard            *guard.Guard
	running, waiting *semaphore.Weighted
}

func newAdmission(config Config, g *guard.Guard) admission {
	return admission{config, g, semaphore.NewWeighted(config.maxRequests()), semaphore.NewWeighted((config.maxRequests() + 1) / 2)}
}

// enter waits for r's turn, and returns the places to leave with, or 0 to refuse it. match finds its bindings.
func (a admission) enter(r *http.Request, match func() []protocol.Binding) (places int64) {
	head := len(r.RequestURI)
	for name, values := range r.Header {
		for _, value := range values {
			head += len(name) + len(value) + fieldCost
		}
	}
	places = min(placesFor(int64(head)), a.config.maxRequests())
	switch {
	case a.running.TryAcquire(places):
		return places
	case a.waiting.TryAcquire(places):
		defer a.waiting.Release(places)
	case !a.observed(match()):
		return 0
	}
	if a.running.Acquire(r.Context(), places) != nil {
		return 0
	}
	return places
}

func (a admission) leave(places int64) { a.running.Release(places) }

func (a admission) observed(bound []protocol.Binding) bool {
	if a.config.Outgoing {
		return protocol.Observed(a.guard.SenderStep(bound, ""))
	}
	return len(bound) > 0 && protocol.Observed(bound[0].Agreement)
}

// refusal says of a sender's call nothing certain, as an earlier one with its ID may have applied.
func (a admission) refusal() guard.Conclusion {
	if a.config.Outgoing {
		return guard.Overloaded(errCrowded)
	}
	return guard.Overloaded(errCrowded).OfArrival()
}
