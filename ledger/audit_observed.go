package ledger

import (
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// This file reads observed operations for what enforcing would have done.

// refusedKinds are the events in which enforcing refuses a request, or holds it back.
var refusedKinds = []pb.AuditKind{
	pb.AuditKind_AUDIT_KIND_PASSIVE_RETRY,
	pb.AuditKind_AUDIT_KIND_UNDECLARED_RETRY,
	pb.AuditKind_AUDIT_KIND_OVERLAP,
	pb.AuditKind_AUDIT_KIND_TOO_MANY_ATTEMPTS,
	pb.AuditKind_AUDIT_KIND_PAYLOAD_CHANGED,
	pb.AuditKind_AUDIT_KIND_NO_PERMIT,
	pb.AuditKind_AUDIT_KIND_NO_ID,
	pb.AuditKind_AUDIT_KIND_BAD_ID,
	pb.AuditKind_AUDIT_KIND_BAD_REQUEST,
	pb.AuditKind_AUDIT_KIND_CLIENT_TOO_OLD,
	pb.AuditKind_AUDIT_KIND_LATE_ARRIVAL,
	pb.AuditKind_AUDIT_KIND_RERUN_IN_DOUBT,
	pb.AuditKind_AUDIT_KIND_RERUN_AFTER_REJECTION,
	pb.AuditKind_AUDIT_KIND_DUPLICATE,
}

// forecast counts an observed operation, and why enforcing would have refused its requests.
func (s *stepTally) forecast(r *review) {
	if s.observed == nil {
		s.observed = &pb.AuditForecast{}
	}
	f, refused := s.observed, false
	for _, kind := range refusedKinds {
		if !r.found(kind) {
			continue
		}
		i, found := slices.BinarySearchFunc(f.Refusals, kind, func(e *pb.AuditEntry, k pb.AuditKind) int { return int(e.Kind - k) })
		if !found {
			f.Refusals = slices.Insert(f.Refusals, i, &pb.AuditEntry{Kind: kind})
		}
		countExample(f.Refusals[i], r.op.Key)
		refused = true
	}
	if f.Operations++; refused {
		f.Refused++
	}
}

// rerunsBetween is the unenforced reruns of an operation from before the period that fall in it.
func rerunsBetween(op *pb.Operation, from, to time.Time) []event {
	var events []event
	for _, f := range op.Findings {
		if f.Kind == pb.FindingKind_FINDING_KIND_UNENFORCED_RERUN && f.GetFirstAt().AsTime().Before(to) && !f.GetLastAt().AsTime().Before(from) {
			events = append(events, event{auditKind(f), f.Layer})
		}
	}
	return events
}

// observedEnd is a time up to which an observed claim's work surely ran. Its report
// comes after the reply has left, and so often after the caller's next request.
func observedEnd(c *pb.Claim) time.Time {
	r := firstReport(c)
	if r.Elapsed == nil {
		return r.GetTime().AsTime().Add(-observedEndDelay)
	}
	return earliest(r.GetTime().AsTime(), c.GetGrantedAt().AsTime().Add(capped(r.Elapsed)))
}

// endedBefore reports whether work that matches was over when an attempt started.
func (r *review) endedBefore(attempt *pb.Attempt, match func(*pb.Claim) bool) bool {
	for earlier, c := range claims(r.op) {
		if earlier.Number < attempt.Number && match(c) && !attempt.GetStartedAt().AsTime().Before(r.busyUntil(earlier)) {
			return true
		}
	}
	return false
}

// replayable reports an observed attempt that enforcing would have answered with the stored outcome.
func (r *review) replayable(attempt *pb.Attempt) bool {
	return protocol.Observed(r.agreement) && r.endedBefore(attempt, func(c *pb.Claim) bool { return protocol.Applied(c) || rejected(c) })
}

// checkReruns looks for runs that enforcing would not have let happen, although no other was under way.
func (r *review) checkReruns() {
	for attempt, c := range claims(r.op) {
		switch {
		case r.endedBefore(attempt, protocol.Applied):
		case r.endedBefore(attempt, rejected):
			if protocol.Applied(c) {
				r.note(pb.AuditKind_AUDIT_KIND_RERUN_AFTER_REJECTION, attempt.Layer)
			}
		case !r.couldRepeat(c) && r.endedBefore(attempt, protocol.InDoubt):
			r.note(pb.AuditKind_AUDIT_KIND_RERUN_IN_DOUBT, attempt.Layer)
		}
	}
}
