package web_test

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/threadexport"
	"github.com/retryledger/retryledger/registry"
)

func TestStoredTextStaysTextAndResultsNeverAppear(t *testing.T) {
	t.Parallel()
	s := start(t)
	operation, report := s.claim(&pb.OperationKey{Step: hook, Scope: " " + hostile, Id: hostile}, &pb.Reference{Name: "invoice", Value: hostile})
	report(pb.Outcome_OUTCOME_UNCERTAIN, nil)
	done, report := s.claim(key("paid"))
	report(pb.Outcome_OUTCOME_COMPLETED, &pb.Result{Data: []byte("card-4242")})
	s.after(time.Second)

	s.post(thread, url.Values{"author": {hostile}, "text": {hostile}, "reply_to": {"1"}}).want(http.StatusBadRequest, hostile)
	s.post(thread, url.Values{"author": {"a"}, "text": {hostile}}).want(http.StatusSeeOther)
	s.get(thread+"?reply_to="+url.QueryEscape(hostile)).want(http.StatusOK, hostile, "</p><x-evil> call the bank")
	s.get("/audit").want(http.StatusOK, hostile)
	queue := s.get("/operations?reference="+url.QueryEscape("invoice="+hostile)).want(http.StatusOK, "invoice="+hostile)
	shown := s.get(queue.find(`class="id" href="([^"]+)"`)).want(http.StatusOK, hostile, "</p><x-evil> call the bank").lacks("in --why")
	s.post(operation, shown.form("verdict", "completed", "why", hostile+"\u202e", "by", hostile)).want(http.StatusSeeOther)
	s.get(operation).want(http.StatusOK, "verdict by "+hostile, "why: "+hostile).lacks("\u202e")

	for _, path := range []string{done, "/operations?state=any", "/audit", "/", thread, "/missing"} {
		p := s.get(path).lacks("card-4242", "<script", " style=", "http://", "https://")
		equal(t, path+" has a strict policy", strings.HasPrefix(p.header.Get("Content-Security-Policy"), "default-src 'none';"), true)
		equal(t, path+" is cached", p.header.Get("Cache-Control"), "no-store")
	}
}

func TestFormSentTwiceWritesOnce(t *testing.T) {
	t.Parallel()
	s := start(t)
	operation := s.uncertain("order-1")
	reply := s.get(thread).form("author", "a", "text", "one\r\ntwo", "reply_to", "#2")
	verdict := s.get(operation).form("verdict", "completed", "why", "found it", "by", "oncall")
	for range 2 {
		_, anchor, _ := strings.Cut(s.post(thread, reply).want(http.StatusSeeOther).header.Get("Location"), "#")
		equal(t, "where a post leads", anchor, "post-3")
		s.get(s.post(operation, verdict).want(http.StatusSeeOther).header.Get("Location")).want(http.StatusOK, "recorded: completed, by oncall")
	}
	equal(t, "verdicts", len(s.verdicts("order-1")), 1)
	equal(t, "the post", fmt.Sprint(len(s.replies()), s.replies()[0].GetReplyTo(), s.replies()[0].GetText()), "1 2one\ntwo")
	reply.Set("text", "edited after going back")
	s.post(thread, reply).want(http.StatusSeeOther)
	equal(t, "replies", len(s.replies()), 2)
}

func TestRefusedPostComesBackWithItsText(t *testing.T) {
	t.Parallel()
	s := start(t)
	post := func(text, replyTo string) page {
		return s.post(thread, url.Values{"author": {"a"}, "text": {text}, "reply_to": {replyTo}})
	}
	long := strings.Repeat("é", 4001)
	post(long, "").want(http.StatusBadRequest, "8000", long)
	post("my words", "first").want(http.StatusBadRequest, "number of the post", "my words")
	post("my words", "99").want(http.StatusBadRequest, "Your reply names post 99", "my words")
	post("my words\xff", "").want(http.StatusBadRequest, "UTF-8", "my words")
	for range 10 {
		post("again", "").want(http.StatusSeeOther)
	}
	post("my words", "").want(http.StatusTooManyRequests, "10 posts a minute", "my words")
	equal(t, "replies", len(s.replies()), 10)
}

func TestVerdictRestsOnTheVersionThatWasShown(t *testing.T) {
	t.Parallel()
	s := start(t)
	operation, _ := s.claim(key("order-1"))
	s.get(operation).want(http.StatusOK, "PROCESSING").lacks("<fieldset")
	s.after(20 * time.Second)
	early := s.get(operation).want(http.StatusOK, "lease lapsed", "proves nothing yet").lacks(`value="not-applied"`)
	form := early.form("verdict", "not-applied", "why", "nothing in the table", "by", "oncall")
	s.post(operation, form).want(http.StatusConflict, "The claim of attempt 1 may still act", "nothing in the table")

	s.after(time.Minute)
	// A slip in the form must not move it on to a version that nobody examined.
	slip := s.post(operation, early.form("why", "nothing in the table", "by", "oncall")).want(http.StatusBadRequest, "Choose a verdict", "nothing in the table")
	equal(t, "the version after a slip", slip.form().Get("version"), form.Get("version"))
	s.post(operation, early.form("verdict", "completed", "why", "x", "by", "oncall", "version", "")).want(http.StatusBadRequest, "which version")
	outdated := s.post(operation, form).want(http.StatusConflict, "has changed since", "nothing in the table").lacks(" checked")
	equal(t, "verdicts", len(s.verdicts("order-1")), 0)

	s.post(operation, outdated.form("verdict", "failed", "why", "looked again", "by", "oncall")).want(http.StatusSeeOther)
	s.post(operation, outdated.form("verdict", "not-applied", "why", "a second opinion", "by", "other")).want(http.StatusConflict, "was refused", "a second opinion")
	equal(t, "verdicts", len(s.verdicts("order-1")), 1)
}

func TestQueueIsFilteredAndPaged(t *testing.T) {
	t.Parallel()
	s := start(t)
	s.get("/operations").want(http.StatusOK, "Nothing is uncertain")
	for i := range 52 {
		s.uncertain(fmt.Sprintf("order-%02d", i))
		s.ahead.Add(int64(time.Millisecond))
	}
	_, report := s.claim(&pb.OperationKey{Step: hook, Scope: "acme", Id: "paid"})
	report(pb.Outcome_OUTCOME_COMPLETED, nil)

	first := s.get("/operations").want(http.StatusOK, "order-00", "order-49").lacks("order-50", "paid")
	s.get(first.find(`href="([^"]+)" rel="next"`)).want(http.StatusOK, "order-50", "order-51").lacks("order-49", "paid", `rel="next"`)
	newest := s.get("/operations?state=any&order=newest").want(http.StatusOK, "paid", "order-03").lacks("order-02")
	s.get(newest.find(`href="([^"]+)" rel="next"`)).want(http.StatusOK, "order-02", "order-00").lacks("order-03")
	s.get("/operations?state=any&scope=acme").want(http.StatusOK, "paid").lacks("order-")
	for _, filter := range []string{"step=shop/capture&state=any", "finding=contradiction", "state=failed", "reference=none"} {
		s.get("/operations?"+filter).want(http.StatusOK, "No operation matches")
	}
}

func TestLongThreadIsPagedAndExportedWhole(t *testing.T) {
	t.Parallel()
	s := start(t)
	var last page
	for i := range 49 {
		last = s.post(thread, url.Values{"author": {fmt.Sprint("writer", i)}, "text": {fmt.Sprintf("reply %d.", i)}, "reply_to": {"1"}})
	}
	equal(t, "where post 51 leads", last.header.Get("Location"), thread+"?page=2#post-51")
	s.get(thread).want(http.StatusOK, "reply 47.", "Page 1 of 2").lacks("reply 48.")
	second := s.get(thread+"?page=2").want(http.StatusOK, "reply 48.").lacks("reply 47.")
	equal(t, "the link to post 1", second.find(`href="([^"]+)">answers`), thread+"#post-1")

	posts := must(pb.NewThreadsClient(s.conn).ListPosts(t.Context(), &pb.ListPostsRequest{Workflow: "shop"})).GetPosts()
	for _, format := range []threadexport.Format{threadexport.Markdown, threadexport.JSON, threadexport.HTML} {
		export := s.get(thread + "/export?format=" + string(format))
		equal(t, "the export", export.html, string(must(threadexport.Marshal(format, posts))))
		equal(t, "its name", export.header.Get("Content-Disposition"), `attachment; filename="shop.`+string(format)+`"`)
	}
}

func TestAuditChartsEachDayToScale(t *testing.T) {
	t.Parallel()
	s := start(t)
	s.after(time.Second)
	s.get("/audit").want(http.StatusOK, "nothing was checked").lacks("by day")
	for day, operations := range []int{4, 1} {
		for i := range operations {
			_, report := s.claim(key(fmt.Sprint(day, "-", i)))
			report(pb.Outcome_OUTCOME_COMPLETED, nil)
		}
		s.after(24 * time.Hour)
	}
	all := s.get("/audit").want(http.StatusOK, "no breach in 5 operations", "5 delivered once")
	equal(t, "the first bar", all.find(`2026-03-10: 4 operations.*? height="(.*?)"`), "150.00")
	equal(t, "the second bar", all.find(`2026-03-11: 1 operation,.*? height="(.*?)"`), "37.50")
	s.get("/audit?from=2026-03-11&to=2026-03-11").want(http.StatusOK, "no breach in 1 operation.")
}

func TestAuditNamesBothIDsOfASuspect(t *testing.T) {
	t.Parallel()
	s := start(t)
	s.uncertain("stuck")
	s.after(time.Second)
	s.claim(key("again"))
	s.after(time.Second)
	page := s.get("/audit").want(http.StatusOK, "Suspects", "Suspected of repeating another").lacks("Clean")
	equal(t, "the earlier one", page.find(`again</.*? may repeat .*?id=(\w+)`), "stuck")
}

func TestWrongAddressNamesItsFault(t *testing.T) {
	t.Parallel()
	s := start(t)
	for path, want := range map[string]string{
		"/nothing":                             "404 no page",
		"/assets/nothing.css":                  "404 no page",
		"/workflows/other":                     "404 has no steps",
		"/workflows/%3Cx-evil%3E":              "400 not a name",
		thread + "?page=2":                     "404 no page 2",
		thread + "?page=-1":                    "400 must be a number",
		thread + "/export?format=pdf":          "400 not a format",
		"/operation?step=shop/hook&id=unknown": "404 proves nothing",
		"/operation?step=shop/hook":            "400 ID",
		"/operation?step=shop/hook&id=%ff":     "400 UTF-8",
		"/operations?state=lost":               "400 not a state",
		"/operations?audit=luck":               "400 not a kind",
		"/operations?from=noon":                "400 not a time",
		"/operations?after=x":                  "400 token",
		"/operations?a=%zz":                    "400 malformed",
		"/audit?from=yesterday":                "400 not a date",
		"/audit?since=soon":                    "400 soon",
		"/audit?from=2030-01-01":               "400 not before its end",
	} {
		got := s.get(path).lacks("<x-evil")
		if status, text, _ := strings.Cut(want, " "); fmt.Sprint(got.status) != status || !strings.Contains(got.find(`role="alert"[^>]*>([^<]*)`), text) {
			t.Errorf("%s: got %d %s, want %s", path, got.status, got.find(`role="alert"[^>]*>([^<]*)`), want)
		}
	}
}

func TestEmptyServerSaysWhatToDo(t *testing.T) {
	t.Parallel()
	s := startWith(t, nil)
	s.get("/").want(http.StatusOK, "No workflows yet", "retryledger apply")
	s.get("/operations").want(http.StatusOK, "Nothing is uncertain")
	s.get("/audit").want(http.StatusOK, "nothing was checked")
}

func TestQueueShowsObservedDoubtOnlyOnRequest(t *testing.T) {
	t.Parallel()
	s := startWith(t, must(registry.Parse("shop.yaml", []byte("workflow: shop\nsteps: {hook: {sender: '*', receiver: payments, function: true, mode: observe}}"))))
	page := s.uncertain("event-7")
	s.get("/operations").want(http.StatusOK, "Nothing is uncertain").lacks("event-7")
	s.get("/operations?observed=show").want(http.StatusOK, "event-7")
	s.get(page).want(http.StatusOK, "nobody waits for a verdict")
}
