package cli

import (
	"cmp"
	"fmt"
	"os"
	"slices"

	"github.com/spf13/cobra"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/operator/verdictfile"
	"github.com/retryledger/retryledger/internal/protocol/keyring"
)

func (r *resolver) readKeys(file string) error {
	text, err := os.ReadFile(file)
	if err == nil {
		r.keys, err = keyring.Parse(text)
	}
	return err
}

// keyOf names the key that an operation's services used, or is empty.
func keyOf(op *pb.Operation) string {
	return cmp.Or(op.GetReceiverFingerprint().GetKeyId(), op.GetSenderFingerprint().GetKeyId())
}

// checkKeys refuses a reply that the ledger could read or that callers could
// not, as a verdict cannot be taken back.
func (r *resolver) checkKeys(op *pb.Operation) error {
	name := keyOf(op)
	switch err := r.keys.Require(name); {
	case err == nil:
		return nil
	case r.keys == nil:
		return fmt.Errorf("the operation is stored under the key %q, but its reply would be in the clear: give its services' --key-ring", name)
	default:
		return fmt.Errorf("%w: give its services' --key-ring", err)
	}
}

// warnOfUnkeyed does not refuse, since a ring may be newer than the operations.
func (r *resolver) warnOfUnkeyed(cmd *cobra.Command, ops ...*pb.Operation) {
	unkeyed := 0
	for _, op := range ops {
		if r.keys != nil && keyOf(op) == "" {
			unkeyed++
		}
	}
	if unkeyed > 0 {
		cmd.PrintErrf("%s began without a key ring. Only callers that have this one can read a reply that it encrypts.\n", explain.Count(unkeyed, "operation"))
	}
}

// checkRowKeys applies checkKeys to every row that has a reply.
func (r *resolver) checkRowKeys(cmd *cobra.Command, c *client, rows []verdictfile.Row) ([]verdictfile.Problem, error) {
	var (
		found    []*pb.Operation
		problems []verdictfile.Problem
	)
	withReply := slices.DeleteFunc(slices.Clone(rows), func(row verdictfile.Row) bool { return row.Reply == "" })
	for rows := range slices.Chunk(withReply, batchItems) {
		var reads []*pb.BatchItem
		for _, row := range rows {
			reads = append(reads, statusItem(&pb.StatusRequest{Key: row.Key}))
		}
		results, err := c.batchOfRows(cmd.Context(), reads)
		if err != nil {
			return nil, err
		}
		for i, result := range results {
			if result.GetError() != nil {
				continue // its verdict fails likewise, and is reported then
			}
			op := result.GetStatus().GetOperation()
			found = append(found, op)
			if err := r.checkKeys(op); err != nil {
				problems = append(problems, verdictfile.Problem{Line: rows[i].Line, Message: err.Error()})
			}
		}
	}
	r.warnOfUnkeyed(cmd, found...)
	return problems, nil
}
