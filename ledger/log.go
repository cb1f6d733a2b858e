package ledger

import (
	"bytes"
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// Bounds on one operation's log. Attempts under permits are bounded by the agreement.
const (
	maxUnplannedAttempts = 100
	maxFindings          = 64
	// keptTokens is how many requests a counter remembers, to know their repeats.
	keptTokens = 8
)

func hasToken(tokens [][]byte, token []byte) bool {
	return slices.ContainsFunc(tokens, func(t []byte) bool { return bytes.Equal(t, token) })
}

// remember adds token to a counter's tokens, and reports whether it is new.
// The first token always stays.
func remember(tokens *[][]byte, token []byte) bool {
	if hasToken(*tokens, token) {
		return false
	}
	if len(*tokens) == keptTokens {
		*tokens = slices.Delete(*tokens, 1, 2)
	}
	*tokens = append(*tokens, token)
	return true
}

// logFinding counts a breach, once for each request.
func (d *decision) logFinding(kind pb.FindingKind, layer string, attempt uint32, token []byte) {
	layer = cmp.Or(layer, protocol.Anyone)
	same := func(f *pb.Finding) bool { return f.Kind == kind && f.Layer == layer && f.Attempt == attempt }
	i := slices.IndexFunc(d.op.Findings, same)
	if i < 0 && len(d.op.Findings) >= maxFindings {
		layer, attempt = protocol.Anyone, 0
		i = slices.IndexFunc(d.op.Findings, same)
	}
	if i < 0 {
		i = len(d.op.Findings)
		d.op.Findings = append(d.op.Findings, &pb.Finding{Kind: kind, Layer: layer, Attempt: attempt, FirstAt: d.stamp})
	}
	if f := d.op.Findings[i]; remember(&f.Tokens, token) {
		d.touch()
		f.Count++
		f.LastAt = d.stamp
	}
}

// logArrival counts a request that reached the guard.
func (d *decision) logArrival(attempt *pb.Attempt, token []byte) {
	if attempt != nil && remember(&attempt.ArrivalTokens, token) {
		d.touch()
		attempt.Arrivals++
		attempt.LastArrivalAt = d.stamp
	}
}

// logAttempt appends the next attempt.
func (d *decision) logAttempt(layer string, fingerprint *pb.Fingerprint, traceID string) *pb.Attempt {
	d.outdate()
	attempt := &pb.Attempt{
		Number:      lastAttempt(d.op).GetNumber() + 1,
		Round:       uint32(len(d.op.Rounds)),
		Layer:       cmp.Or(layer, protocol.Anyone),
		StartedAt:   d.stamp,
		Fingerprint: fingerprint,
		TraceId:     traceID,
	}
	d.op.Attempts = append(d.op.Attempts, attempt)
	return attempt
}

// makeRoom bounds the log where max_attempts does not, by replacing an old attempt
// with a count. It reports false if every attempt has a claim that must be kept.
func (d *decision) makeRoom() bool {
	attempts := d.op.Attempts
	if len(attempts) < maxUnplannedAttempts {
		return true
	}
	// The first attempt starts the repeatable window, and the last numbers the next.
	i := 1 + slices.IndexFunc(attempts[1:len(attempts)-1], func(a *pb.Attempt) bool {
		return a.Claim == nil || protocol.Released(a.Claim) || d.redundant(a.Claim)
	})
	if i == 0 && !protocol.Observed(d.agreement) {
		return false
	}
	// Observe mode cannot refuse the request, so there the oldest claim is dropped instead.
	i = max(i, 1)
	d.touch()
	attempts[i+1].Folded += attempts[i].Folded + 1
	d.op.Attempts = slices.Delete(attempts, i, i+1)
	d.lapse()
	return true
}

// attemptEnd describes an attempt that ended at t.
func attemptEnd(op *pb.Operation, a *pb.Agreement, attempt *pb.Attempt, t time.Time, witness pb.Witness) *pb.AttemptEnd {
	start := op.GetCreatedAt()
	if attempt.Round > 0 {
		start = op.Rounds[attempt.Round-1].GetStartedAt()
	}
	return &pb.AttemptEnd{
		Time:            timestamppb.New(t),
		Elapsed:         durationpb.New(t.Sub(attempt.GetStartedAt().AsTime())),
		RemainingBudget: durationpb.New(max(a.GetBudget().AsDuration()-t.Sub(start.AsTime()), 0)),
		Witness:         witness,
	}
}
