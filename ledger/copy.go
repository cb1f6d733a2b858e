package ledger

import (
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// copyOperation copies op, so that a decision can change it. Unlike proto.Clone it
// shares the keys, fingerprints, times and tokens, which are replaced but never
// edited, and which are most of a record. BenchmarkCopy measures the gain.
func copyOperation(op *pb.Operation) *pb.Operation {
	if op == nil {
		return nil
	}
	return withUnknown(op, &pb.Operation{
		Key:                 op.Key,
		Revision:            op.Revision,
		MinReader:           op.MinReader,
		Version:             op.Version,
		EvidenceVersion:     op.EvidenceVersion,
		RerunVersion:        op.RerunVersion,
		State:               op.State,
		CreatedAt:           op.CreatedAt,
		UpdatedAt:           op.UpdatedAt,
		StateSince:          op.StateSince,
		SenderFingerprint:   op.SenderFingerprint,
		ReceiverFingerprint: op.ReceiverFingerprint,
		Rounds:              copies(op.Rounds, copyRound),
		Attempts:            copies(op.Attempts, copyAttempt),
		Findings:            copies(op.Findings, proto.CloneOf),
		Verdicts:            copies(op.Verdicts, proto.CloneOf),
		References:          copies(op.References, proto.CloneOf),
		Parent:              op.Parent,
		Body:                op.Body,
		VoidThrough:         op.VoidThrough,
		Cancelled:           op.Cancelled,
		Escalated:           op.Escalated,
		Inspection:          proto.CloneOf(op.Inspection),
		Erasure:             proto.CloneOf(op.Erasure),
		Calls:               copies(op.Calls, proto.CloneOf),
		UnlistedCalls:       op.UnlistedCalls,
		SentKey:             copyOf(op.SentKey),
		IdSource:            op.IdSource,
		CallsKeptUntil:      op.CallsKeptUntil,
		Successor:           op.Successor,
		Likenesses:          copies(op.Likenesses, proto.CloneOf),
		Screening:           proto.CloneOf(op.Screening),
		DuplicateOf:         op.DuplicateOf,
		Handover:            proto.CloneOf(op.Handover),
	})
}

func copyRound(r *pb.Round) *pb.Round {
	return withUnknown(r, &pb.Round{StartedAt: r.StartedAt, EndedAt: r.EndedAt, StopReason: r.StopReason, NextDeniedAt: r.NextDeniedAt})
}

func copyAttempt(a *pb.Attempt) *pb.Attempt {
	return withUnknown(a, &pb.Attempt{
		Number:        a.Number,
		Round:         a.Round,
		Layer:         a.Layer,
		StartedAt:     a.StartedAt,
		Deadline:      a.Deadline,
		Fingerprint:   a.Fingerprint,
		TraceId:       a.TraceId,
		End:           proto.CloneOf(a.End),
		Forwards:      copies(a.Forwards, proto.CloneOf),
		Arrivals:      a.Arrivals,
		LastArrivalAt: a.LastArrivalAt,
		Claim:         copyClaim(a.Claim),
		Folded:        a.Folded,
		Token:         a.Token,
		Nonce:         a.Nonce,
		ArrivalTokens: slices.Clone(a.ArrivalTokens),
	})
}

func copyClaim(c *pb.Claim) *pb.Claim {
	if c == nil {
		return nil
	}
	return withUnknown(c, &pb.Claim{
		Instance:        c.Instance,
		GrantedAt:       c.GrantedAt,
		LeaseUntil:      c.LeaseUntil,
		Verifier:        c.Verifier,
		Lapsed:          c.Lapsed,
		Overdue:         c.Overdue,
		Denied:          c.Denied,
		Reports:         copies(c.Reports, proto.CloneOf),
		LateRenewals:    c.LateRenewals,
		Token:           c.Token,
		RenewalToken:    c.RenewalToken,
		OverdueVersion:  c.OverdueVersion,
		AnnouncesCalls:  copyOf(c.AnnouncesCalls),
		MatchesChildren: c.MatchesChildren,
		MayCommit:       c.MayCommit,
	})
}

func copyOf[T any](value *T) *T {
	if value == nil {
		return nil
	}
	return new(*value)
}

// withUnknown gives a copy the fields that a newer release wrote in the original.
func withUnknown[M proto.Message](original, copied M) M {
	if unknown := original.ProtoReflect().GetUnknown(); len(unknown) > 0 {
		copied.ProtoReflect().SetUnknown(slices.Clone(unknown))
	}
	return copied
}

func copies[T any](list []T, clone func(T) T) []T {
	list = slices.Clone(list)
	for i, item := range list {
		list[i] = clone(item)
	}
	return list
}
