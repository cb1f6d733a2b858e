package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/operator/verdictfile"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/keyring"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// fileReport is what became of a verdict file. Scripts rely on its JSON form.
type fileReport struct {
	DryRun bool `json:"dryRun"`
	// Recorded counts by kind of verdict.
	Recorded        map[string]int `json:"recorded"`
	AlreadyRecorded int            `json:"alreadyRecorded"`
	Undecided       int            `json:"undecided"`
	Skipped         []notedRow     `json:"skipped"`
	// Contradictions are the recorded rows that went against a denial.
	Contradictions []notedRow `json:"contradictions,omitempty"`
	// Unanswered counts the rows left when the work stopped early.
	Unanswered int `json:"unanswered"`
}

type notedRow struct {
	Line    int         `json:"line"`
	Key     asProtoJSON `json:"key"`
	Reason  string      `json:"reason"`
	Message string      `json:"message"`

	name string
}

func (r *resolver) resolveFile(cmd *cobra.Command, c *client, defaults verdictfile.Defaults) error {
	file, items, err := r.readFile(cmd, c, defaults)
	if err != nil {
		return err
	}
	if file.Guessed {
		cmd.PrintErrln("The file is not UTF-8, so its why column is read as Windows-1252.")
	}
	report := fileReport{DryRun: r.dryRun, Recorded: map[string]int{}, Undecided: file.Undecided, Skipped: []notedRow{}}
	rows, progress := file.Rows, progress{w: cmd.ErrOrStderr()}
	var stopped error
	for len(rows) > 0 {
		n := batchLength(items)
		if stopped = report.send(cmd.Context(), c, r.keys, rows[:n], items[:n]); stopped != nil {
			break
		}
		rows, items = rows[n:], items[n:]
		progress.advance(n, fmt.Sprintf("of %d rows done", len(file.Rows)))
	}
	report.Unanswered = len(rows)

	err = printResult(cmd, *r.asJSON, report, report.text(r.from))
	switch {
	case stopped != nil:
		return fmt.Errorf("stopped at line %d: %w\nIt is safe to run the same command again", rows[0].Line, stopped)
	case len(report.Skipped) > 0:
		return fmt.Errorf("skipped %s", explain.Count(len(report.Skipped), "row"))
	}
	return err
}

// readFile makes the request of every row, or names every bad row.
func (r *resolver) readFile(cmd *cobra.Command, c *client, defaults verdictfile.Defaults) (verdictfile.File, []*pb.BatchItem, error) {
	data, err := readInput(cmd, r.from)
	if err != nil {
		return verdictfile.File{}, nil, err
	}
	file := verdictfile.Read(data, defaults)
	items := make([]*pb.BatchItem, len(file.Rows))
	for i, row := range file.Rows {
		if items[i], err = r.request(row); err != nil {
			file.Problems = append(file.Problems, verdictfile.Problem{Line: row.Line, Message: err.Error()})
		}
	}
	if len(file.Problems) == 0 {
		if file.Problems, err = r.checkRowKeys(cmd, c, file.Rows); err != nil {
			return file, nil, fmt.Errorf("nothing was recorded: %w", err)
		}
	}
	if len(file.Problems) == 0 {
		return file, items, nil
	}
	slices.SortFunc(file.Problems, func(a, b verdictfile.Problem) int { return cmp.Compare(a.Line, b.Line) })
	lines := []string{"nothing was recorded, as the file has " + explain.Count(len(file.Problems), "mistake") + ":"}
	for _, p := range file.Problems {
		lines = append(lines, linePrefix(r.from, p.Line)+p.Message)
	}
	return file, nil, errors.New(strings.Join(lines, "\n"))
}

// linePrefix starts a message about a line of a file, or for 0 about all of it.
func linePrefix(file string, line int) string {
	if line == 0 {
		return inputName(file) + ": "
	}
	return fmt.Sprintf("%s:%d: ", inputName(file), line)
}

// send resolves one batch of rows. After an error none of them is counted.
func (report *fileReport) send(ctx context.Context, c *client, keys *keyring.Ring, rows []verdictfile.Row, items []*pb.BatchItem) error {
	results, err := c.batchOfRows(ctx, items)
	if err != nil {
		return err
	}
	// A refusal may only mean that an earlier run recorded the row.
	var reads []*pb.BatchItem
	for i, result := range results {
		if result.GetResolve().GetAnswer().GetDecision() == pb.Decision_DECISION_REFUSED {
			reads = append(reads, statusItem(&pb.StatusRequest{Key: rows[i].Key, WithResult: rows[i].Reply != ""}))
		}
	}
	seen, err := c.batch(ctx, reads)
	if err != nil {
		return err
	}
	for i, row := range rows {
		failure, resp := results[i].GetError(), results[i].GetResolve()
		answer := resp.GetAnswer()
		switch {
		case failure.GetReason() == pb.Reason_REASON_UNKNOWN_OPERATION:
			report.skip(row, failure.GetReason(), explain.NotFound)
		case failure != nil:
			report.skip(row, failure.GetReason(), failure.GetMessage())
		case answer.GetDecision() == pb.Decision_DECISION_RECORDED && resp.GetStanding() != nil:
			report.AlreadyRecorded++
		case answer.GetDecision() == pb.Decision_DECISION_RECORDED:
			report.Recorded[explain.Verdict(row.Kind)]++
			if resp.GetContradiction() {
				message := explain.Contradiction(answer.GetSuccessor())
				report.Contradictions = append(report.Contradictions, notedRow{row.Line, asProtoJSON{row.Key}, "CONTRADICTION", message, explain.Key(row.Key)})
			}
		default:
			current := seen[0].GetStatus()
			seen = seen[1:]
			if hasVerdict(keys, current, items[i].GetResolve()) {
				report.AlreadyRecorded++
			} else {
				report.skip(row, answer.GetReason(), explain.Refusal(row.Kind, resp, current.GetNow().AsTime()))
			}
		}
	}
	return nil
}

// batchOfRows is batch, but an item's error fails the whole of it. The exceptions are the
// errors that concern one row alone, and prove that it was not recorded.
func (c *client) batchOfRows(ctx context.Context, items []*pb.BatchItem) ([]*pb.BatchResult, error) {
	ofOneRow := []pb.Reason{pb.Reason_REASON_UNKNOWN_OPERATION, pb.Reason_REASON_UNKNOWN_STEP, pb.Reason_REASON_NEWER_RECORD}
	results, err := c.batch(ctx, items)
	for _, result := range results {
		if failure := result.GetError(); failure != nil && !slices.Contains(ofOneRow, failure.GetReason()) {
			return nil, errors.New(failure.GetMessage())
		}
	}
	return results, err
}

// hasVerdict reports whether an operation already has the verdict of req.
func hasVerdict(keys *keyring.Ring, current *pb.StatusResponse, req *pb.ResolveRequest) bool {
	// A contradiction leaves a stored result as it was.
	if current.GetResult() != nil && !protocol.Contradicted(current.GetOperation()) {
		// One reply never encrypts to the same bytes twice.
		stored, storedErr := keys.Decode(req.GetKey(), current.GetResult())
		given, givenErr := keys.Decode(req.GetKey(), req.GetResult())
		if storedErr != nil || givenErr != nil || !proto.Equal(stored, given) {
			return false
		}
	}
	return slices.ContainsFunc(current.GetOperation().GetVerdicts(), func(v *pb.Verdict) bool {
		return v.GetKind() == req.GetKind() && v.GetExaminedVersion() == req.GetExaminedVersion()
	})
}

func (report *fileReport) skip(row verdictfile.Row, reason pb.Reason, message string) {
	report.Skipped = append(report.Skipped, notedRow{row.Line, asProtoJSON{row.Key}, rpcerr.Name(reason), message, explain.Key(row.Key)})
}

func (report *fileReport) text(file string) string {
	var b strings.Builder
	for _, row := range report.Skipped {
		fmt.Fprintln(&b, safe(fmt.Sprintf("%sskipped %s. %s", linePrefix(file, row.Line), row.name, row.Message)))
	}
	for _, row := range report.Contradictions {
		fmt.Fprintln(&b, safe(fmt.Sprintf("%s%s. %s", linePrefix(file, row.Line), row.name, row.Message)))
	}
	total, kinds := 0, []string{}
	for _, kind := range slices.Sorted(maps.Keys(report.Recorded)) {
		total += report.Recorded[kind]
		kinds = append(kinds, fmt.Sprintf("%d %s", report.Recorded[kind], kind))
	}
	verb := "Recorded"
	if report.DryRun {
		verb = "Dry run: would record"
	}
	fmt.Fprintf(&b, "%s %s", verb, explain.Count(total, "verdict"))
	if total > 0 {
		fmt.Fprintf(&b, " (%s)", strings.Join(kinds, ", "))
	}
	for _, part := range []struct {
		count int
		what  string
	}{
		{report.AlreadyRecorded, "already recorded"},
		{len(report.Skipped), "skipped"},
		{report.Undecided, "with no verdict left alone"},
		{report.Unanswered, "unanswered"},
	} {
		if part.count > 0 {
			fmt.Fprintf(&b, "; %d %s", part.count, part.what)
		}
	}
	return b.String() + ".\n"
}
