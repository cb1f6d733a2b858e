// Package verdictfile writes operations as CSV for a person to decide, and
// reads that file back, with its verdicts, however a spreadsheet saved it.
package verdictfile

import (
	"encoding/csv"
	"io"
	"strconv"
	"strings"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
)

// The columns that are read back.
const (
	columnStep    = "step"
	columnScope   = "scope"
	columnID      = "id"
	columnVerdict = "verdict"
	columnWhy     = "why"
	columnReply   = "reply"
	columnVersion = "version"
	columnCheck   = "check"
)

// The check comes last, so that a row that was cut short or shifted fails it.
var header = []string{
	columnStep, columnScope, columnID, columnVerdict, columnWhy, columnReply,
	"state", "created_at", "state_since", "attempts", "findings", "references", "derived_key",
	columnVersion, columnCheck,
}

// Writer writes one row for each operation, with its verdict left empty.
type Writer struct{ csv *csv.Writer }

// NewWriter starts a file. Nothing is certain to reach w before Flush.
func NewWriter(w io.Writer) Writer {
	out := Writer{csv.NewWriter(w)}
	_ = out.csv.Write(header) // Flush reports the error
	return out
}

// Write adds op, which began under the agreement a.
func (w Writer) Write(op *pb.Operation, a *pb.Agreement) error {
	key, version := op.GetKey(), strconv.FormatInt(op.GetVersion(), 10)
	return w.csv.Write([]string{
		protect(key.GetStep()), protect(key.GetScope()), protect(key.GetId()), "", "", "",
		explain.State(op),
		op.GetCreatedAt().AsTime().Format(time.RFC3339),
		op.GetStateSince().AsTime().Format(time.RFC3339),
		strconv.FormatUint(uint64(explain.Attempts(op)), 10),
		strings.Join(explain.Findings(op), " "),
		protect(strings.Join(explain.References(op), " ")),
		protect(explain.SentKey(op, a)),
		protect(version),
		check(key.GetStep(), key.GetScope(), key.GetId(), version),
	})
}

// Flush writes what is buffered.
func (w Writer) Flush() error {
	w.csv.Flush()
	return w.csv.Error()
}
