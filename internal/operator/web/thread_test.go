package web_test

import (
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
)

func TestThreadMarksWhatLaterPagesReplaceOrCorrect(t *testing.T) {
	t.Parallel()
	s := start(t)
	say := func(author, text, replyTo string) {
		s.post(thread, url.Values{"author": {author}, "text": {text}, "reply_to": {replyTo}}).want(http.StatusSeeOther)
	}
	say("ann", "The mesh retries.", "")
	for i := range 47 {
		say(fmt.Sprint("writer", i), "Agreed.", "")
	}
	before := s.get(thread).lacks("replaced", "corrected")
	equal(t, "posts in force", strings.Count(before.html, ">in force<"), 2)

	changed := must(registry.Parse("shop.yaml", []byte(strings.Replace(agreements, "call the bank", "ask the new desk", 1))))
	i := slices.IndexFunc(changed, func(a *pb.Agreement) bool { return a.GetStep() == hook })
	must(pb.NewRegistryClient(s.conn).RegisterSteps(t.Context(), &pb.RegisterStepsRequest{Proposals: []*pb.Proposal{{Agreement: changed[i]}}, Author: "ci"}))
	say("ann", "It does not.", "3")
	say("bob", "Are you sure?", "4")

	first := s.get(thread).want(http.StatusOK, "Page 1 of 2")
	equal(t, "the rule in force is on this page", strings.Contains(first.find(`(?s)id="in-force"(.*?)</section>`), "ask the new desk"), true)
	equal(t, "the replacement", first.find(`(?s)>replaced<.*?href="([^"]+)">The rule in force`), thread+"?page=2#post-51")
	equal(t, "the correction", first.find(`(?s)id="post-3".*?>corrected<.*?corrected this in <a href="([^"]+)"`), thread+"?page=2#post-52")
	equal(t, "the answer", first.find(`(?s)id="post-4".*?answered in <a href="([^"]+)"`), thread+"?page=2#post-53")
	for mark, want := range map[string]int{">in force<": 1, ">replaced<": 1, ">corrected<": 1} {
		equal(t, mark, strings.Count(first.html, mark), want)
	}
	s.get(thread+"?page=2").want(http.StatusOK, "in force").lacks(">replaced<")
}

func TestResumeFromAnOldPageEndsNoNewerPause(t *testing.T) {
	t.Parallel()
	s := start(t)
	press := func(action, author, revision string) page {
		return s.post("/steps/"+action, url.Values{"step": {hook}, "author": {author}, "revision": {revision}})
	}
	press("pause", "ann", "1").want(http.StatusSeeOther)
	seen := s.get(thread).find(`value="shop/hook">\s*<input type="hidden" name="revision" value="(\d+)"`)
	press("resume", "bob", "2").want(http.StatusSeeOther)
	press("pause", "bob", "3").want(http.StatusSeeOther)
	press("resume", "ann", seen).want(http.StatusConflict, "It is paused, under revision 4, which bob made")
	s.get("/").want(http.StatusOK, "hook paused")
}
