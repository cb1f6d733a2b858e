package ledger

import (
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/duration"
	"github.com/retryledger/retryledger/registry"
)

// Bounds on what an audit keeps for one step.
const (
	maxExamples = 3
	// maxLayers is for each kind. Callers choose the names, so they could be countless.
	maxLayers = 16
	// manyDeliveries and more are counted together.
	manyDeliveries = 5
)

// Audit checks the operations of a period against their agreements. It takes
// them one at a time, oldest first, and keeps none: its memory grows with the number
// of steps, revisions and days, and by a few bytes for each unanswered operation. It is not safe for concurrent use.
type Audit struct {
	from, to, now time.Time

	steps      map[string]*stepTally
	threads    map[string]*threadTally
	days       map[int64]*pb.AuditCounts
	unreadable uint64
	search     suspectSearch
}

// stepTally is what is known of one step so far.
type stepTally struct {
	revisions []*revisionTally
	entries   map[pb.AuditKind][]*pb.AuditEntry
	counts    pb.AuditCounts
	// byDeliveries counts the operations with each number of deliveries.
	byDeliveries [manyDeliveries + 1]uint64
	// observed is nil until an operation is.
	observed *pb.AuditForecast

	suspects pb.AuditSuspects
	// unansweredBases says, for each basis, until when an operation that has it was unanswered.
	unansweredBases map[string]int64

	earlierUnresolved uint64
	oldest            *pb.OperationKey
	oldestSince       time.Time
}

type revisionTally struct {
	agreement *pb.Agreement
	// ran holds the operations that began under the revision.
	ran pb.AuditEntry
	// posted means that the thread has its post, and named that the post names the owner.
	posted, named bool
}

// NewAudit starts an audit of the operations that began at from or later, and
// before to. revisions holds every revision of each step to audit, with each
// step's in order. now is the store's time.
func NewAudit(revisions []*pb.Agreement, from, to, now time.Time) *Audit {
	audit := &Audit{
		from: from, to: to, now: now,
		steps:   map[string]*stepTally{},
		threads: map[string]*threadTally{},
		days:    map[int64]*pb.AuditCounts{},
	}
	for _, a := range revisions {
		step := audit.steps[a.GetStep()]
		if step == nil {
			step = &stepTally{entries: map[pb.AuditKind][]*pb.AuditEntry{}, unansweredBases: map[string]int64{}}
			audit.steps[a.GetStep()] = step
			audit.threads[registry.Workflow(a.GetStep())] = &threadTally{}
		}
		step.revisions = append(step.revisions, &revisionTally{agreement: a})
	}
	return audit
}

func (au *Audit) revision(step string, number uint32) *revisionTally {
	if s := au.steps[step]; s != nil && number > 0 && number <= uint32(len(s.revisions)) {
		return s.revisions[number-1]
	}
	return nil
}

// Add takes a stored operation, or nil for a row that cannot be read. An operation
// from before the period matters only if it is uncertain, has an unenforced rerun
// or began since [Audit.Lookback], and a later one not at all.
func (au *Audit) Add(op *pb.Operation) { au.add(op) }

// AddMisfiled is [Audit.Add] for an operation that was stored under another's key.
func (au *Audit) AddMisfiled(op *pb.Operation) { au.add(op, pb.AuditKind_AUDIT_KIND_ID_MISMATCH) }

// add reviews op, and counts with it the breaches that its own log cannot show.
func (au *Audit) add(op *pb.Operation, breaches ...pb.AuditKind) {
	began := op.GetCreatedAt().AsTime()
	revision := au.revision(op.GetKey().GetStep(), op.GetRevision())
	switch {
	case !began.Before(au.to):
		return
	case revision == nil || op.GetMinReader() > format:
		au.unreadable++
		return
	}
	step := au.steps[op.Key.Step]
	au.addStarts(step, op, revision.agreement)
	state, since := stateAt(op, au.now)
	waits := state == pb.State_STATE_UNCERTAIN && !protocol.Observed(revision.agreement)
	if waits && (step.oldest == nil || since.Before(step.oldestSince)) {
		step.oldest, step.oldestSince = op.Key, since
	}
	if began.Before(au.from) {
		if waits {
			step.earlierUnresolved++
		}
		step.count(rerunsBetween(op, au.from, au.to), op.Key)
		return
	}

	r := review{op: op, agreement: revision.agreement, now: au.now}
	r.run()
	for _, kind := range breaches {
		r.note(kind, "")
	}
	step.count(r.events, op.Key)
	if protocol.Observed(revision.agreement) {
		step.forecast(&r)
	}
	countExample(&revision.ran, op.Key)
	step.byDeliveries[min(r.deliveries, manyDeliveries)]++

	day := began.Truncate(duration.Day).Unix()
	if au.days[day] == nil {
		au.days[day] = &pb.AuditCounts{}
	}
	counts := r.counts(state)
	addCounts(&step.counts, counts)
	addCounts(au.days[day], counts)
}

// stateAt is the state that a reader sees at now, and since when.
func stateAt(op *pb.Operation, now time.Time) (pb.State, time.Time) {
	if op.State == pb.State_STATE_PROCESSING {
		var lease time.Time
		for _, c := range claims(op) {
			if running(c) {
				lease = latest(lease, c.GetLeaseUntil().AsTime())
			}
		}
		if !lease.IsZero() && !now.Before(lease) {
			return pb.State_STATE_UNCERTAIN, lease
		}
	}
	return op.State, op.GetStateSince().AsTime()
}

// count adds an operation to the entry of each of its events, once.
func (s *stepTally) count(events []event, key *pb.OperationKey) {
	var counted []*pb.AuditEntry
	for _, e := range events {
		if entry := s.entry(e); !slices.Contains(counted, entry) {
			counted = append(counted, entry)
			countExample(entry, key)
		}
	}
}

func (s *stepTally) entry(e event) *pb.AuditEntry {
	entries := s.entries[e.kind]
	same := func(entry *pb.AuditEntry) bool { return entry.Layer == e.layer }
	if len(entries) >= maxLayers && !slices.ContainsFunc(entries, same) {
		e.layer = protocol.Anyone
	}
	if i := slices.IndexFunc(entries, same); i >= 0 {
		return entries[i]
	}
	s.entries[e.kind] = append(entries, &pb.AuditEntry{Kind: e.kind, Layer: e.layer})
	return last(s.entries[e.kind])
}

func countExample(entry *pb.AuditEntry, key *pb.OperationKey) {
	entry.Operations++
	if len(entry.Examples) < maxExamples {
		entry.Examples = append(entry.Examples, key)
	}
}

func addCounts(sum, c *pb.AuditCounts) {
	sum.Operations += c.Operations
	sum.Completed += c.Completed
	sum.Failed += c.Failed
	sum.NotApplied += c.NotApplied
	sum.Unresolved += c.Unresolved
	sum.UnderWay += c.UnderWay
	sum.Recovered += c.Recovered
	sum.TimedOut += c.TimedOut
	sum.Breached += c.Breached
	sum.Attempts += c.Attempts
	sum.Deliveries += c.Deliveries
}
