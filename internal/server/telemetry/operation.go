package telemetry

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"strconv"
	"time"

	"google.golang.org/genproto/googleapis/rpc/code"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/ledger"
	"github.com/retryledger/retryledger/registry"
)

// Committed counts and logs what a committed write changed. Only one write makes
// each change, so the sum over all servers counts it once.
func (t *Telemetry) Committed(before, op *pb.Operation, a *pb.Agreement) {
	step := a.GetStep()
	for _, attempt := range op.GetAttempts() {
		i, known := slices.BinarySearchFunc(before.GetAttempts(), attempt, byNumber)
		if isOver(op, a, attempt) && (!known || !isOver(before, a, before.GetAttempts()[i])) {
			t.attemptEnded(op, a, attempt)
		}
	}
	for i, round := range op.GetRounds() {
		if round.GetNextDeniedAt() != nil && at(before.GetRounds(), i).GetNextDeniedAt() == nil {
			t.logOperation(slog.LevelInfo, "round denied", op, slog.Int("round", i+2), slog.String("reason", enum.Word(pb.StopReason_STOP_REASON_RETRY_RATIO)))
		}
		if round.GetEndedAt() == nil || at(before.GetRounds(), i).GetEndedAt() != nil {
			continue
		}
		reason := enum.Word(round.GetStopReason())
		t.rounds.WithLabelValues(step, reason).Inc()
		if round.GetStopReason() != pb.StopReason_STOP_REASON_SETTLED {
			t.logOperation(slog.LevelInfo, "round ended", op, slog.Int("round", i+1), slog.String("reason", reason))
		}
	}
	for i, f := range op.GetFindings() {
		if added := f.GetCount() - at(before.GetFindings(), i).GetCount(); added > 0 {
			kind := enum.Word(f.GetKind())
			t.findings.WithLabelValues(step, kind, layerLabel(a, f.GetLayer()), enum.Word(a.GetMode())).Add(float64(added))
			t.logOperation(slog.LevelWarn, "finding", op,
				slog.String("kind", kind), slog.String("layer", f.GetLayer()), slog.Int("attempt", int(f.GetAttempt())), slog.Int("count", int(f.GetCount())))
		}
	}
	// After a restore, these log entries say what must be done again.
	for i, v := range op.GetVerdicts() {
		if i >= len(before.GetVerdicts()) {
			t.logOperation(slog.LevelInfo, "verdict", op, slog.String("kind", enum.Word(v.GetKind())), slog.String("by", v.GetBy()))
		}
	}
	if e := op.GetErasure(); e != nil && before.GetErasure() == nil {
		t.logOperation(slog.LevelInfo, "erasure", op, slog.String("by", e.GetBy()))
	}
	switch state := op.GetState(); state {
	case before.GetState(), pb.State_STATE_UNSPECIFIED, pb.State_STATE_PENDING, pb.State_STATE_PROCESSING:
	case pb.State_STATE_UNCERTAIN:
		if protocol.Observed(a) {
			t.logOperation(slog.LevelInfo, "observed operation is uncertain", op)
		} else {
			t.logOperation(slog.LevelWarn, "operation is uncertain", op)
		}
		fallthrough
	default:
		t.outcomes.WithLabelValues(step, enum.Word(state)).Inc()
	}
}

func byNumber(a, b *pb.Attempt) int { return cmp.Compare(a.GetNumber(), b.GetNumber()) }

func at[T any](list []*T, i int) *T {
	if i >= len(list) {
		return nil
	}
	return list[i]
}

// isOver reports whether the record itself, with no clock, shows an attempt to be over.
func isOver(op *pb.Operation, a *pb.Agreement, attempt *pb.Attempt) bool {
	claim := attempt.GetClaim()
	if attempt.GetEnd() != nil || len(claim.GetReports()) > 0 || claim.GetLapsed() {
		return true
	}
	if attempt.GetRound() == 0 {
		return false
	}
	roundEnd := op.GetRounds()[attempt.GetRound()-1].GetEndedAt()
	observed := protocol.Observed(a)
	if claim != nil {
		// An observed attempt can claim after its round, when it has been counted.
		return observed && roundEnd != nil && !claim.GetGrantedAt().AsTime().Before(roundEnd.AsTime())
	}
	superseded := !observed && attempt != op.GetAttempts()[len(op.GetAttempts())-1]
	return roundEnd != nil || superseded
}

func (t *Telemetry) attemptEnded(op *pb.Operation, a *pb.Agreement, attempt *pb.Attempt) {
	status, ended := "", op.GetUpdatedAt().AsTime()
	switch end, report := attempt.GetEnd(), at(attempt.GetClaim().GetReports(), 0); {
	case end != nil:
		status, ended = end.GetStatus(), end.GetTime().AsTime()
	case report != nil:
		status, ended = report.GetStatus(), report.GetTime().AsTime()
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

	t.attempts.WithLabelValues(a.GetStep(), layerLabel(a, attempt.GetLayer()), status).Inc()
	t.elapsed.WithLabelValues(a.GetStep()).Observe(elapsed.Seconds())
	t.remaining.WithLabelValues(a.GetStep()).Observe(remaining.Seconds())
	t.logOperation(slog.LevelInfo, "attempt", op,
		slog.Int("attempt", int(attempt.GetNumber())),
		slog.Int("round", int(attempt.GetRound())),
		slog.String("layer", attempt.GetLayer()),
		slog.String("status", status),
		slog.Float64("elapsed_seconds", elapsed.Seconds()),
		slog.Float64("remaining_budget_seconds", remaining.Seconds()),
		slog.String("trace_id", attempt.GetTraceId()))
}

// logOperation puts whatever a caller chose in a value, which the handler quotes.
func (t *Telemetry) logOperation(level slog.Level, event string, op *pb.Operation, facts ...slog.Attr) {
	ctx := context.Background()
	if !t.log.Enabled(ctx, level) {
		return
	}
	// A Logger would look up the caller's place in the source, for every attempt.
	key, entry := op.GetKey(), slog.NewRecord(time.Now(), level, event, 0)
	entry.AddAttrs(append(append(make([]slog.Attr, 0, 12),
		slog.String("step", key.GetStep()), slog.String("scope", key.GetScope()), slog.String("id", key.GetId()),
		slog.String("state", enum.Word(op.GetState()))), facts...)...)
	if successor := op.GetSuccessor(); successor != "" {
		entry.AddAttrs(slog.String("successor", successor))
	}
	_ = t.log.Handler().Handle(ctx, entry) // A Logger drops this error too.
}

// otherLabel stands for any text that a caller could have made up.
const otherLabel = "other"

func layerLabel(a *pb.Agreement, layer string) string {
	if layer == registry.Anyone || ledger.Party(a, layer) {
		return layer
	}
	return otherLabel
}

func statusLabel(status string) string {
	if _, ok := code.Code_value[status]; ok || status == protocol.Timeout || status == protocol.Disconnected {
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
