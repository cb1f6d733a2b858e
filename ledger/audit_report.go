package ledger

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/registry"
)

// Report is what the audit has found. now is the store's time after the last
// operation was read, since the sweeper goes on purging meanwhile.
func (au *Audit) Report(now time.Time) *pb.AuditReport {
	au.searchBefore(stillUnanswered)
	report := &pb.AuditReport{
		From:           timestamppb.New(au.from),
		To:             timestamppb.New(au.to),
		Now:            timestamppb.New(now),
		Result:         pb.AuditResult_AUDIT_RESULT_EMPTY,
		Counts:         &pb.AuditCounts{},
		UnreadableRows: au.unreadable,
	}
	if au.unreadable > 0 {
		report.Result = pb.AuditResult_AUDIT_RESULT_BREACHED
	}
	for _, name := range slices.Sorted(maps.Keys(au.steps)) {
		step := au.reportStep(name, now)
		// A step that was not there at the time, and has nothing to show, is left out.
		if len(step.Owners) > 0 || step.OldestUncertain != nil || step.Result != pb.AuditResult_AUDIT_RESULT_EMPTY {
			report.Steps = append(report.Steps, step)
			report.Result = worse(report.Result, step.Result)
			addCounts(report.Counts, step.Counts)
		}
	}
	for _, day := range slices.Sorted(maps.Keys(au.days)) {
		report.Days = append(report.Days, &pb.AuditDay{Start: &timestamppb.Timestamp{Seconds: day}, Counts: au.days[day]})
	}
	return proto.CloneOf(report)
}

func (au *Audit) reportStep(name string, now time.Time) *pb.StepAudit {
	tally := au.steps[name]
	step := &pb.StepAudit{
		Step:              name,
		Counts:            &tally.counts,
		ByDeliveries:      tally.byDeliveries[:],
		EarlierUnresolved: tally.earlierUnresolved,
		Forecast:          tally.observed,
	}
	if tally.suspects.Count+tally.suspects.Uncompared > 0 {
		step.Suspects = &tally.suspects
	}
	if tally.oldest != nil {
		step.OldestUncertain, step.OldestUncertainSince = tally.oldest, timestamppb.New(tally.oldestSince)
	}
	au.reportCoverage(step, tally.revisions, now)

	entries := tally.threadBreaches(au.threads[registry.Workflow(name)])
	for _, layers := range tally.entries {
		entries = append(entries, layers...)
	}
	slices.SortStableFunc(entries, func(a, b *pb.AuditEntry) int {
		return cmp.Or(cmp.Compare(a.Kind, b.Kind), cmp.Compare(a.Layer, b.Layer))
	})
	groups := map[int][]*pb.AuditEntry{}
	for _, entry := range entries {
		groups[groupOf(entry.Kind)] = append(groups[groupOf(entry.Kind)], entry)
	}

	// Finding no breach proves no more than the period can show.
	best := pb.AuditResult_AUDIT_RESULT_CLEAN
	switch {
	case step.PurgedBefore != nil || step.Observed:
		best = pb.AuditResult_AUDIT_RESULT_PARTIAL
	case step.Counts.Operations == 0:
		best = pb.AuditResult_AUDIT_RESULT_EMPTY
	}
	if step.Result = best; step.Suspects != nil {
		step.Result = pb.AuditResult_AUDIT_RESULT_PARTIAL
	}
	check := func(breaches []*pb.AuditEntry) *pb.AuditCheck {
		if len(breaches) == 0 {
			return &pb.AuditCheck{Result: best}
		}
		step.Result = pb.AuditResult_AUDIT_RESULT_BREACHED
		return &pb.AuditCheck{Result: step.Result, Breaches: breaches}
	}
	step.Retries, step.Logs, step.Thread = check(groups[groupRetries]), check(groups[groupLogs]), check(groups[groupThread])
	step.Tolerated = groups[groupTolerated]
	return step
}

// reportCoverage says who owned the step in the period, and what the period
// cannot show. A purged record leaves no trace, so that follows from the revisions alone.
func (au *Audit) reportCoverage(step *pb.StepAudit, revisions []*revisionTally, now time.Time) {
	for i, revision := range revisions {
		a := revision.agreement
		start, end := latest(au.from, a.GetCreatedAt().AsTime()), au.to
		if i+1 < len(revisions) {
			end = earliest(end, revisions[i+1].agreement.GetCreatedAt().AsTime())
		}
		inForce := start.Before(end) && !a.GetRetired()
		if !inForce && revision.ran.Operations == 0 {
			continue
		}
		step.Owners = slices.Compact(append(step.Owners, protocol.Owner(a)))
		step.Observed = step.Observed || protocol.Observed(a)
		kept := now.Add(-a.GetKeepLog().GetDuration().AsDuration())
		if inForce && !a.GetKeepLog().GetForever() && !start.After(kept) {
			step.PurgedBefore = timestamppb.New(latest(step.PurgedBefore.AsTime(), earliest(end, kept)))
		}
	}
}

var resultsByGravity = []pb.AuditResult{
	pb.AuditResult_AUDIT_RESULT_EMPTY,
	pb.AuditResult_AUDIT_RESULT_CLEAN,
	pb.AuditResult_AUDIT_RESULT_PARTIAL,
	pb.AuditResult_AUDIT_RESULT_BREACHED,
}

func worse(a, b pb.AuditResult) pb.AuditResult {
	return resultsByGravity[max(slices.Index(resultsByGravity, a), slices.Index(resultsByGravity, b))]
}
