package ledger

import (
	"bytes"
	"cmp"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/backoff"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

// observedEndDelay is how late the end of an observed attempt may be logged:
// the guard reports it in the background, so it can race the next send.
const observedEndDelay = time.Second

// The groups of kinds, which the API numbers by hundreds.
const (
	groupRetries = iota + 1
	groupLogs
	groupThread
	groupTolerated
)

func groupOf(kind pb.AuditKind) int { return int(kind) / 100 }

// auditKind is the kind of the same name. A finding that only a newer release
// can name must not be ignored, so it counts as a broken log.
func auditKind(f *pb.Finding) pb.AuditKind {
	return cmp.Or(enum.Named[pb.AuditKind](enum.Name(f.Kind)), pb.AuditKind_AUDIT_KIND_BROKEN_LOG)
}

// event is one thing that a review found, and the layer that it blames.
type event struct {
	kind  pb.AuditKind
	layer string
}

// review reads one operation's log. It looks for breaches itself, besides counting the
// findings, because the rules that wrote those are among the things being checked.
type review struct {
	op        *pb.Operation
	agreement *pb.Agreement
	now       time.Time

	// events holds each kind at most once for a layer.
	events     []event
	deliveries uint64
	timedOut   bool
	// troubled means that an attempt ended with no reply, or with a status in retry_on.
	troubled bool
}

// AuditFinds reports whether an audit finds this kind in the log of a stored operation.
func AuditFinds(kind pb.AuditKind, op *pb.Operation, a *pb.Agreement, now time.Time) bool {
	r := review{op: op, agreement: a, now: now}
	r.run()
	return r.found(kind)
}

func (r *review) found(kind pb.AuditKind) bool {
	return slices.ContainsFunc(r.events, func(e event) bool { return e.kind == kind })
}

func (r *review) run() {
	for _, f := range r.op.Findings {
		r.note(auditKind(f), f.Layer)
		if f.Kind == pb.FindingKind_FINDING_KIND_UNGUARDED_RECEIVER {
			// No guard counted the request, but its reply shows that it arrived.
			r.deliveries += uint64(f.Count)
		}
	}
	r.checkNumbers()
	r.checkOverlap()
	r.checkEffects()
	if protocol.Observed(r.agreement) {
		r.checkReruns()
	}
	if !protocol.FromAnyone(r.agreement) {
		r.checkOwner()
		r.checkLimits()
	}
	for _, attempt := range r.op.Attempts {
		r.checkPayload(attempt)
		r.checkEnd(attempt)
		r.deliveries += uint64(attempt.Arrivals)
	}
}

func (r *review) note(kind pb.AuditKind, layer string) {
	if e := (event{kind, layer}); !slices.Contains(r.events, e) {
		r.events = append(r.events, e)
	}
}

// noteUnlessLogged notes a kind unless the record has a finding of it, which names the layer more exactly.
func (r *review) noteUnlessLogged(kind pb.AuditKind, layer string) {
	if !slices.ContainsFunc(r.op.Findings, func(f *pb.Finding) bool { return auditKind(f) == kind }) {
		r.note(kind, layer)
	}
}

// permitted reports an attempt that was issued a permit. Any other was first seen when it arrived.
func permitted(attempt *pb.Attempt) bool { return attempt.Deadline != nil }

// checkNumbers looks for holes in the log.
func (r *review) checkNumbers() {
	var number uint32
	whole := true
	for _, attempt := range r.op.Attempts {
		whole = whole && attempt.Number == number+attempt.Folded+1 && attempt.Round <= uint32(len(r.op.Rounds)) &&
			attempt.StartedAt != nil && attempt.Fingerprint != nil
		number = attempt.Number
		if attempt.Folded > 0 {
			r.note(pb.AuditKind_AUDIT_KIND_FOLDED_ATTEMPTS, attempt.Layer)
		}
	}
	// The rest of the record shows whether the log's end was cut off.
	whole = whole && r.op.VoidThrough <= number && lastAttempt(r.op).GetRound() == uint32(len(r.op.Rounds)) &&
		(r.op.ReceiverFingerprint == nil || lastClaim(r.op) != nil || len(r.op.Attempts) < int(number)) &&
		(r.op.SenderFingerprint == nil || number > 0)
	if !whole {
		r.note(pb.AuditKind_AUDIT_KIND_BROKEN_LOG, "")
	}
}

func (r *review) checkOverlap() {
	var busy time.Time
	for _, attempt := range r.op.Attempts {
		if attempt.GetStartedAt().AsTime().Before(busy) {
			r.note(pb.AuditKind_AUDIT_KIND_OVERLAP, attempt.Layer)
		}
		busy = latest(busy, r.busyUntil(attempt))
	}
}

// busyUntil is when an attempt stopped standing in the way of the next: when
// its work ended, if it won a claim, and otherwise when its sender stopped waiting.
func (r *review) busyUntil(attempt *pb.Attempt) time.Time {
	c, deadline := attempt.Claim, attempt.GetDeadline().AsTime()
	switch {
	case firstReport(c) != nil && protocol.Observed(r.agreement):
		return observedEnd(c)
	case firstReport(c) != nil && !c.Lapsed:
		return firstReport(c).GetTime().AsTime()
	case c != nil:
		return c.GetLeaseUntil().AsTime()
	case attempt.End == nil && protocol.Observed(r.agreement):
		// In observe mode a sender skips its report if the ledger is slow, so a missing end does not show that it still waited.
		return attempt.GetStartedAt().AsTime()
	case attempt.End == nil:
		return deadline
	case protocol.Observed(r.agreement):
		// Nothing cuts an observed attempt off at its deadline.
		return attempt.End.GetTime().AsTime().Add(-observedEndDelay)
	}
	return earliest(attempt.End.GetTime().AsTime(), deadline)
}

func (r *review) checkEffects() {
	effects := 0
	for attempt, c := range claims(r.op) {
		if !protocol.Applied(c) {
			continue
		}
		// Two runs of a handler with effects: guarded share their calls and their receipt.
		if effects++; effects == 1 || protocol.GuardedEffects(r.agreement) && !c.Denied {
			continue
		}
		kind := pb.AuditKind_AUDIT_KIND_APPLIED_TWICE
		if r.couldRepeat(c) {
			kind = pb.AuditKind_AUDIT_KIND_REPEATED_EFFECT
		}
		r.note(kind, attempt.Layer)
	}
}

// couldRepeat reports whether a claim was granted inside the repeatable window.
func (r *review) couldRepeat(c *pb.Claim) bool {
	at := decision{op: r.op, agreement: r.agreement, now: c.GetGrantedAt().AsTime()}
	return at.withinWindow()
}

// checkOwner allows the sender its first send, and every other only to the owner.
func (r *review) checkOwner() {
	opened := false
	for _, attempt := range r.op.Attempts {
		switch {
		case !permitted(attempt):
			// Observe mode ran a resend, or a request that had no permit.
			if !slices.ContainsFunc(r.op.Findings, explainsArrival) {
				r.note(pb.AuditKind_AUDIT_KIND_NO_PERMIT, attempt.Layer)
			}
		case !opened && attempt.Layer == r.agreement.GetSender():
			opened = true
		case attempt.Layer == r.agreement.GetSender() && (r.replayable(attempt) || roundCutShort(r.op, attempt.Round-1)):
		case attempt.Layer != protocol.Owner(r.agreement):
			r.note(pb.AuditKind_AUDIT_KIND_PASSIVE_RETRY, attempt.Layer)
		}
		if attempt.Arrivals > 1 {
			r.noteUnlessLogged(pb.AuditKind_AUDIT_KIND_UNDECLARED_RETRY, protocol.Anyone)
		}
	}
}

func explainsArrival(f *pb.Finding) bool {
	return f.Kind == pb.FindingKind_FINDING_KIND_NO_PERMIT || f.Kind == pb.FindingKind_FINDING_KIND_UNDECLARED_RETRY
}

// checkLimits counts the attempts of each round. Observe mode logs no rounds,
// so there one starts wherever the cooldown would have allowed it.
func (r *review) checkLimits() {
	var (
		rounds, made uint32
		previous     *pb.Attempt
	)
	for _, attempt := range r.op.Attempts {
		if !permitted(attempt) || r.replayable(attempt) {
			continue
		}
		next := previous == nil || attempt.Round != previous.Round
		if !next && protocol.Observed(r.agreement) && attempt.Folded == 0 {
			cooldown := backoff.Doubled(r.agreement.GetCooldown().AsDuration(), rounds-1, maxDuration)
			next = !attempt.GetStartedAt().AsTime().Before(closedAt(previous).Add(cooldown))
		}
		if next {
			rounds, made = rounds+1, 0
		}
		if next && roundCutShort(r.op, attempt.Round) {
			rounds--
		}
		made, previous = made+attempt.Folded+1, attempt
		if made > r.agreement.GetMaxAttempts() || rounds > r.agreement.GetMaxRounds() {
			r.note(pb.AuditKind_AUDIT_KIND_TOO_MANY_ATTEMPTS, attempt.Layer)
		}
	}
}

// checkPayload compares an attempt with the first request that its own side saw.
func (r *review) checkPayload(attempt *pb.Attempt) {
	first, f := r.op.ReceiverFingerprint, attempt.Fingerprint
	if permitted(attempt) && attempt.Layer == r.agreement.GetSender() {
		first = r.op.SenderFingerprint
	}
	switch {
	case first == nil || f == nil, turnedAway(attempt.Claim, r.agreement):
	case first.KeyId != f.KeyId:
		r.note(pb.AuditKind_AUDIT_KIND_OTHER_KEY, attempt.Layer)
	case protocol.Differs(first, f):
		r.noteUnlessLogged(pb.AuditKind_AUDIT_KIND_PAYLOAD_CHANGED, attempt.Layer)
	case !bytes.Equal(first.WholeDigest, f.WholeDigest):
		r.note(pb.AuditKind_AUDIT_KIND_IGNORED_FIELDS_CHANGED, attempt.Layer)
	}
}

var timeouts = []string{"DEADLINE_EXCEEDED", protocol.Timeout, "408", "504"}

// checkEnd looks at how an attempt ended. A process that dies breaks no rule:
// the send is in the log, and the deadline closes it.
func (r *review) checkEnd(attempt *pb.Attempt) {
	if attempt.Claim.GetLapsed() {
		r.note(pb.AuditKind_AUDIT_KIND_LAPSED_LEASE, protocol.Claimant(r.agreement))
	}
	if end := attempt.End; end != nil {
		r.timedOut = r.timedOut || slices.Contains(timeouts, end.Status)
		r.troubled = r.troubled || retryable(r.agreement, end.Status)
		return
	}
	// A claim that still runs, or has reported, speaks for its attempt.
	silent := attempt.Claim == nil || attempt.Claim.Lapsed && firstReport(attempt.Claim) == nil
	if silent && permitted(attempt) && !r.now.Before(attempt.Deadline.AsTime()) {
		r.timedOut = true
		r.note(pb.AuditKind_AUDIT_KIND_UNWITNESSED_END, attempt.Layer)
	}
}

// counts is what the operation adds to each count.
func (r *review) counts(state pb.State) *pb.AuditCounts {
	c := &pb.AuditCounts{Operations: 1, Attempts: uint64(lastAttempt(r.op).GetNumber()), Deliveries: r.deliveries}
	switch state {
	case pb.State_STATE_COMPLETED:
		c.Completed = 1
	case pb.State_STATE_FAILED:
		c.Failed = 1
	case pb.State_STATE_NOT_APPLIED:
		c.NotApplied = 1
	case pb.State_STATE_UNCERTAIN:
		c.Unresolved = 1
	default:
		c.UnderWay = 1
	}
	if r.timedOut {
		c.TimedOut = 1
	}
	// A retry that applied the work again did harm, and is no recovery.
	twice := r.found(pb.AuditKind_AUDIT_KIND_APPLIED_TWICE)
	if settled(r.op) && !twice && (r.timedOut || r.troubled || r.op.Escalated || c.Attempts > 1) {
		c.Recovered = 1
	}
	if slices.ContainsFunc(r.events, func(e event) bool { return groupOf(e.kind) != groupTolerated }) {
		c.Breached = 1
	}
	return c
}
