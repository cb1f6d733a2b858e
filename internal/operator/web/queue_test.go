package web_test

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func (p page) operationID() string { return p.find(`<h1 class="id">([^<]*)`) }

// rule gives a verdict on the page's operation, and returns the page to which that leads.
func (s *site) rule(p page, verdict string) page {
	s.t.Helper()
	action := p.find(`class="stack" method="post" action="([^"]+)"`)
	return s.get(s.post(action, p.form("verdict", verdict, "why", "looked", "by", "oncall")).want(http.StatusSeeOther).header.Get("Location"))
}

func TestQueueIsWorkedDownInItsOrderWithItsFilter(t *testing.T) {
	t.Parallel()
	for _, filter := range []string{"reference=batch", "reference=batch&order=newest"} {
		s := start(t)
		// Three begin at each instant, as those of one commit do.
		for i := range 6 {
			_, report := s.claim(key(fmt.Sprint("order-", i)), &pb.Reference{Name: "of", Value: "batch"})
			report(pb.Outcome_OUTCOME_UNCERTAIN, nil)
			s.uncertain(fmt.Sprint("other-", i))
			s.ahead.Add(int64(i%3/2) * int64(time.Second))
		}
		queue := s.get("/operations?"+filter).want(http.StatusOK, "All uncertain 12", "shop/hook 12")
		var order []string
		for _, match := range regexp.MustCompile(`>(order-\d)<`).FindAllStringSubmatch(queue.html, -1) {
			order = append(order, match[1])
		}
		// The first is skipped, and comes round again.
		p := s.get(s.get(queue.find(`class="id" href="([^"]+)"`)).find(`href="([^"]+)" rel="next"`))
		for i, id := range append(order[1:], order[0]) {
			equal(t, "the operation", p.want(http.StatusOK, fmt.Sprint(6-i, " left")).operationID(), id)
			p = s.rule(p, "completed").want(http.StatusOK, "by oncall, on "+id)
		}
		p.want(http.StatusOK, "No operation matches", "All uncertain 6").find(`name="reference" value="(batch)"`)
	}
}

func TestLongQueueIsCountedWithoutReadingIt(t *testing.T) {
	t.Parallel()
	s := start(t)
	for i := range 202 {
		s.uncertain(fmt.Sprint("order-", i))
	}
	for filter, want := range map[string]string{"step=shop/hook": "202 left", "state=any": "At least 200 left"} {
		s.get(s.get("/operations?"+filter).find(`class="id" href="([^"]+)"`)).want(http.StatusOK, want)
	}
}

func TestEveryLinkShowsTheWholeChainAndWhatToSettleFirst(t *testing.T) {
	t.Parallel()
	s := start(t)
	_, report := s.claim(key("root"))
	_, reportPaid := s.child(key("root"), "paid")
	reportPaid(pb.Outcome_OUTCOME_COMPLETED)
	s.ahead.Add(int64(time.Millisecond))
	middle, reportMiddle := s.child(key("root"), "middle")
	_, reportLeaf := s.child(middle, "leaf")
	reportLeaf(pb.Outcome_OUTCOME_UNCERTAIN)
	reportMiddle(pb.Outcome_OUTCOME_UNCERTAIN)
	report(pb.Outcome_OUTCOME_UNCERTAIN, nil)

	const want = "shop/hook root UNCERTAIN shop/capture paid COMPLETED shop/capture middle UNCERTAIN shop/capture leaf UNCERTAIN settle this first"
	var p page
	for _, query := range []string{"hook&id=root", "capture&id=paid", "capture&id=middle", "capture&id=leaf"} {
		p = s.get("/operation?queue=state%3Duncertain&step=shop/" + query)
		chain := page{html: p.find(`(?s)<ul class="chain">(.*?)</section>`)}
		equal(t, "the chain of "+query, strings.Join(strings.Fields(chain.text()), " "), want)
	}
	for _, parent := range []string{"middle", "root"} {
		p = s.rule(p, "completed")
		equal(t, "the next", p.operationID(), parent)
	}
}

func TestAuditsFormAgreesWithItsReport(t *testing.T) {
	t.Parallel()
	s := start(t)
	for query, want := range map[string]struct{ period, from string }{
		"":                          {"The last 30 days", "2026-02-08 12:00"},
		"since=24h":                 {"The last 24 hours", "2026-03-09 12:00"},
		"since=90d":                 {"The last 90 days", "2025-12-10 12:00"},
		"since=7d&to=2026-03-08":    {"7 days through 2026-03-08", "2026-03-02 00:00"},
		"since=30d&from=2026-03-01": {"", "2026-03-01 00:00"},
	} {
		p := s.get("/audit?"+query).want(http.StatusOK, "From "+want.from)
		if want.period == "" {
			p.lacks(`aria-current="true"`).find(`name="from" value="(2026-03-01)"`)
			continue
		}
		equal(t, query, p.find(`aria-current="true">([^<]*)`), want.period)
		form := p.form("to", p.find(`name="to" value="([^"]*)"`))
		s.get("/audit?"+form.Encode()).want(http.StatusOK, "From "+want.from)
	}
}

func TestAuditsExamplesLinkToTheRest(t *testing.T) {
	t.Parallel()
	s := start(t)
	// Each gets a lapsed lease, which no index finds, and a changed payload, which is a finding.
	faulty := func(id string) {
		s.claim(key(id))
		must(s.ledger.Claim(t.Context(), &pb.ClaimRequest{
			Key: key(id), Service: "payments", Revision: 1, Token: []byte("another token"), Fingerprint: &pb.Fingerprint{Scheme: "v1", Digest: []byte("b")},
		}))
	}
	faulty("earlier")
	s.after(2 * time.Hour)
	s.uncertain("sound")
	for i := range 5 {
		faulty(fmt.Sprint("faulty-", i))
	}
	s.after(time.Minute)
	report := s.get("/audit?since=1h")
	for _, kind := range []string{"lapsed_lease", "payload_changed"} {
		rest := s.get(report.find(`(?s)`+kind+`</span>.*?href="([^"]+)">See the rest`)).want(http.StatusOK, "Only those").lacks("earlier", "sound")
		equal(t, kind, strings.Count(rest.text(), "faulty-"), 5)
	}
}
