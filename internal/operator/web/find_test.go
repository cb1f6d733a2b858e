package web_test

import (
	"net/http"
	"net/url"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func search(text string) string { return "/find?q=" + url.QueryEscape(text) }

func TestSearchPageAnswersFirstAndTakesTextAsText(t *testing.T) {
	t.Parallel()
	s := start(t)
	address, report := s.claim(key(hostile), &pb.Reference{Name: "charge", Value: "Y2hfM0s5eDJhQg=="})
	report(pb.Outcome_OUTCOME_COMPLETED, nil)

	found := s.get(search(" Y2hfM0s5eDJhQg== ")).want(http.StatusOK, "recorded as completed", "charge=Y2hfM0s5eDJhQg==")
	equal(t, "the heading", found.find(`<h1>(.*)</h1>`), "Applied")
	equal(t, "the link", found.find(`href="(/operation\?[^"]*)"`), strings.Replace(address, "&scope=", "", 1))
	equal(t, "the box", s.get(search(hostile)).want(http.StatusOK, "Applied").find(`name="q" value="([^"]*)"`), hostile)
	s.get(search(hostile+"x")).want(http.StatusOK, "Not known", `does not prove "not applied"`, "kept for 35d")

	s.get(search("  ")).want(http.StatusBadRequest, "The search is blank")
	s.get(search("\xff")).want(http.StatusBadRequest, "not UTF-8")
	long := strings.Repeat("x", 4097)
	equal(t, "the box", s.get(search(long)).want(http.StatusBadRequest, "over the limit of 4096").find(`name="q" value="([^"]*)"`), long)
}

func TestSearchBoxIsOnEveryPageOfThoseWhoMaySearch(t *testing.T) {
	t.Parallel()
	s := start(t)
	pages := []string{"/", thread, "/operations", s.uncertain("order-1"), "/audit", search("order-1"), "/nowhere"}
	for _, role := range []pb.Role{pb.Role_ROLE_OPERATOR, pb.Role_ROLE_VIEWER, pb.Role_ROLE_AUTHOR} {
		signedIn := cookie(s.token("dana", role))
		for _, page := range pages {
			equal(t, role.String()+"'s box on "+page, strings.Contains(s.get(page, signedIn...).html, `action="/find"`), role != pb.Role_ROLE_AUTHOR)
		}
	}
	s.get(search("order-1")).want(http.StatusUnauthorized).lacks(`action="/find"`, "UNCERTAIN")
}
