package web

import (
	"net/http"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
)

const findPath = "/find"

type findPage struct {
	explain.Answer
	Tone    string
	Found   *pb.FindOperationsResponse
	Matches []match
	Problem *problem
}

type match struct {
	*pb.Match
	Effect, Tone, Why, MatchedBy string
}

// SearchText is what the search box holds.
func (v *visit) SearchText() string {
	if v.r.URL.Path != findPath {
		return ""
	}
	return v.r.URL.Query().Get("q")
}

func (s *site) find(v *visit) error {
	resp, err := s.FindOperations(v.r.Context(), &pb.FindOperationsRequest{Text: v.SearchText()})
	if err != nil {
		p := problemOf(err)
		return v.render(p.Status, "find", findPage{Problem: p})
	}
	page := findPage{Answer: explain.Found(resp), Tone: effectTone(resp.GetEffect()), Found: resp}
	for _, m := range resp.GetMatches() {
		page.Matches = append(page.Matches, match{m, explain.Effect(m.GetEffect()), effectTone(m.GetEffect()), explain.Why(m), explain.MatchedBy(m)})
	}
	return v.render(http.StatusOK, "find", page)
}

// effectTone is the class of the state that an effect is most like.
func effectTone(e pb.Effect) string {
	switch e {
	case pb.Effect_EFFECT_APPLIED:
		return "completed"
	case pb.Effect_EFFECT_NOT_APPLIED:
		return "not_applied"
	default:
		return "uncertain"
	}
}
