package cli

import (
	"bufio"
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/operator/verdictfile"
)

func printOperationsTable(cmd *cobra.Command, ops operationSeq, now time.Time) error {
	t := newTable(cmd.OutOrStdout(), "STEP", "SCOPE", "ID", "STATE", "AGE", "ATTEMPTS", "FINDINGS")
	rows := 0
	for op, err := range ops {
		if err != nil {
			return err
		}
		key := op.GetKey()
		t.row(key.GetStep(), cmp.Or(key.GetScope(), "-"), key.GetId(), explain.State(op), explain.Age(now, op.GetCreatedAt().AsTime()),
			fmt.Sprint(explain.Attempts(op)), cmp.Or(strings.Join(explain.Findings(op), ","), "-"))
		// Aligning a column holds its rows back, so a long table is aligned in parts.
		if rows++; rows%listPageSize == 0 {
			if err := t.Flush(); err != nil {
				return err
			}
		}
	}
	if rows == 0 {
		cmd.PrintErrln("No operation matches.")
		return nil
	}
	return t.Flush()
}

// printOperationsJSON holds one operation at a time. Output that was cut short is not valid JSON.
func printOperationsJSON(cmd *cobra.Command, ops operationSeq) error {
	const newLine = "\n    "
	w, separator, end := bufio.NewWriter(cmd.OutOrStdout()), "", ""
	fmt.Fprint(w, "{\n  \"operations\": [")
	for op, err := range ops {
		if err != nil {
			return err
		}
		var item strings.Builder
		if err := printJSON(&item, op); err != nil {
			return err
		}
		if _, err := fmt.Fprint(w, separator, newLine, strings.ReplaceAll(strings.TrimSpace(item.String()), "\n", newLine)); err != nil {
			return err
		}
		separator, end = ",", "\n  "
	}
	fmt.Fprint(w, end, "]\n}\n")
	return w.Flush()
}

func printOperationsCSV(cmd *cobra.Command, c *client, ops operationSeq) error {
	type revision struct {
		step   string
		number uint32
	}
	// Revisions never change, so each is read once.
	agreements := map[revision]*pb.Agreement{}
	w, rows := verdictfile.NewWriter(cmd.OutOrStdout()), 0
	for op, err := range ops {
		r := revision{op.GetKey().GetStep(), op.GetRevision()}
		if err == nil && agreements[r] == nil {
			agreements[r], err = c.agreement(cmd.Context(), r.step, r.number)
		}
		if err == nil {
			err = w.Write(op, agreements[r])
		}
		if err != nil {
			return fmt.Errorf("the export is incomplete: %w", err)
		}
		rows++
	}
	if err := w.Flush(); err != nil {
		return err
	}
	cmd.PrintErrf("Exported %s.\n", explain.Count(rows, "operation"))
	return nil
}
