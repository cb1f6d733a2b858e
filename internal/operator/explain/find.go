package explain

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/duration"
)

// Answer is what a search came to.
type Answer struct {
	// Headline says whether the work applied, with no full stop.
	Headline string
	// Paragraphs say why, and what the search could not see. There is at least one.
	Paragraphs []string
	// Explains means that they include the [Why] of the only match.
	Explains bool
}

// Found answers a search.
func Found(resp *pb.FindOperationsResponse) Answer {
	matches, a := resp.GetMatches(), Answer{Headline: Effect(resp.GetEffect())}
	say := func(format string, args ...any) { a.Paragraphs = append(a.Paragraphs, fmt.Sprintf(format, args...)) }
	complete := !resp.GetMore() && !resp.GetIndexing()
	if resp.GetIndexing() {
		say("The search is not complete: some operations that an older release wrote are not indexed yet, and may match. " +
			"Try again later, or look the operation up by its step, scope and ID.")
	}
	switch {
	case resp.GetMore() && len(matches) == 0:
		say("The search is not complete, as too many operations have this value under another name. Search for something narrower, such as an ID.")
	case resp.GetMore():
		say("The list was cut short, so others may match. Of those shown: %s. Search for something narrower, such as an ID.", effects(matches))
	case len(matches) == 1:
		a.Explains = true
		say("The search found %s. %s", Key(matches[0].GetOperation().GetKey()), Why(matches[0]))
	case resp.GetEffect() == pb.Effect_EFFECT_MIXED:
		a.Headline = effects(matches)
		say("The search found %d operations, and they differ. Look for the one that you mean.", len(matches))
	case len(matches) > 1:
		say("The search found %d operations, and each is %s. They may be separate pieces of work.", len(matches), sharedEffectWords[matches[0].GetEffect()])
	case complete:
		say("No operation matches.")
	}
	if len(matches) == 0 {
		say("That does not prove \"not applied\": the text may be misspelt, the call may have bypassed the guard, "+
			"a reference may have been erased, or the record may be gone.%s", retention(resp))
	} else if resp.GetEffect() == pb.Effect_EFFECT_NOT_APPLIED {
		say("This covers only what is on record with this text, and not the same work under another ID.%s", retention(resp))
	}
	return a
}

var sharedEffectWords = map[pb.Effect]string{
	pb.Effect_EFFECT_APPLIED:     "known to have applied",
	pb.Effect_EFFECT_NOT_APPLIED: "known not to have applied",
	pb.Effect_EFFECT_NOT_KNOWN:   "in doubt",
}

// Effect says in plain words whether work applied.
func Effect(e pb.Effect) string {
	switch e {
	case pb.Effect_EFFECT_APPLIED:
		return "Applied"
	case pb.Effect_EFFECT_NOT_APPLIED:
		return "Not applied"
	default:
		return "Not known"
	}
}

// effects counts the matches: "2 applied, 1 not known".
func effects(matches []*pb.Match) string {
	counts := map[string]int{}
	for _, m := range matches {
		counts[Effect(m.GetEffect())]++
	}
	var parts []string
	for _, e := range []pb.Effect{pb.Effect_EFFECT_APPLIED, pb.Effect_EFFECT_NOT_APPLIED, pb.Effect_EFFECT_NOT_KNOWN} {
		if n := counts[Effect(e)]; n > 0 {
			parts = append(parts, fmt.Sprint(n, " ", strings.ToLower(Effect(e))))
		}
	}
	return strings.Join(parts, ", ")
}

func retention(resp *pb.FindOperationsResponse) string {
	shortest, longest := resp.GetShortestKeepLog(), resp.GetLongestKeepLog()
	least, most := duration.Format(shortest.GetDuration().AsDuration()), duration.Format(longest.GetDuration().AsDuration())
	switch {
	case shortest == nil:
		return ""
	case shortest.GetForever():
		return " Records are kept for ever."
	case longest.GetForever():
		return fmt.Sprintf(" Records are kept for at least %s, and on some steps for ever.", least)
	case least != most:
		return fmt.Sprintf(" Records are kept for %s to %s after the work ends, by their step's keep_log.", least, most)
	}
	return fmt.Sprintf(" Records are kept for %s after the work ends.", least)
}

var matchWords = map[pb.MatchKind]string{
	pb.MatchKind_MATCH_KIND_ID:           "ID",
	pb.MatchKind_MATCH_KIND_REFERENCE:    "reference",
	pb.MatchKind_MATCH_KIND_PROVIDER_KEY: "provider's key",
	pb.MatchKind_MATCH_KIND_TRACE:        "trace ID",
	pb.MatchKind_MATCH_KIND_SCOPE:        "scope",
	pb.MatchKind_MATCH_KIND_TENANT:       "tenant",
}

// MatchedBy says what the text is to a match: "ID and reference".
func MatchedBy(m *pb.Match) string {
	var words []string
	for _, kind := range m.GetKinds() {
		words = append(words, matchWords[kind])
	}
	return english.WordSeries(words, "and")
}

// Why gives the reason for a match's effect.
func Why(m *pb.Match) string {
	op, related := m.GetOperation(), m.GetRelated()
	switch m.GetBasis() {
	case pb.Basis_BASIS_STATE:
		return whyState(op)
	case pb.Basis_BASIS_CONTRADICTION:
		return "An effect was reported after it had been denied. The work may have applied twice, or although a caller was told otherwise."
	case pb.Basis_BASIS_REPORT:
		return "A run reported that it applied, though the operation is " + State(op) + ". Another run may have applied too."
	case pb.Basis_BASIS_OBSERVED:
		return "No effect is on record, but the step was only observed, so a run may be missing from the record."
	case pb.Basis_BASIS_SUCCESSOR:
		outcome := map[pb.Effect]string{pb.Effect_EFFECT_APPLIED: "applied", pb.Effect_EFFECT_NOT_APPLIED: "did not apply either"}[m.GetEffect()]
		return fmt.Sprintf("Nothing applied under this ID. The work went on as %s, which %s.", Quote(related.GetId()), cmp.Or(outcome, "may have applied, or still may"))
	case pb.Basis_BASIS_TWIN:
		if related.GetId() != op.GetDuplicateOf() {
			return fmt.Sprintf("Nothing applied under this ID, but the same request then ran as %s, and has applied or may have.", Quote(related.GetId()))
		}
		return fmt.Sprintf("It was taken for a duplicate of %s, under which the same request has applied, or may have.", Quote(related.GetId()))
	case pb.Basis_BASIS_CHILD_APPLIED:
		return fmt.Sprintf("It is %s, but a part of the work applied: %s.", State(op), Key(related))
	case pb.Basis_BASIS_CHILD_IN_DOUBT:
		if related == nil {
			return fmt.Sprintf("It is %s, but its handler may have made a call that has no record, and that may have applied.", State(op))
		}
		return fmt.Sprintf("It is %s, but its handler made a call that may have applied: %s.", State(op), Key(related))
	default:
		return "The search could not examine it in full: a newer release wrote it, or it leads to too many other operations."
	}
}

func whyState(op *pb.Operation) string {
	since := Time(op.GetStateSince().AsTime())
	ruled := func(kind pb.VerdictKind) string {
		for _, v := range slices.Backward(op.GetVerdicts()) {
			if v.GetKind() == kind {
				return ", by the verdict of " + v.GetBy()
			}
		}
		return ""
	}
	switch state := op.GetState(); {
	case state == pb.State_STATE_COMPLETED:
		return fmt.Sprintf("It was recorded as completed at %s%s.", since, ruled(pb.VerdictKind_VERDICT_KIND_COMPLETED))
	case state == pb.State_STATE_FAILED:
		return fmt.Sprintf("It was rejected for good at %s%s.", since, ruled(pb.VerdictKind_VERDICT_KIND_FAILED))
	case state == pb.State_STATE_NOT_APPLIED && op.GetCancelled():
		return fmt.Sprintf("It was cancelled%s, and this ID will not run.", ruled(pb.VerdictKind_VERDICT_KIND_CANCELLED))
	case state == pb.State_STATE_NOT_APPLIED:
		return "Nothing sent so far has applied, or ever can. It is not cancelled, so its sender may still try again."
	case state == pb.State_STATE_PENDING:
		return "Nothing has applied so far, but an attempt still may."
	case state == pb.State_STATE_PROCESSING:
		return "It is running now."
	}
	return "It may or may not have applied, and waits for evidence. Do not send it again under a new ID."
}
