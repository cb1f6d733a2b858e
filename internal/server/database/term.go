package database

import (
	"encoding/binary"
	"slices"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/ledger"
)

// terms are the hashes by which a search finds op's row.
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

// appendLabels adds the terms by which a pasted text finds op. An ordinary operation has none:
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
