// Package explain puts an operation's record into words: what happened, what
// to do next, and why a verdict was refused. It does no I/O and no formatting.
// Its text quotes stored values as they are, so callers escape it for their medium.
package explain

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/duration"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

// NotFound is what to say of an operation that the ledger does not hold.
const NotFound = "The ledger has no record of it, which proves nothing about the work: the step, scope or ID " +
	"may be misspelt, the call may have bypassed the guard, or the record may have passed keep_log."

// Verdict names a kind of verdict as --as takes it: "not-applied".
func Verdict(k pb.VerdictKind) string { return strings.ReplaceAll(enum.Word(k), "_", "-") }

// State names op's state. The successor is part of it, since the work may have applied there.
func State(op *pb.Operation) string { return StateWith(op.GetState(), op.GetSuccessor()) }

// StateWith is [State] for a state and a successor, which may be empty.
func StateWith(state pb.State, successor string) string {
	if successor == "" {
		return enum.Name(state)
	}
	return enum.Name(state) + ", continued as " + successor
}

// Findings names the kinds of finding in op, each once.
func Findings(op *pb.Operation) []string {
	var names []string
	for _, f := range op.GetFindings() {
		if name := enum.Word(f.GetKind()); !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	return names
}

// Attempts counts op's attempts, with those that its log no longer lists.
func Attempts(op *pb.Operation) uint32 {
	if attempts := op.GetAttempts(); len(attempts) > 0 {
		return attempts[len(attempts)-1].GetNumber()
	}
	return 0
}

// References spells op's references as NAME=VALUE.
func References(op *pb.Operation) []string {
	var pairs []string
	for _, ref := range op.GetReferences() {
		pairs = append(pairs, ref.GetName()+"="+ref.GetValue())
	}
	return pairs
}

// Key names an operation within a sentence.
func Key(key *pb.OperationKey) string {
	name := key.GetStep() + " " + Quote(key.GetId())
	if key.GetScope() != "" {
		name += " in scope " + Quote(key.GetScope())
	}
	return name
}

// Time writes a moment to the second, in UTC, so that everybody on a call reads the same.
func Time(t time.Time) string { return t.UTC().Format(time.DateTime) + " UTC" }

// Span writes a length of time no more exactly than a person needs.
func Span(d time.Duration) string {
	unit := time.Hour
	switch d = max(d, 0); {
	case d < time.Millisecond:
		unit = time.Microsecond
	case d < 10*time.Second:
		unit = time.Millisecond
	case d < time.Hour:
		unit = time.Second
	case d < 2*duration.Day:
		unit = time.Minute
	}
	return duration.Format(d.Round(unit))
}

// Age is the [Span] from since to now, in whole seconds.
func Age(now, since time.Time) string { return Span(now.Sub(since).Truncate(time.Second)) }

// Count writes "1 attempt" or "2 attempts".
func Count[N int | uint32](n N, noun string) string {
	return fmt.Sprintf("%d %s", n, english.PluralWord(int(n), noun, ""))
}

// Number writes a count with its thousands apart: "1,000,000".
func Number(n uint64) string { return humanize.Comma(int64(n)) }

// Tally is [Count] for numbers that may be large.
func Tally(n uint64, noun string) string { return english.Plural(int(n), noun, "") }

// Body says whether a settled operation has its result, or why not. It is
// empty for an operation that is not settled.
func Body(b pb.Body) string {
	return map[pb.Body]string{
		pb.Body_BODY_STORED:     "stored",
		pb.Body_BODY_TOO_LARGE:  "too large to store",
		pb.Body_BODY_NOT_STORED: "not stored",
		pb.Body_BODY_EXPIRED:    "past keep_result",
		pb.Body_BODY_ERASED:     "erased",
	}[b]
}

// Sender names the step's sender within a sentence.
func Sender(a *pb.Agreement) string {
	if protocol.FromAnyone(a) {
		return "the caller"
	}
	return a.GetSender()
}

// Owner names the side that may retry the step.
func Owner(a *pb.Agreement) string {
	if protocol.FromAnyone(a) {
		return Sender(a)
	}
	return protocol.Owner(a)
}

// SentKey is the idempotency key that op's third party was sent. It is empty if there is none.
func SentKey(op *pb.Operation, a *pb.Agreement) string {
	if !a.GetExternal() {
		return ""
	}
	return protocol.ProviderKey(op)
}
