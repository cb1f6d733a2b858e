package cli

import (
	"context"
	"errors"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/duration"
)

type auditFlags struct {
	since, from, to, step string
	strict                bool
}

func newAuditCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "audit",
		Short: "Check a period's operations against their agreements",
		Long: "Check, for each step, that no retries overlapped, that every attempt log is complete\n" +
			"with matching IDs and unchanged payloads, and that the thread says who was to retry.\n" +
			"List as suspects the operations that may repeat another under a new ID.\n\n" +
			"The exit status is 3 if there is a breach. A period that is partly purged, was only\n" +
			"observed, has suspects or holds nothing is reported as such; with --strict its\n" +
			"status is 3 too.\n\n" +
			"Where the server has access tokens, it needs a viewer's or an operator's. --timeout\n" +
			"limits a silence of the server, and not the whole audit.",
		Example: "  retryledger audit\n" +
			"  retryledger audit --since 7d --step checkout/charge\n" +
			"  retryledger audit --from 2026-03-01 --to 2026-03-31 --strict --json",
		Args: arguments(),
	}
	var f auditFlags
	server, asJSON, flags := addClientFlags(cmd), addJSONFlag(cmd), cmd.Flags()
	flags.StringVar(&f.since, "since", "", "audit the last `AGE`, such as 12h or 7d (default 30d)")
	flags.StringVar(&f.from, "from", "", "start at this `TIME`: a date in UTC, or an RFC 3339 time")
	flags.StringVar(&f.to, "to", "", "end with this date, or just before this `TIME` (default now)")
	flags.StringVar(&f.step, "step", "", "only this `STEP`")
	flags.BoolVar(&f.strict, "strict", false, "exit with 3 unless every step is clean, which one with no operation is not")
	cmd.RunE = server.connected(func(cmd *cobra.Command, c *client, _ []string) error {
		req, err := f.request(flags.Changed)
		if err != nil {
			return err
		}
		report, err := runAudit(cmd, server, c, req)
		if err != nil {
			return err
		}
		err = printResult(cmd, *asJSON, report, auditText(report, server.repeatable()))
		if err == nil && f.fails(report) {
			return errFindings
		}
		return err
	})
	return cmd
}

func (f auditFlags) fails(report *pb.AuditReport) bool {
	clean := report.GetResult() == pb.AuditResult_AUDIT_RESULT_CLEAN
	for _, step := range report.GetSteps() {
		clean = clean && step.GetResult() == pb.AuditResult_AUDIT_RESULT_CLEAN
	}
	return report.GetResult() == pb.AuditResult_AUDIT_RESULT_BREACHED || f.strict && !clean
}

func (f auditFlags) request(given func(flag string) bool) (*pb.AuditRequest, error) {
	req := &pb.AuditRequest{Step: f.step}
	if given("step") {
		if err := checkStep(f.step); err != nil {
			return nil, err
		}
	}
	if given("to") {
		to, err := parseMoment("--to", f.to, duration.Day)
		if err != nil {
			return nil, err
		}
		req.To = timestamppb.New(to)
	}
	switch {
	case given("since") && (given("from") || given("to")):
		return nil, wrongCall("give --since, or --from and --to, not both")
	case given("since"):
		since, err := duration.Parse(f.since)
		if err != nil {
			return nil, wrongCall("--since: %w; a date goes with --from", err)
		}
		if since == 0 {
			return nil, wrongCall("--since must be above zero")
		}
		req.Start = &pb.AuditRequest_Since{Since: durationpb.New(since)}
	case given("from"):
		from, err := parseMoment("--from", f.from, 0)
		if err != nil {
			return nil, err
		}
		if req.To != nil && !from.Before(req.To.AsTime()) {
			return nil, wrongCall("--from %s is not before --to %s", f.from, f.to)
		}
		req.Start = &pb.AuditRequest_From{From: timestamppb.New(from)}
	case given("to"):
		return nil, wrongCall("--to needs --from")
	}
	return req, nil
}

// parseMoment reads a time with its zone, as RFC 3339 or as a report prints it,
// or a date in UTC, to which it adds intoDay.
func parseMoment(flag, text string, intoDay time.Duration) (time.Time, error) {
	text = strings.TrimSpace(text)
	if day, err := time.Parse(time.DateOnly, text); err == nil {
		return day.Add(intoDay), nil
	}
	for _, layout := range []string{time.RFC3339, "2006-01-02 15:04:05Z07:00", "2006-01-02T15:04Z07:00", "2006-01-02 15:04:05 UTC"} {
		if t, err := time.Parse(layout, text); err == nil {
			return t, nil
		}
	}
	return time.Time{}, wrongCall("%s takes a date such as 2026-03-01, or a time with its zone such as 2026-03-01T06:00:00Z, not %q", flag, text)
}

// runAudit follows an audit to its report. --timeout bounds each silence, not the whole.
func runAudit(cmd *cobra.Command, server *clientFlags, c *client, req *pb.AuditRequest) (*pb.AuditReport, error) {
	ctx, cancel := context.WithCancel(cmd.Context())
	defer cancel()
	silence := time.AfterFunc(server.timeout, cancel)
	defer silence.Stop()
	stream, err := pb.NewAuditorClient(c).Audit(ctx, req)
	for err == nil {
		var resp *pb.AuditResponse
		if resp, err = stream.Recv(); resp.GetReport() != nil {
			return resp.GetReport(), nil
		}
		silence.Reset(server.timeout)
		if p := resp.GetProgress(); p.GetOperations() > 0 {
			cmd.PrintErrf("Read %s, up to %s.\n", explain.Tally(p.GetOperations(), "operation"), explain.Time(p.GetReached().AsTime()))
		}
	}
	st := status.Convert(err)
	switch {
	case errors.Is(err, io.EOF):
		return nil, errors.New("the server ended the audit without a report")
	case ctx.Err() != nil && cmd.Context().Err() == nil:
		st = status.New(codes.DeadlineExceeded, "")
	}
	return nil, callError{st, server.describe(st)}
}
