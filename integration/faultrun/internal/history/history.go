// Package history records what the parties of a fault run did and were told,
// and checks that against the effects and the ledger.
package history

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Now reads a clock that all processes on the machine share, and that never steps back.
func Now() time.Duration {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_MONOTONIC, &now); err != nil {
		panic(err)
	}
	return time.Duration(now.Nano())
}

// Result is what a party was told of an operation.
type Result string

// The results of calls and of reads.
const (
	Completed  Result = "completed"
	Failed     Result = "failed"
	NotApplied Result = "not applied"
	// Uncertain is the ledger's word that nobody knows.
	Uncertain Result = "uncertain"
	// Unanswered is no word at all. Unlike Uncertain, it may follow any other result.
	Unanswered Result = "unanswered"

	// Only a read has these.
	Missing    Result = "missing"
	Pending    Result = "pending"
	Processing Result = "processing"
)

// ResultOf is the result of a read that found a state.
func ResultOf(state pb.State) Result {
	return map[pb.State]Result{
		pb.State_STATE_UNSPECIFIED: Missing,
		pb.State_STATE_PENDING:     Pending,
		pb.State_STATE_PROCESSING:  Processing,
		pb.State_STATE_COMPLETED:   Completed,
		pb.State_STATE_FAILED:      Failed,
		pb.State_STATE_NOT_APPLIED: NotApplied,
		pb.State_STATE_UNCERTAIN:   Uncertain,
	}[state]
}

// Call is one guarded call, or one read of an operation's status.
type Call struct {
	// ID is unique over all steps.
	ID         string
	Start, End time.Duration
	Result     Result
	Read       bool `json:",omitempty"`
	// Charge is the reply to a call that completed.
	Charge string `json:",omitempty"`
	// Sends counts the requests that left, and LastSend is when the last did.
	Sends    int           `json:",omitempty"`
	LastSend time.Duration `json:",omitempty"`
}

// sealedThrough is the moment up to which, if the call was told NotApplied, no send may ever apply.
func (c Call) sealedThrough() time.Duration { return max(c.Start, c.LastSend) }

// Effect is work that really happened.
type Effect struct {
	ID, Charge string
	// Sent is when the request that caused it left its sender.
	Sent time.Duration
}

// Ack is a write that the ledger acknowledged. One of its last four fields is set.
type Ack struct {
	ID      string
	Version int64
	Attempt uint32

	Permit   string         `json:",omitempty"`
	Claimant string         `json:",omitempty"`
	Report   pb.Outcome     `json:",omitempty"`
	Verdict  pb.VerdictKind `json:",omitempty"`
}

// Line is one line of a party's log. One field is set.
type Line struct {
	Call *Call `json:",omitempty"`
	Ack  *Ack  `json:",omitempty"`
	// Unserved counts requests that the ledger failed to answer.
	Unserved int `json:",omitempty"`
}

// Append writes a line with one system call, so it survives a kill -9 of the writer.
func (l Line) Append(log *os.File) error { return json.NewEncoder(log).Encode(l) }

// Tail reads a log while it grows.
type Tail struct {
	File    io.Reader
	pending bytes.Buffer
}

// Next returns the new lines. It holds back one that has no end: its writer is
// still at it, or was killed.
func (t *Tail) Next() ([]Line, error) {
	if _, err := t.pending.ReadFrom(t.File); err != nil {
		return nil, err
	}
	var lines []Line
	for text := range bytes.Lines(t.pending.Next(bytes.LastIndexByte(t.pending.Bytes(), '\n') + 1)) {
		var line Line
		if err := json.Unmarshal(text, &line); err != nil {
			return nil, fmt.Errorf("read %q: %w", text, err)
		}
		lines = append(lines, line)
	}
	return lines, nil
}

// Operation is all that is known of one operation once a run is over.
type Operation struct {
	Calls   []Call
	Effects []Effect
	Acks    []Ack
	// Record is the ledger's, read after all else had ended. It is nil if there is none.
	Record *pb.Operation
}

// History holds operations by ID.
type History map[string]*Operation

// Of is the operation with an ID, which is added if it is new.
func (h History) Of(id string) *Operation {
	if h[id] == nil {
		h[id] = new(Operation)
	}
	return h[id]
}
