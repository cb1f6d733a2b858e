package guard

import (
	"sync"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
)

// courierWindow is how many reports of each worth are on their way at once.
const courierWindow = 256

// deliver hands the ledger a request that no caller waits for.
func (g *Guard) deliver(item *pb.BatchItem) {
	r := report{item: item, worth: worthNote}
	if item.GetAttach().GetCall() != nil {
		// A verdict on the parent depends on what became of its calls.
		r.worth = worthOutcome
	}
	g.backlog.add(r)
}

// courier is the one loop that delivers the backlog. While the ledger is away,
// it tries only one report of each worth, after a pause that grows to a second.
func (g *Guard) courier() {
	window, failures := courierWindow, uint32(0)
	for g.life.Err() == nil {
		reports := g.backlog.take(window)
		if len(reports) == 0 {
			select {
			case <-g.backlog.added:
			case <-g.life.Done():
			}
			continue
		}
		left, err := g.tryAll(reports)
		if window = 1; left < len(reports) {
			window, failures = courierWindow, 0
		}
		if left > 0 {
			link.BackOff(g.life, failures, err)
			failures++
		}
	}
}

// tryAll sends each report once. It returns how many went back into the backlog, and why the last did.
func (g *Guard) tryAll(reports []report) (left int, cause error) {
	results, errs := make([]*pb.BatchResult, len(reports)), make([]error, len(reports))
	var sends sync.WaitGroup
	for i, r := range reports {
		sends.Go(func() { results[i], errs[i] = g.link.Try(g.life, r.item) })
	}
	sends.Wait()
	for i, r := range reports {
		switch err := errs[i]; {
		case link.Mendable(err):
			g.backlog.putBack(r)
			left, cause = left+1, err
			continue
		case err != nil && r.worth >= worthResult:
			g.logLost("the ledger refused a report", r, "error", err)
		}
		if r.delivered != nil {
			r.delivered(answerOf(results[i]))
		}
		g.backlog.done(r)
	}
	return left, cause
}

// shed counts and logs what a full backlog gave up.
func (g *Guard) shed(r report) {
	if m := g.config.Metrics; m != nil {
		m.shed.WithLabelValues(g.Service(), r.worth.String()).Inc()
	}
	if r.worth == worthOutcome {
		g.logLost("an outcome was dropped, as too many reports wait for the ledger", r)
		return
	}
	g.shedLog[r.worth].Do(func() {
		g.config.Logger.Warn("too many reports wait for the ledger, so some are dropped", "kind", r.worth.String())
	})
}

// abandonBacklog logs the outcomes that a closed Guard never delivered.
func (g *Guard) abandonBacklog() {
	for reports := g.backlog.take(courierWindow); len(reports) > 0; reports = g.backlog.take(courierWindow) {
		for _, r := range reports {
			if g.backlog.done(r); r.worth >= worthResult {
				g.logLost("the client closed before the ledger took a report", r)
			}
		}
	}
}

// logLost writes what a person needs to settle the operation by hand.
func (g *Guard) logLost(message string, r report, attrs ...any) {
	key := r.item.GetAttach().GetKey()
	if req := r.item.GetComplete(); req != nil {
		key, attrs = req.GetKey(), append(attrs, "outcome", FormatOutcome(req.GetOutcome()))
	}
	g.config.Logger.Error(message, append([]any{"step", key.GetStep(), "id", key.GetId()}, attrs...)...)
}
