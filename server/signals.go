package server

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/ledger"
	"github.com/retryledger/retryledger/registry"
)

// signal counts and logs what a committed write changed. Only one write makes
// each change, so the sum over all servers counts it once.
func (s *Server) signal(before, op *pb.Operation, a *pb.Agreement) {
	step := a.GetStep()
	for _, attempt := range op.GetAttempts() {
		end, ended := endOf(op, a, attempt)
		if !ended {
			continue
		}
		if i, found := slices.BinarySearchFunc(before.GetAttempts(), attempt, byNumber); found {
			if _, ended := endOf(before, a, before.GetAttempts()[i]); ended {
				continue
			}
		}
		s.signalAttempt(op, a, attempt, end)
	}
	for i, round := range op.GetRounds() {
		if round.GetEndedAt() == nil || at(before.GetRounds(), i).GetEndedAt() != nil {
			continue
		}
		reason := stopWords.of(round.GetStopReason())
		s.metrics.rounds.WithLabelValues(step, reason).Inc()
		if round.GetStopReason() != pb.StopReason_STOP_REASON_SETTLED {
			s.logOperation(slog.LevelInfo, "round ended", op, slog.Int("round", i+1), slog.String("reason", reason))
		}
	}
	for i, f := range op.GetFindings() {
		if added := f.GetCount() - at(before.GetFindings(), i).GetCount(); added > 0 {
			kind := findingWords.of(f.GetKind())
			s.metrics.findings.WithLabelValues(step, kind, layerLabel(a, f.GetLayer()), modeLabel(a)).Add(float64(added))
			s.logOperation(slog.LevelWarn, "finding", op,
				slog.String("kind", kind), slog.String("layer", f.GetLayer()), slog.Int("attempt", int(f.GetAttempt())), slog.Int("count", int(f.GetCount())))
		}
	}
	// After a restore, these lines say what must be done again.
	for i, v := range op.GetVerdicts() {
		if i >= len(before.GetVerdicts()) {
			s.logOperation(slog.LevelInfo, "verdict", op, slog.String("kind", verdictWords.of(v.GetKind())), slog.String("by", v.GetBy()))
		}
	}
	if e := op.GetErasure(); e != nil && before.GetErasure() == nil {
		s.logOperation(slog.LevelInfo, "erasure", op, slog.String("by", e.GetBy()))
	}
	switch state := op.GetState(); state {
	case before.GetState(), pb.State_STATE_UNSPECIFIED, pb.State_STATE_PENDING, pb.State_STATE_PROCESSING:
	case pb.State_STATE_UNCERTAIN:
		if protocol.Observed(a) {
			s.logOperation(slog.LevelInfo, "observed operation is uncertain", op)
		} else {
			s.logOperation(slog.LevelWarn, "operation is uncertain", op)
		}
		fallthrough
	default:
		s.metrics.outcomes.WithLabelValues(step, stateWords.of(state)).Inc()
	}
}

func byNumber(a, b *pb.Attempt) int { return cmp.Compare(a.GetNumber(), b.GetNumber()) }

func at[T any](list []*T, i int) *T {
	if i >= len(list) {
		return nil
	}
	return list[i]
}

// words holds an enum's values as logs and labels spell them.
type words[E ~int32] map[E]string

var (
	stateWords   = wordsOf[pb.State](pb.State_name, "STATE_")
	stopWords    = wordsOf[pb.StopReason](pb.StopReason_name, "STOP_REASON_")
	findingWords = wordsOf[pb.FindingKind](pb.FindingKind_name, "FINDING_KIND_")
	verdictWords = wordsOf[pb.VerdictKind](pb.VerdictKind_name, "VERDICT_KIND_")
)

func wordsOf[E ~int32](names map[int32]string, prefix string) words[E] {
	w := words[E]{}
	for number, name := range names {
		w[E(number)] = strings.ToLower(strings.TrimPrefix(name, prefix))
	}
	return w
}

func (w words[E]) of(value E) string { return cmp.Or(w[value], otherLabel) }

// ending is the first word that the ledger has on how an attempt ended. The
// zero value is an attempt that nobody spoke of.
type ending struct {
	end    *pb.AttemptEnd
	report *pb.Report
}

// endOf reports whether the record itself, with no clock, shows an attempt to be over.
func endOf(op *pb.Operation, a *pb.Agreement, attempt *pb.Attempt) (ending, bool) {
	claim := attempt.GetClaim()
	e := ending{end: attempt.GetEnd(), report: at(claim.GetReports(), 0)}
	if e.end != nil || e.report != nil || claim.GetLapsed() {
		return e, true
	}
	if attempt.GetRound() == 0 {
		return e, false
	}
	roundEnd := op.GetRounds()[attempt.GetRound()-1].GetEndedAt()
	observed := protocol.Observed(a)
	if claim != nil {
		// An observed attempt can claim after its round, when it has been counted.
		return e, observed && roundEnd != nil && !claim.GetGrantedAt().AsTime().Before(roundEnd.AsTime())
	}
	superseded := !observed && attempt != op.GetAttempts()[len(op.GetAttempts())-1]
	return e, roundEnd != nil || superseded
}

func (s *Server) signalAttempt(op *pb.Operation, a *pb.Agreement, attempt *pb.Attempt, e ending) {
	status, ended := "", op.GetUpdatedAt().AsTime()
	switch {
	case e.end != nil:
		status, ended = e.end.GetStatus(), e.end.GetTime().AsTime()
	case e.report != nil:
		status, ended = e.report.GetStatus(), e.report.GetTime().AsTime()
	default:
		if limit := cmp.Or(attempt.GetDeadline(), attempt.GetClaim().GetLeaseUntil()); limit != nil && limit.AsTime().Before(ended) {
			ended = limit.AsTime()
		}
	}
	began := op.GetCreatedAt()
	if attempt.GetRound() > 0 {
		began = op.GetRounds()[attempt.GetRound()-1].GetStartedAt()
	}
	elapsed := ended.Sub(attempt.GetStartedAt().AsTime())
	remaining := max(a.GetBudget().AsDuration()-ended.Sub(began.AsTime()), 0)
	status = statusLabel(status)

	s.metrics.attempts.WithLabelValues(a.GetStep(), layerLabel(a, attempt.GetLayer()), status).Inc()
	s.metrics.elapsed.WithLabelValues(a.GetStep()).Observe(elapsed.Seconds())
	s.metrics.remaining.WithLabelValues(a.GetStep()).Observe(remaining.Seconds())
	s.logOperation(slog.LevelInfo, "attempt", op,
		slog.Int("attempt", int(attempt.GetNumber())),
		slog.Int("round", int(attempt.GetRound())),
		slog.String("layer", attempt.GetLayer()),
		slog.String("status", status),
		slog.Float64("elapsed_seconds", elapsed.Seconds()),
		slog.Float64("remaining_budget_seconds", remaining.Seconds()),
		slog.String("trace_id", attempt.GetTraceId()))
}

// logOperation puts whatever a caller chose in a value, which the handler quotes.
func (s *Server) logOperation(level slog.Level, event string, op *pb.Operation, facts ...slog.Attr) {
	ctx := context.Background()
	if !s.log.Enabled(ctx, level) {
		return
	}
	// A Logger would look up the caller's place in the source, for every attempt.
	key, line := op.GetKey(), slog.NewRecord(time.Now(), level, event, 0)
	line.AddAttrs(append(append(make([]slog.Attr, 0, 12),
		slog.String("step", key.GetStep()), slog.String("scope", key.GetScope()), slog.String("id", key.GetId()),
		slog.String("state", stateWords.of(op.GetState()))), facts...)...)
	_ = s.log.Handler().Handle(ctx, line) // A Logger drops this error too.
}

// otherLabel stands for any text that a caller could have made up.
const otherLabel = "other"

func layerLabel(a *pb.Agreement, layer string) string {
	if layer == registry.Anyone || ledger.Party(a, layer) {
		return layer
	}
	return otherLabel
}

func modeLabel(a *pb.Agreement) string {
	if protocol.Observed(a) {
		return "observe"
	}
	return "enforce"
}

func statusLabel(status string) string {
	if _, ok := code.Code_value[status]; ok || status == "TIMEOUT" || status == "DISCONNECTED" {
		return status
	}
	if status == "" {
		return "none"
	}
	if n, err := strconv.Atoi(status); err == nil && len(status) == 3 && n >= 100 && n < 600 {
		return status
	}
	return otherLabel
}
