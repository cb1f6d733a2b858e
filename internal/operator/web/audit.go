package web

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/duration"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

// auditTimeout is about as long as a browser waits for a page.
const auditTimeout = 4 * time.Minute

var worstFirst = []pb.AuditResult{
	pb.AuditResult_AUDIT_RESULT_BREACHED, pb.AuditResult_AUDIT_RESULT_PARTIAL, pb.AuditResult_AUDIT_RESULT_CLEAN, pb.AuditResult_AUDIT_RESULT_EMPTY,
}

type auditPage struct {
	Steps []choice
	// Periods have their URLs as values. None is chosen if the report is by dates.
	Periods         []choice
	Since, From, To string

	Report  *pb.AuditReport
	Chart   *dayChart
	Problem *problem
}

func (s *site) showAudit(v *visit) error {
	since := cmp.Or(v.query("since"), "30d")
	page := auditPage{Since: since, From: v.query("from"), To: v.query("to")}
	page.Periods = periods(v.query("step"), since, page.From, page.To)
	var err error
	if page.Steps, err = s.stepChoices(v.r.Context(), v.query("step")); err != nil {
		return err
	}
	if page.Report, err = s.audit(v, since); err != nil {
		page.Problem = problemOf(err)
	} else {
		page.Chart = newDayChart(page.Report)
		slices.SortStableFunc(page.Report.Steps, func(a, b *pb.StepAudit) int {
			return slices.Index(worstFirst, a.GetResult()) - slices.Index(worstFirst, b.GetResult())
		})
	}
	return v.render(page.Problem.status(), "audit", page)
}

// periods offers the usual ones, and names the one in use if that is another.
func periods(step, since, from, to string) []choice {
	length, err := duration.Parse(since)
	inUse := err == nil && from == ""
	var choices []choice
	for _, usual := range []struct {
		length time.Duration
		label  string
	}{{time.Hour, "hour"}, {duration.Day, "24 hours"}, {7 * duration.Day, "7 days"}, {30 * duration.Day, "30 days"}} {
		choices = append(choices, choice{
			Value: address("/audit", "step", step, "since", duration.Format(usual.length)), Label: "The last " + usual.label,
			Chosen: inUse && to == "" && length == usual.length,
		})
	}
	if inUse && !slices.ContainsFunc(choices, func(c choice) bool { return c.Chosen }) {
		label := duration.Format(length)
		if length%duration.Day == 0 {
			label = explain.Count(int(length/duration.Day), "day")
		}
		if to == "" {
			label = "The last " + label
		} else {
			label += " through " + to
		}
		choices = append(choices, choice{Value: address("/audit", "step", step, "since", since, "to", to), Label: label, Chosen: true})
	}
	return choices
}

func (s *site) audit(v *visit, since string) (*pb.AuditReport, error) {
	length, err := duration.Parse(since)
	if err != nil {
		return nil, refuse(http.StatusBadRequest, "The period: %v.", err)
	}
	req := &pb.AuditRequest{Step: v.query("step"), Start: &pb.AuditRequest_Since{Since: durationpb.New(length)}}
	for _, name := range []string{"from", "to"} {
		day, err := time.Parse(time.DateOnly, v.query(name))
		switch {
		case v.query(name) == "":
		case err != nil:
			return nil, refuse(http.StatusBadRequest, "%.40q is not a date such as 2026-01-31.", v.query(name))
		case name == "from":
			req.Start = &pb.AuditRequest_From{From: timestamppb.New(day)}
		default:
			req.To = timestamppb.New(day.Add(duration.Day))
		}
	}
	ctx, cancel := context.WithTimeout(v.r.Context(), auditTimeout)
	defer cancel()
	// If the deadline cannot be moved, the server's own still holds.
	_ = http.NewResponseController(v.w).SetWriteDeadline(time.Now().Add(auditTimeout + time.Minute))
	report, err := s.Audit(ctx, req)
	if err != nil && ctx.Err() != nil {
		return nil, refuse(http.StatusGatewayTimeout, "The audit took over %s. Choose a shorter period or one step, or run `retryledger audit`.", duration.Format(auditTimeout))
	}
	return report, err
}

// entry is one of an audit's, with the way to the operations that its examples leave out.
type entry struct {
	*pb.AuditEntry
	RestURL string
}

// Entries adds to a step's entries the links to their operations.
func (p auditPage) Entries(step string, found []*pb.AuditEntry) []entry {
	entries := make([]entry, len(found))
	for i, e := range found {
		entries[i].AuditEntry = e
		if e.GetOperations() <= uint64(len(e.GetExamples())) {
			continue
		}
		f := filter{
			"state": anyState, "step": step,
			"from": p.Report.GetFrom().AsTime().Format(time.RFC3339Nano), "before": p.Report.GetTo().AsTime().Format(time.RFC3339Nano),
		}
		switch kind, word := e.GetKind(), enum.Word(e.GetKind()); {
		case kind == pb.AuditKind_AUDIT_KIND_UNENFORCED_RERUN:
			// These count in the period of the rerun, whenever they began.
			entries[i].RestURL = f.URL("finding", word, "from", "")
		case enum.Named[pb.FindingKind](enum.Name(kind)) != 0:
			// Findings have an index.
			entries[i].RestURL = f.URL("finding", word)
		case kind == pb.AuditKind_AUDIT_KIND_MISSING_POST, kind == pb.AuditKind_AUDIT_KIND_WRONG_POST, kind == pb.AuditKind_AUDIT_KIND_ID_MISMATCH:
			// No log shows these, so the rest are among all of the step's.
			entries[i].RestURL = f.URL()
		default:
			entries[i].RestURL = f.URL("audit", word)
		}
	}
	return entries
}
