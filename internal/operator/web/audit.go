package web

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"slices"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/duration"
)

// auditTimeout is about as long as a browser waits for a page.
const auditTimeout = 4 * time.Minute

var worstFirst = []pb.AuditResult{
	pb.AuditResult_AUDIT_RESULT_BREACHED, pb.AuditResult_AUDIT_RESULT_PARTIAL, pb.AuditResult_AUDIT_RESULT_CLEAN, pb.AuditResult_AUDIT_RESULT_EMPTY,
}

type auditPage struct {
	Steps, Periods []choice
	From, To       string

	Report  *pb.AuditReport
	Chart   *dayChart
	Problem *problem
}

func (s *site) showAudit(v *visit) error {
	since := cmp.Or(v.query("since"), "30d")
	page := auditPage{From: v.query("from"), To: v.query("to")}
	for _, c := range []choice{{Value: "1h", Label: "1 hour"}, {Value: "1d", Label: "24 hours"}, {Value: "7d", Label: "7 days"}, {Value: "30d", Label: "30 days"}} {
		c.Chosen = c.Value == since
		page.Periods = append(page.Periods, c)
	}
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

// PerOperation is the mean number of deliveries.
func (auditPage) PerOperation(c *pb.AuditCounts) string {
	if c.GetOperations() == 0 {
		return "–"
	}
	return fmt.Sprintf("%.3f", float64(c.GetDeliveries())/float64(c.GetOperations()))
}
