package database

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

// ErrCollision means that two operations have one hash, or that a row was moved.
var ErrCollision = fmt.Errorf("%w: a row holds another operation than its key names", fault.ErrDamaged)

// Decode reads a row. The zero Row is the zero Record.
func Decode(row store.Row) (ledger.Record, error) {
	if row.Version == 0 {
		return ledger.Record{}, nil
	}
	r := ledger.Record{Operation: &pb.Operation{}}
	err := proto.Unmarshal(row.Record, r.Operation)
	if err == nil && (row.Result != nil || r.Operation.GetBody() == pb.Body_BODY_STORED) {
		r.Result = &pb.Result{}
		err = proto.Unmarshal(row.Result, r.Result)
	}
	switch {
	case err != nil:
		return ledger.Record{}, fmt.Errorf("%w: row %x: %w", fault.ErrDamaged, row.Key, err)
	case r.Version() != row.Version:
		return ledger.Record{}, fmt.Errorf("%w: row %x and its record differ in version", fault.ErrDamaged, row.Key)
	}
	return r, nil
}

// Encode is the write that turns before into after.
func Encode(key store.Key, before, after ledger.Record, a *pb.Agreement) (w store.Write, err error) {
	w.Key, w.Expected = key, before.Version()
	op := after.Operation
	if op == nil {
		w.Delete = true
		return w, nil
	}
	w.Version, w.CreatedAt = op.GetVersion(), op.GetCreatedAt().AsTime()
	w.Step, w.Scope, w.State = op.GetKey().GetStep(), ScopeHash(op.GetKey().GetScope()), int32(op.GetState())
	w.InspectAt, w.Urgency = nextTurn(op, a)
	w.Terms = terms(op, a)
	w.DueAt = RoundUp(ledger.Due(op, a)) // so that no row is due before its record
	for _, f := range op.GetFindings() {
		w.Findings |= FindingBit(f.GetKind())
	}
	if ledger.ObservedDoubt(op, a) {
		w.Findings |= store.Unattended
	}
	w.KeepResult = before.Operation != nil && after.Result == before.Result
	if !w.KeepResult && after.Result != nil {
		if w.Result, err = proto.Marshal(after.Result); err != nil {
			return w, err
		}
	}
	w.Record, err = proto.Marshal(op)
	return w, err
}

// RoundUp is the first time from t on that a store can hold.
func RoundUp(t time.Time) time.Time { return t.Add(time.Microsecond - 1).Truncate(time.Microsecond) }

// FindingBit is a kind's bit in a row's Findings.
func FindingBit(kind pb.FindingKind) int32 { return 1 << uint32(kind) }

func terms(op *pb.Operation, a *pb.Agreement) []int64 {
	var terms []int64
	for _, hash := range ledger.FoundBy(op, a) {
		terms = append(terms, RequestTerm(hash))
	}
	for _, ref := range op.GetReferences() {
		terms = append(terms, ReferenceTerm(ref))
	}
	if op.GetParent() != nil {
		terms = append(terms, ParentTerm(op.GetParent()))
	}
	if op.GetKey().GetScope() == "" && len(op.GetReceiverFingerprint().GetScopeDigest()) > 0 {
		terms = append(terms, SenderScopeTerm(op.GetKey().GetStep()))
	}
	if op.GetErasure() != nil {
		terms = append(terms, ErasedTerm)
	}
	terms = appendLabels(terms, op, a)
	slices.Sort(terms)
	return slices.Compact(terms)
}

// appendLabels adds the terms by which a search finds op. An ordinary operation has none:
// with no scope, its ID and a step give its key.
func appendLabels(terms []int64, op *pb.Operation, a *pb.Agreement) []int64 {
	key := op.GetKey()
	if key.GetScope() != "" {
		terms = append(terms, LabelTerm(key.GetId()))
	}
	if a.GetExternal() {
		terms = append(terms, LabelTerm(ident.DerivedKey(key)))
	}
	if sent := op.GetSentKey(); sent != "" && sent != key.GetId() {
		terms = append(terms, LabelTerm(sent))
	}
	for _, attempt := range op.GetAttempts() {
		if trace := attempt.GetTraceId(); trace != "" {
			terms = append(terms, LabelTerm(strings.ToLower(trace)))
		}
	}
	if digest := op.GetReceiverFingerprint().GetScopeDigest(); len(digest) > 0 {
		terms = append(terms, LabelTerm(string(digest)))
	}
	return terms
}

// LabelTerm marks the operations that have a text as their ID in a scope, a key for their provider,
// a trace ID in lower case, or the digest of their sender's scope.
func LabelTerm(text string) int64 { return shortHash("label", text) }

// ErasedTerm marks the operations that were erased.
var ErasedTerm = shortHash("erased")

// SenderScopeTerm marks a step's operations whose scope only their sender knows.
func SenderScopeTerm(step string) int64 { return shortHash("sender scope", step) }

// ReferenceTerm leaves out the name, which a search may not know.
func ReferenceTerm(ref *pb.Reference) int64 { return shortHash("reference", ref.GetValue()) }

// ParentTerm marks an operation's children.
func ParentTerm(key *pb.OperationKey) int64 {
	return shortHash("parent", key.GetStep(), key.GetScope(), key.GetId())
}

// RequestTerm marks the operations that a new one with that request may duplicate.
func RequestTerm(hash ledger.RequestHash) int64 { return shortHash("request", string(hash[:])) }

// ScopeHash is a scope as a row holds it.
func ScopeHash(scope string) int64 {
	if scope == "" {
		return 0
	}
	return shortHash("scope", scope)
}

// shortHash is never 0. Whatever it finds must be compared again in full.
func shortHash(parts ...string) int64 {
	sum := ident.Sum(parts...)
	return int64(binary.BigEndian.Uint64(sum[:]) | 1)
}
