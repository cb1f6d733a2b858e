package ledger

import (
	"bytes"
	"crypto/subtle"
	"iter"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/permit"
)

// This file reads a record: what its attempts and claims prove, and what they leave open.

func settled(op *pb.Operation) bool { return protocol.Settled(op.GetState()) }

// nothingApplied goes by the state alone.
func nothingApplied(op *pb.Operation) bool {
	return op.State == pb.State_STATE_PENDING || op.State == pb.State_STATE_NOT_APPLIED
}

func lastAttempt(op *pb.Operation) *pb.Attempt { return last(op.GetAttempts()) }

// claims yields each claim with its attempt, oldest first.
func claims(op *pb.Operation) iter.Seq2[*pb.Attempt, *pb.Claim] {
	return func(yield func(*pb.Attempt, *pb.Claim) bool) {
		for _, attempt := range op.GetAttempts() {
			if attempt.Claim != nil && !yield(attempt, attempt.Claim) {
				return
			}
		}
	}
}

// findClaim returns the newest claim that matches, or nil.
func findClaim(op *pb.Operation, match func(*pb.Claim) bool) *pb.Claim {
	return findClaimed(op, match).GetClaim()
}

func findClaimed(op *pb.Operation, match func(*pb.Claim) bool) *pb.Attempt {
	for _, attempt := range slices.Backward(op.GetAttempts()) {
		if attempt.Claim != nil && match(attempt.Claim) {
			return attempt
		}
	}
	return nil
}

func lastClaim(op *pb.Operation) *pb.Claim {
	return findClaim(op, func(*pb.Claim) bool { return true })
}

func claimedWith(op *pb.Operation, token []byte) *pb.Attempt {
	return findClaimed(op, func(c *pb.Claim) bool { return bytes.Equal(c.Token, token) })
}

// issuedTo returns the attempt whose permit went to this request, or nil.
func issuedTo(op *pb.Operation, service string, token []byte) *pb.Attempt {
	for _, attempt := range op.GetAttempts() {
		if attempt.Layer == service && bytes.Equal(attempt.Token, token) {
			return attempt
		}
	}
	return nil
}

// issuedAttempt returns the attempt that p was issued for, or nil if it never was.
func issuedAttempt(op *pb.Operation, p *permit.Permit) *pb.Attempt {
	if p == nil || len(p.Nonce) == 0 || p.Revision != op.GetRevision() || !ident.SameKey(p.Key, op.GetKey()) {
		return nil
	}
	for _, attempt := range op.GetAttempts() {
		if attempt.Number == p.Attempt && subtle.ConstantTimeCompare(attempt.Nonce, p.Nonce) == 1 {
			return attempt
		}
	}
	return nil
}

// void reports whether the attempt's permit can no longer claim.
func void(op *pb.Operation, attempt *pb.Attempt) bool {
	return attempt.GetNumber() <= op.GetVoidThrough()
}

// cameFromGuard reports whether a success in reply to attempt can have come from the receiver's
// guard. If the guard refused the attempt, a proxy must have resent it to a replica that has none.
func cameFromGuard(op *pb.Operation, attempt *pb.Attempt) bool {
	return attempt.Arrivals > 0 && (settled(op) || attempt.Claim != nil && protocol.InDoubt(attempt.Claim))
}

func running(c *pb.Claim) bool { return protocol.Running(c) }

// firstReport is the report that counts for a claim. Only a later COMPLETED overrides it.
func firstReport(c *pb.Claim) *pb.Report {
	if len(c.GetReports()) == 0 {
		return nil
	}
	return c.Reports[0]
}

func report(c *pb.Claim, outcome pb.Outcome) *pb.Report {
	for _, r := range c.GetReports() {
		if r.Outcome == outcome {
			return r
		}
	}
	return nil
}

// turnedAway reports a claim on a step with sender "*" that was released because
// its request was not genuine, as a webhook is for a bad signature.
func turnedAway(c *pb.Claim, a *pb.Agreement) bool {
	return protocol.FromAnyone(a) && protocol.Released(c) && slices.Contains(notGenuine, firstReport(c).GetStatus())
}

var notGenuine = []string{"400", "401", "403", "INVALID_ARGUMENT", "UNAUTHENTICATED", "PERMISSION_DENIED"}

// rejected reports a claim that reported FAILED, and no effect since.
func rejected(c *pb.Claim) bool {
	return firstReport(c).GetOutcome() == pb.Outcome_OUTCOME_FAILED && !protocol.Applied(c)
}

// workEnded reports whether a claim's work can do nothing more: it reported a certain
// outcome, or run_timeout has passed.
func workEnded(c *pb.Claim) bool {
	return c.Overdue || firstReport(c) != nil && firstReport(c).Outcome != pb.Outcome_OUTCOME_UNCERTAIN
}

// handlerReturned reports a claim that a person may deny before run_timeout, because its
// handler has returned. A verifier must still wait, as a write that timed out may yet land.
// On an external or repeatable step the work may go on elsewhere, so everybody waits.
func handlerReturned(c *pb.Claim, a *pb.Agreement) bool {
	return firstReport(c) != nil && !a.GetExternal() && !repeatable(a)
}

func runDeadline(c *pb.Claim, a *pb.Agreement) time.Time {
	return c.GetGrantedAt().AsTime().Add(a.GetRunTimeout().AsDuration())
}

// canRepeat reports whether work that may have applied can be run again now.
func (d *decision) canRepeat() bool { return d.withinWindow() || d.canResume() }

// withinWindow reports whether a claim granted now would end inside the repeatable window.
func (d *decision) withinWindow() bool {
	window := d.agreement.GetRepeatable()
	// A provider that was sent no key has nothing to deduplicate on.
	keyless := d.op.SentKey != nil && d.op.GetSentKey() == "" && !protocol.Observed(d.agreement)
	if window == nil || keyless || len(d.op.Attempts) == 0 || !d.callsKept() {
		return false
	}
	end := d.op.Attempts[0].GetStartedAt().AsTime().Add(window.GetDuration().AsDuration())
	return window.GetForever() || !d.now.Add(d.agreement.GetRunTimeout().AsDuration()).After(end)
}
