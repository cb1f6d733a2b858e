// Package guard holds the one send loop and the one claim loop that every
// transport shares. A transport describes a call or an arrival, does the
// sending or runs the handler when told to, and renders the [Conclusion].
package guard

import (
	"context"
	"crypto/rand"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/keyring"
)

const (
	// grace is how long a caller whose context has ended is kept, to seal its operation.
	grace = time.Second
	// drainTime is how long Close waits for the backlog.
	drainTime = 2 * time.Second
)

// Config is what a Guard needs besides its link.
type Config struct {
	Service  string
	Instance string
	// Scope names the tenant of a call or an arrival. It may be nil.
	Scope   func(context.Context) (string, error)
	Keys    *keyring.Ring
	Logger  *slog.Logger
	Metrics *Metrics
}

// Guard acts for one service. It has no exported field, so that sdk.Client can
// be declared as a Guard without showing its methods.
type Guard struct {
	config Config
	link   *link.Link

	// verifiers maps a step to its *verifier.
	verifiers sync.Map
	// receipts maps a step to its Receipts.
	receipts sync.Map
	// skipUntil is when observe mode next tries a ledger that failed it, in Unix nanoseconds.
	skipUntil atomic.Int64
	// unboundLog paces the warnings of keyed requests that fit no step.
	unboundLog rate.Sometimes
	stopwatch  stopwatch
	// faults is nil outside users' tests.
	faults Faults

	life    context.Context
	stop    context.CancelFunc
	loops   sync.WaitGroup
	backlog *backlog
	// shedLog paces the warnings of each kind of report that the backlog drops.
	shedLog [worths]rate.Sometimes
}

// New returns a Guard, which owns the link from then on.
func New(l *link.Link, config Config) *Guard {
	g := &Guard{config: config, link: l}
	g.unboundLog.First, g.unboundLog.Interval = 5, time.Minute
	g.stopwatch.running = map[[16]byte]*runs{}
	g.life, g.stop = context.WithCancel(context.Background())
	for w := range g.shedLog {
		g.shedLog[w].Interval = time.Minute
	}
	resized := func(int) {}
	if m := config.Metrics; m != nil {
		held := m.backlog.WithLabelValues(config.Service)
		resized = func(by int) { held.Add(float64(by)) }
	}
	g.backlog = newBacklog(maxBacklog, g.shed, resized)
	g.loops.Go(g.courier)
	g.verifyGuardedEffects()
	return g
}

// Close gives late reports a moment to arrive, then ends all the Guard's work.
func (g *Guard) Close() error {
	if g.life.Err() != nil {
		return nil
	}
	drained, cancel := context.WithTimeout(g.life, drainTime)
	defer cancel()
	g.backlog.drain(drained)
	g.stop()
	g.loops.Wait()
	g.abandonBacklog()
	return g.link.Close()
}

// Service is the name that the Guard acts under.
func (g *Guard) Service() string { return g.config.Service }

// Steps is what the Guard knows of the agreements now.
func (g *Guard) Steps() *link.Steps { return g.link.Steps() }

// Refresh catches up with the ledger's agreements.
func (g *Guard) Refresh(ctx context.Context) error { return g.link.Refresh(ctx) }

// Ready returns an error while the ledger refuses this service's token.
func (g *Guard) Ready() error {
	if err := g.link.Refused(); err != nil {
		return failure(nil, err).Err()
	}
	return nil
}

// CheckAccess asks the ledger once whether it lets the Guard act as its service.
func (g *Guard) CheckAccess(ctx context.Context) error { return g.link.CheckAccess(ctx) }

// barred refuses a request on step a before the ledger is asked. An enforced step that is known only
// from a file is never acted on: the ledger's version might name the request's operation otherwise.
func (g *Guard) barred(a *pb.Agreement) (refusal Conclusion, barred bool) {
	onlyInFile := a != nil && !protocol.Registered(a)
	if !onlyInFile && !protocol.Observed(a) {
		return Conclusion{}, false
	}
	switch err := g.link.Refused(); {
	case err != nil:
		return failure(nil, err), true
	case protocol.Observed(a):
		return Conclusion{}, false
	}
	if steps := g.Steps(); steps.Loaded() && !protocol.Registered(steps.Current(a.GetStep())) {
		return Refusal(pb.Reason_REASON_UNKNOWN_STEP, "step %s is in this service's agreement file, but not in the ledger: register it with `retryledger apply`", a.GetStep()), true
	}
	refusal = Refusal(pb.Reason_REASON_LEDGER_UNAVAILABLE, "step %s is enforced, and the ledger has not answered since this service started", a.GetStep())
	refusal.RetryAfter = time.Second
	return refusal, true
}

// Step is a step's current agreement, after one refresh if it is not known.
func (g *Guard) Step(ctx context.Context, step string) (*pb.Agreement, error) {
	if a := g.Steps().Current(step); a != nil {
		return a, nil
	}
	if err := g.Refresh(ctx); err != nil {
		return nil, failure(&pb.OperationKey{Step: step}, err).Err()
	}
	if a := g.Steps().Current(step); a != nil {
		return a, nil
	}
	return nil, Refusal(pb.Reason_REASON_UNKNOWN_STEP, "no step %.130q is registered", step).Err()
}

func newToken() []byte {
	token := make([]byte, 12)
	rand.Read(token)
	return token
}

// AgreementOf is the agreement that op began under.
func (g *Guard) AgreementOf(ctx context.Context, op *pb.Operation) (*pb.Agreement, error) {
	step, revision := op.GetKey().GetStep(), op.GetRevision()
	if g.Steps().Revision(step, revision) == nil {
		if err := g.Refresh(ctx); err != nil {
			return nil, err
		}
	}
	if a := g.Steps().Revision(step, revision); a != nil {
		return a, nil
	}
	return nil, fmt.Errorf("revision %d of step %s is not known", revision, step)
}
