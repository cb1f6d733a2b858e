package model

import (
	"bytes"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/ledger"
)

// checkDeparture requires a send to be in the stored log as it leaves.
func (r *referee) checkDeparture(service string, number uint32) {
	r.require(slices.ContainsFunc(r.record.Operation.GetAttempts(), func(a *pb.Attempt) bool {
		return a.Number == number && a.Layer == service && a.Fingerprint != nil
	}), "G8", "a send left before it was logged")
}

// checkLog requires that a step only adds to the log. No history is long enough to compact it.
func (r *referee) checkLog(s step) {
	was, is := s.before.Operation, s.after.Operation
	if ending := s.item.GetRecordAttempt().GetEnding(); ending != nil {
		n := int(attemptOf(ending.Permit))
		r.require(n <= len(is.GetAttempts()) && is.Attempts[n-1].End != nil, "G8", "the end of an attempt was not logged")
	}
	if was == nil || is == nil || was == is {
		return
	}
	r.require(is.Version == was.Version+1, "the versioning of records", "a write did not take the next version")
	r.require(is.Revision == was.Revision, "G2", "the operation changed its revision")
	r.require(extends(was.Attempts, is.Attempts, attemptGrew) && extends(was.Rounds, is.Rounds, roundGrew) &&
		extends(was.Findings, is.Findings, findingGrew) && extends(was.Verdicts, is.Verdicts, sameVerdict),
		"G8", "an entry of the log was changed or dropped")
}

func extends[T any](was, is []*T, grew func(was, is *T) bool) bool {
	return len(is) >= len(was) && slices.EqualFunc(was, is[:len(was)], grew)
}

func attemptGrew(was, is *pb.Attempt) bool {
	return was.Number == is.Number && was.Layer == is.Layer && kept(was.StartedAt, is.StartedAt) &&
		was.Arrivals <= is.Arrivals && len(was.Forwards) <= len(is.Forwards) &&
		(was.End == nil || kept(was.End.Time, is.End.GetTime()) && was.End.Status == is.End.Status) &&
		(was.Claim == nil || bytes.Equal(was.Claim.Token, is.Claim.GetToken()) && extends(was.Claim.Reports, is.Claim.Reports, sameReport))
}

func sameReport(was, is *pb.Report) bool { return was.Outcome == is.Outcome && kept(was.Time, is.Time) }

func sameVerdict(was, is *pb.Verdict) bool { return was.Kind == is.Kind && kept(was.Time, is.Time) }

func roundGrew(was, is *pb.Round) bool {
	return kept(was.StartedAt, is.StartedAt) && (was.EndedAt == nil || kept(was.EndedAt, is.EndedAt) && was.StopReason == is.StopReason)
}

func findingGrew(was, is *pb.Finding) bool {
	return was.Kind == is.Kind && was.Layer == is.Layer && was.Count <= is.Count
}

func kept(was, is *timestamppb.Timestamp) bool { return was.AsTime().Equal(is.AsTime()) }

// checkRest judges a history in which nothing more will happen. The operation
// must be settled or escalated, open to a verdict, and then purged in its time.
func (r *referee) checkRest() {
	op := r.record.Operation
	if op == nil || r.violation != nil {
		return
	}
	data, err := proto.Marshal(op)
	r.require(err == nil && !bytes.Contains(data, []byte(resultMark)), "G8", "the log holds a payload")
	// Without a round there is no permit to void, so a released operation rests as PENDING.
	r.require(op.State != pb.State_STATE_PROCESSING && (op.State != pb.State_STATE_PENDING || len(op.Rounds) == 0),
		"liveness", "the operation is neither settled nor escalated")
	r.traps.noticeRest()

	r.now += 2 * keepLog
	if op.State == pb.State_STATE_UNCERTAIN && !observed(r.agreement()) {
		r.require(op.Escalated && !ledger.InspectAt(op).IsZero(), "liveness", "an uncertain operation is not escalated")
		aged, err := ledger.Advance(r.record, r.agreement(), r.time())
		r.require(err == nil && aged.Operation.GetState() == op.State, "G7", "time alone changed or purged an uncertain operation")
		answer := answerOf(r.serve(&pb.BatchItem{Request: &pb.BatchItem_Resolve{Resolve: r.verdict(op.Version)}}))
		r.require(answer.GetDecision() == pb.Decision_DECISION_RECORDED, "liveness", "a true verdict on a resting operation was refused")
		r.now += 2 * keepLog
	}
	r.require(!r.owed || r.published == r.record.Operation.GetState(), "liveness", "a caller who was told UNCERTAIN finds no outcome in the feed")
	if r.violation == nil {
		r.sweep()
		r.require(r.record == ledger.Record{}, "liveness", "a final operation was not purged")
	}
}
