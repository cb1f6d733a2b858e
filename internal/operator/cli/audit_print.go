package cli

import (
	"fmt"
	"slices"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

// auditPrinter writes a report for a terminal.
type auditPrinter struct {
	*strings.Builder
	report *pb.AuditReport
	// flags are those that a suggested command needs to reach the server.
	flags []string
}

func auditText(report *pb.AuditReport, flags []string) string {
	p := auditPrinter{new(strings.Builder), report, flags}
	fmt.Fprintf(p, "Audit from %s to %s\n", explain.Time(report.GetFrom().AsTime()), explain.Time(report.GetTo().AsTime()))
	for _, step := range report.GetSteps() {
		p.step(step)
	}
	fmt.Fprintln(p)
	p.paragraph("", explain.AuditSummary(report))
	return p.String()
}

func (p auditPrinter) paragraph(indent, text string) { fmt.Fprintln(p, wrap(safe(text), indent)) }

func (p auditPrinter) step(step *pb.StepAudit) {
	title := step.GetStep() + ": " + resultWord(step.GetResult())
	if owners := step.GetOwners(); len(owners) > 0 {
		title += " (owner: " + strings.ReplaceAll(strings.Join(owners, ", then "), protocol.Anyone, "its callers") + ")"
	}
	fmt.Fprintf(p, "\n%s\n", safe(title))
	for _, gap := range explain.AuditGaps(step) {
		p.paragraph("  ", gap)
	}
	c := step.GetCounts()
	for _, check := range explain.AuditChecks(step) {
		if c.GetOperations() > 0 || len(check.GetBreaches()) > 0 {
			fmt.Fprintf(p, "  %-9s %s\n", resultWord(check.GetResult()), check.Title)
		}
		for _, entry := range check.GetBreaches() {
			p.entry(entry, len(entry.GetExamples()))
		}
	}
	if suspects := step.GetSuspects(); suspects.GetCount() > 0 {
		p.suspects(suspects)
	}
	if c.GetOperations() > 0 {
		p.figures(step)
	}
	if key := step.GetOldestUncertain(); key != nil {
		text := "Oldest uncertain: for " + explain.Span(p.report.GetNow().AsTime().Sub(step.GetOldestUncertainSince().AsTime()))
		if n := step.GetEarlierUnresolved(); n > 0 {
			text += ". Still unresolved from before the period: " + explain.Number(n)
		}
		p.paragraph("  ", text+".")
		p.example("    ", key)
	}
	if tolerated := step.GetTolerated(); len(tolerated) > 0 {
		p.paragraph("  ", "Tolerated, as they break no agreement:")
		for _, entry := range tolerated {
			p.entry(entry, 1)
		}
	}
}

func (p auditPrinter) suspects(suspects *pb.AuditSuspects) {
	p.paragraph("  ", "Suspects: "+explain.AuditSuspects(suspects))
	for _, s := range suspects.GetListed() {
		line := fmt.Sprintf("%q may repeat %q", s.GetKey().GetId(), s.GetEarlier().GetId())
		if s.GetRefused() {
			line += ", and was refused"
		}
		fmt.Fprintln(p, "    "+safe(line))
		for _, key := range []*pb.OperationKey{s.GetKey(), s.GetEarlier()} {
			if key != nil {
				p.example("      ", key)
			}
		}
	}
}

func resultWord(result pb.AuditResult) string {
	if result == pb.AuditResult_AUDIT_RESULT_BREACHED {
		return enum.Name(result)
	}
	return enum.Word(result)
}

func (p auditPrinter) figures(step *pb.StepAudit) {
	c := step.GetCounts()
	p.paragraph("  ", fmt.Sprintf("%s: %s completed, %s failed, %s not applied, %s uncertain, %s still open.",
		explain.Tally(c.GetOperations(), "operation"), explain.Number(c.GetCompleted()), explain.Number(c.GetFailed()),
		explain.Number(c.GetNotApplied()), explain.Number(c.GetUnresolved()), explain.Number(c.GetUnderWay())))
	p.paragraph("  ", fmt.Sprintf("%s recovered against %s unresolved; %s had a timeout.",
		explain.Number(c.GetRecovered()), explain.Number(c.GetUnresolved()), explain.Number(c.GetTimedOut())))
	p.paragraph("  ", fmt.Sprintf("Deliveries per operation: %s (%s).", explain.AuditMeanDeliveries(c), explain.AuditDeliveries(step)))
	if slices.Contains(step.GetOwners(), protocol.Anyone) {
		p.paragraph("  ", "Its callers hold no permits, so max_attempts does not apply to them.")
	}
}

func (p auditPrinter) entry(entry *pb.AuditEntry, examples int) {
	text := enum.Word(entry.GetKind())
	if n := entry.GetOperations(); n > 0 {
		text += " in " + explain.Tally(n, "operation")
	}
	p.paragraph("    ", text+": "+explain.AuditEntry(entry)+".")
	for _, key := range entry.GetExamples()[:min(examples, len(entry.GetExamples()))] {
		p.example("      ", key)
	}
}

func (p auditPrinter) example(indent string, key *pb.OperationKey) {
	fmt.Fprintln(p, indent+safe(explain.Show(key).Line(p.flags...)))
}
