package cli

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/duration"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

const (
	tableLimit   = 50
	listPageSize = 500
)

type listFlags struct {
	step, scope, reference     string
	states, findings           []string
	olderThan, newerThan       string
	newestFirst, csv, observed bool
	limit                      uint
}

func newOpsListCommand(server *clientFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List operations as a table, JSON or CSV",
		Long: "List the operations that match every filter given, oldest first.\n" +
			"The CSV is the file that `ops resolve --from` takes back.\n\n" +
			"A long listing is no snapshot: each page is read as it then stands. On a large ledger,\n" +
			"give --newer-than when you list a step that is seldom used, or all operations are read.",
		Example: "  retryledger ops list --state uncertain --older-than 10m\n" +
			"  retryledger ops list --reference invoice=8472\n" +
			"  retryledger ops list --step checkout/charge --state uncertain --csv > verdicts.csv",
		Args: arguments(),
	}
	var f listFlags
	flags := cmd.Flags()
	flags.StringVar(&f.step, "step", "", "only this `STEP`")
	flags.StringVar(&f.scope, "scope", "", "only this `SCOPE`; '' means those that have none")
	flags.StringSliceVar(&f.states, "state", nil, "only these `STATES`: pending, processing, completed, failed, not-applied, uncertain")
	flags.StringSliceVar(&f.findings, "finding", nil, "only those with one of these `FINDINGS`, such as passive_retry, or with any")
	flags.StringVar(&f.reference, "reference", "", "only those with this reference, as `[NAME=]VALUE`; write =a=b for the value a=b")
	flags.StringVar(&f.olderThan, "older-than", "", "only those made more than `AGE` ago, such as 10m, or before an RFC 3339 time")
	flags.StringVar(&f.newerThan, "newer-than", "", "only those made at most `AGE` ago, or since an RFC 3339 time")
	flags.BoolVar(&f.observed, "observed", false, "with --state uncertain: also those in observe mode, which wait for no verdict")
	flags.BoolVar(&f.newestFirst, "newest-first", false, "start with the newest")
	flags.UintVar(&f.limit, "limit", 0, fmt.Sprintf("stop after `N`; 0 means all (default %d for the table, all for JSON and CSV)", tableLimit))
	flags.BoolVar(&f.csv, "csv", false, "print CSV, with empty columns for verdicts")
	asJSON := addJSONFlag(cmd)
	cmd.RunE = server.connected(func(cmd *cobra.Command, c *client, _ []string) error {
		if f.csv && *asJSON {
			return wrongCall("give --json or --csv, not both")
		}
		if !f.csv && !*asJSON && !flags.Changed("limit") {
			f.limit = tableLimit
		}
		req, now, err := f.request(cmd, c)
		if err != nil {
			return err
		}
		var more bool
		ops := limited(c.operations(cmd.Context(), req), f.limit, &more)
		switch {
		case f.csv:
			err = printOperationsCSV(cmd, c, ops)
		case *asJSON:
			err = printOperationsJSON(cmd, ops)
		default:
			err = printOperationsTable(cmd, ops, now)
		}
		if err == nil && more {
			cmd.PrintErrf("Only the first %d are shown. --limit 0 shows all.\n", f.limit)
		}
		return err
	})
	return cmd
}

// request turns the flags into a filter, and returns the store's time with it.
func (f listFlags) request(cmd *cobra.Command, c *client) (*pb.ListOperationsRequest, time.Time, error) {
	req, err := f.filter(cmd.Flags().Changed)
	if err != nil {
		return nil, time.Time{}, err
	}
	older, err := parseAge("--older-than", f.olderThan)
	if err != nil {
		return nil, time.Time{}, err
	}
	newer, err := parseAge("--newer-than", f.newerThan)
	if err != nil {
		return nil, time.Time{}, err
	}
	if f.step != "" {
		if err := c.checkRegistered(cmd.Context(), f.step); err != nil {
			return nil, time.Time{}, err
		}
	}
	now, err := c.now(cmd.Context(), f.step)
	if err != nil {
		return nil, now, err
	}
	req.CreatedBefore, req.CreatedFrom = older(now), newer(now)
	if req.CreatedBefore != nil && req.CreatedFrom != nil && !req.CreatedFrom.AsTime().Before(req.CreatedBefore.AsTime()) {
		return nil, now, wrongCall("nothing is both older than %s and newer than %s", f.olderThan, f.newerThan)
	}
	return req, now, nil
}

func (f listFlags) filter(given func(flag string) bool) (*pb.ListOperationsRequest, error) {
	// An unset shell variable must not widen a list that goes on to get verdicts.
	for _, flag := range [][2]string{
		{"step", f.step}, {"state", strings.Join(f.states, "")}, {"finding", strings.Join(f.findings, "")},
		{"reference", f.reference}, {"older-than", f.olderThan}, {"newer-than", f.newerThan},
	} {
		if given(flag[0]) && flag[1] == "" {
			return nil, wrongCall("--%s is empty", flag[0])
		}
	}
	req := &pb.ListOperationsRequest{Step: f.step, NewestFirst: f.newestFirst, PageSize: listPageSize}
	req.SkipObservedDoubt = len(f.states) > 0 && !f.observed
	if f.limit > 0 && f.limit < listPageSize {
		req.PageSize = uint32(f.limit) + 1
	}
	if f.step != "" {
		if err := checkStep(f.step); err != nil {
			return nil, err
		}
	}
	if given("scope") {
		req.Scope = &f.scope
	}
	req.Reference = explain.ParseReference(f.reference)
	if err := cmp.Or(ident.CheckText("the scope", f.scope), ident.CheckText("the reference", req.GetReference().GetValue())); err != nil {
		return nil, wrongCall("%w", err)
	}
	for _, name := range f.states {
		state, err := explain.ParseState(name)
		if err != nil {
			return nil, wrongCall("--state: %w", err)
		}
		req.States = append(req.States, state)
	}
	for _, name := range f.findings {
		if enum.Normalize(name) == "any" {
			req.Findings = append(req.Findings, enum.Values[pb.FindingKind]()...)
			continue
		}
		kind, err := explain.ParseFinding(name)
		if err != nil {
			return nil, wrongCall("--finding: %w", err)
		}
		req.Findings = append(req.Findings, kind)
	}
	return req, nil
}

// parseAge reads an age or a time. Its function gives the moment meant, or nil for "".
func parseAge(flag, text string) (func(now time.Time) *timestamppb.Timestamp, error) {
	if text == "" {
		return func(time.Time) *timestamppb.Timestamp { return nil }, nil
	}
	if t, err := time.Parse(time.RFC3339, text); err == nil {
		return func(time.Time) *timestamppb.Timestamp { return timestamppb.New(t) }, nil
	}
	d, err := duration.Parse(text)
	if err != nil {
		return nil, wrongCall("%s takes an age such as 10m or 2d, or a time such as 2026-03-01T06:00:00Z, not %q", flag, text)
	}
	return func(now time.Time) *timestamppb.Timestamp { return timestamppb.New(now.Add(-d)) }, nil
}

// limited ends ops after limit of them, unless that is 0, and sets more if it cut any off.
func limited(ops operationSeq, limit uint, more *bool) operationSeq {
	return func(yield func(*pb.Operation, error) bool) {
		var n uint
		for op, err := range ops {
			if *more = err == nil && limit > 0 && n == limit; *more || !yield(op, err) {
				return
			}
			n++
		}
	}
}
