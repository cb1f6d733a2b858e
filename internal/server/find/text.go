package find

import (
	"bytes"
	"regexp"
	"slices"
	"strings"
	"unicode"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/fault"
)

// maxText is far above an ID's length, as the header that names a tenant may hold a signed token.
const maxText = 4096

// Text is all that a pasted text may mean.
type Text struct {
	spellings []string
	// references have no name where any will do.
	references []*pb.Reference
	traces     []string
	// tenants are the scopes that the proxy would make of the spellings.
	tenants []string
}

var (
	traceparent = regexp.MustCompile(`^(?:traceparent: *)?[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}$`)
	// longHex takes in UUIDs. A shorter text may be a word, whose case matters.
	longHex = regexp.MustCompile(`^[0-9a-fA-F-]{16,}$`)
	quotes  = [][2]string{{`"`, `"`}, {"'", "'"}, {"`", "`"}, {"“", "”"}, {"‘", "’"}}
)

// Parse refuses only a text that is blank or too long.
func Parse(pasted string) (Text, error) {
	switch {
	case len(pasted) > maxText:
		return Text{}, fault.BadRequest("the search is %d bytes long, over the limit of %d", len(pasted), maxText)
	case trim(pasted) == "":
		return Text{}, fault.BadRequest("the search is blank: give an ID, a reference, a provider's key, a trace ID, a scope or a tenant")
	}
	t := Text{spellings: spell(pasted)}
	for _, s := range t.spellings {
		t.tenants = append(t.tenants, ident.HeaderScope(s))
		t.references = append(t.references, &pb.Reference{Value: s})
		if name, value, named := strings.Cut(s, "="); named {
			for _, value := range spell(value) {
				t.references = append(t.references, &pb.Reference{Name: trim(name), Value: value})
			}
		}
		trace := strings.ToLower(s)
		if parts := traceparent.FindStringSubmatch(trace); parts != nil {
			trace = parts[1]
		}
		t.traces = append(t.traces, trace)
	}
	return t, nil
}

// spell returns a text with and without its blanks and quotes, which may be part of what was stored.
func spell(pasted string) []string {
	bare := trim(pasted)
	all := []string{pasted, bare}
	for _, q := range quotes {
		if inner, opened := strings.CutPrefix(bare, q[0]); opened && strings.HasSuffix(inner, q[1]) {
			inner = strings.TrimSuffix(inner, q[1])
			bare = trim(inner)
			all = append(all, inner, bare)
		}
	}
	if longHex.MatchString(bare) {
		all = append(all, strings.ToLower(bare), strings.ToUpper(bare))
	}
	slices.Sort(all)
	return slices.DeleteFunc(slices.Compact(all), func(s string) bool { return s == "" })
}

// trim also drops what a page or a chat adds unseen, such as a zero-width space.
func trim(s string) string {
	return strings.TrimFunc(s, func(r rune) bool { return unicode.IsSpace(r) || unicode.Is(unicode.Cf, r) })
}

// names are the spellings that an ID or a scope can have.
func (t Text) names() []string {
	return slices.DeleteFunc(slices.Clone(t.spellings), func(s string) bool { return ident.CheckText("", s) != nil })
}

// scopeDigest is all that an operation keeps of a scope which only its sender knew.
func scopeDigest(step, scope string) []byte {
	return ident.ScopeDigest(ident.ScopeTag(&pb.OperationKey{Step: step, Scope: scope}))
}

// terms lead to the matches by reference, provider's key, trace ID, or ID within a scope.
func (t Text) terms() (terms []int64) {
	for _, label := range slices.Concat(t.spellings, t.traces) {
		terms = append(terms, database.LabelTerm(label))
	}
	for _, ref := range t.references {
		terms = append(terms, database.ReferenceTerm(ref))
	}
	slices.Sort(terms)
	return slices.Compact(terms)
}

// scopes are those that the text may be or stand for.
func (t Text) scopes() []string { return slices.Concat(t.names(), t.tenants) }

// senderScopeTerms lead to the matches by their sender's scope, on steps with sender "*".
func (t Text) senderScopeTerms(steps []string) (terms []int64) {
	for _, scope := range t.scopes() {
		for _, step := range steps {
			terms = append(terms, database.LabelTerm(string(scopeDigest(step, scope))))
		}
	}
	return terms
}

// kinds says what the text is to op, which began under a. It is empty for an operation that does not match.
func (t Text) kinds(op *pb.Operation, a *pb.Agreement) (kinds []pb.MatchKind) {
	key, digest := op.GetKey(), op.GetReceiverFingerprint().GetScopeDigest()
	note := func(kind pb.MatchKind, matches bool) {
		if matches {
			kinds = append(kinds, kind)
		}
	}
	spelt := func(s string) bool { return slices.Contains(t.spellings, s) }
	inScope := func(scope string) bool {
		return scope == key.GetScope() || len(digest) > 0 && bytes.Equal(digest, scopeDigest(key.GetStep(), scope))
	}
	note(pb.MatchKind_MATCH_KIND_ID, spelt(key.GetId()))
	note(pb.MatchKind_MATCH_KIND_REFERENCE, slices.ContainsFunc(op.GetReferences(), t.isReference))
	// An operation that first sent a key of its own may have sent the derived one since.
	note(pb.MatchKind_MATCH_KIND_PROVIDER_KEY, spelt(op.GetSentKey()) || a.GetExternal() && spelt(ident.DerivedKey(key)))
	note(pb.MatchKind_MATCH_KIND_TRACE, slices.ContainsFunc(op.GetAttempts(), func(attempt *pb.Attempt) bool {
		return slices.Contains(t.traces, strings.ToLower(attempt.GetTraceId()))
	}))
	note(pb.MatchKind_MATCH_KIND_SCOPE, slices.ContainsFunc(t.spellings, inScope))
	note(pb.MatchKind_MATCH_KIND_TENANT, slices.ContainsFunc(t.tenants, inScope))
	return kinds
}

func (t Text) isReference(ref *pb.Reference) bool {
	return slices.ContainsFunc(t.references, func(r *pb.Reference) bool {
		return r.Value == ref.GetValue() && (r.Name == "" || r.Name == ref.GetName())
	})
}
