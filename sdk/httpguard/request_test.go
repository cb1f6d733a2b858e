package httpguard_test

import (
	"bytes"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

// content is a body with its media type.
type content struct{ kind, body string }

func asJSON(body string) content { return content{"application/json", body} }
func asForm(body string) content { return content{"application/x-www-form-urlencoded", body} }

// upload has a new boundary each time.
func (w *world) upload(file string) content {
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	w.must(form.WriteField("file", file))
	w.must(form.Close())
	return content{form.FormDataContentType(), body.String()}
}

func (w *world) requestOf(url, id string, c content, headers ...string) *http.Request {
	return w.request(url, id, c.body, append(headers, "Content-Type", c.kind)...)
}

// sides runs test for each guard that compares requests. pay sends one with a key.
func sides(t *testing.T, rules string, test func(w *world, pay func(id string, c content, headers ...string) result)) {
	t.Parallel()
	for name, step := range map[string]string{"receiver": open, "sender": owned, "sender to a provider": external} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, step+rules)
			client, url := w.sender("orders"), w.receive(w.charge)
			switch step {
			case open:
				client = w.plain()
			case external:
				url = w.provide(w.charge)
			}
			test(w, func(id string, c content, headers ...string) result {
				req := w.requestOf(url+"/charges", id, c, headers...)
				req.Host = req.Header.Get("Host")
				return w.do(client, req)
			})
		})
	}
}

// conflicts checks for a conflict, be it the receiver's reply or the sender's error.
func (r result) conflicts() {
	r.t.Helper()
	if r.err != nil {
		r.because(pb.Reason_REASON_PAYLOAD_CHANGED)
	} else {
		r.is(422, "uncertain", "PAYLOAD_CHANGED")
	}
}

func (w *world) charged(effects int32) {
	w.Helper()
	w.counts(w.arrivals.Load(), effects)
}

func TestAnotherSpellingIsReplayedAndAnotherValueConflicts(t *testing.T) {
	sides(t, "", func(w *world, pay func(string, content, ...string) result) {
		for i, c := range [][3]content{
			{asJSON(`{"a":1,"b":2}`), asJSON(`{"b": 2, "a": 1}`), asJSON(`{"a":1.0,"b":2}`)},
			{asForm(`a=1&b=2&b=3`), asForm(`b=2&a=1&b=3`), asForm(`a=1&b=3&b=2`)},
			{w.upload("x"), w.upload("x"), w.upload("y")},
			{asJSON(`{"a":1,"a":2}`), asJSON(`{"a":1,"a":2}`), asJSON(`{"a":2}`)},
		} {
			id, charge := rand.Text(), fmt.Sprint("charge ", i+1)
			pay(id, c[0]).is(201, "completed", charge)
			pay(id, c[1]).is(201, "completed", charge)
			pay(id, c[2]).conflicts()
		}
		w.charged(4)
	})
}

func TestUploadThatWasTurnedAwayRunsWithANewBoundary(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	url := w.receive(func(rw http.ResponseWriter, r *http.Request) {
		if w.arrivals.Load() == 1 {
			rw.WriteHeader(http.StatusTooManyRequests)
		}
		fmt.Fprint(rw, r.FormValue("file"))
	}) + "/charges"
	w.do(w.plain(), w.requestOf(url, "k", w.upload("mine"))).is(429, "not_applied", "")
	w.do(w.plain(), w.requestOf(url, "k", w.upload("another"))).is(422, "uncertain", "has not applied so far")
	w.do(w.plain(), w.requestOf(url, "k", w.upload("mine"))).is(200, "completed", "mine")
	w.counts(3, 2)
}

func TestRedeliveryMayDifferInItsIgnoredFields(t *testing.T) {
	sides(t, ", id_field: id, ignore_fields: [meta.attempt]", func(w *world, pay func(string, content, ...string) result) {
		pay("", asJSON(`{"id":"a","n":1,"meta":{"attempt":1}}`)).is(201, "completed", "charge 1")
		pay("", asJSON(`{"id":"a","n":1,"meta":{"attempt":2}}`)).is(201, "completed", "charge 1")
		pay("", asJSON(`{"id":"a","n":2,"meta":{"attempt":1}}`)).conflicts()
		pay("", asForm(`id=b&n=1&meta[attempt]=1`)).is(201, "completed", "charge 2")
		pay("", asForm(`id=b&n=1&meta[attempt]=2`)).is(201, "completed", "charge 2")
		pay("", asForm(`id=b&n=2&meta[attempt]=1`)).conflicts()
		w.charged(2)
	})
}

func TestMatchedHeadersCountEvenWhenNoBodyDoes(t *testing.T) {
	sides(t, `, ignore_fields: ["*"], match_headers: [Stripe-Account, Host]`, func(w *world, pay func(string, content, ...string) result) {
		pay("k", asJSON(`{}`), "Stripe-Account", "acme", "Host", "eu.test").is(201, "completed", "charge 1")
		pay("k", asForm(`a=1`), "Stripe-Account", " acme", "Host", "EU.test", "Trace", "2").is(201, "completed", "charge 1")
		pay("k", asJSON(`{}`), "Stripe-Account", "globex", "Host", "eu.test").conflicts()
		pay("k", asJSON(`{}`), "Stripe-Account", "acme", "Host", "us.test").conflicts()
		pay("k", asJSON(`{}`), "Stripe-Account", "acme", "Stripe-Account", "globex", "Host", "eu.test").conflicts()
		pay("k", asJSON(`{}`), "Host", "eu.test").conflicts()
		w.charged(1)
	})
}

func TestOperationIsComparedAsItsOwnRevisionSays(t *testing.T) {
	t.Parallel()
	const later = ", ignore_fields: [attempt], match_headers: [Account]"
	for name, step := range map[string]string{"payments": open, "orders": external} {
		w := newWorld(t, step)
		rl, client := w.Client(name), w.plain()
		url := w.serve(httpguard.Middleware(rl)(counted(&w.effects, http.HandlerFunc(w.charge))))
		if step == external {
			client = &http.Client{Transport: httpguard.Transport(rl, w.transport())}
		}
		pay := func(id string, attempt int, account string) result {
			return w.do(client, w.requestOf(url+"/charges", id, asForm(fmt.Sprint("attempt=", attempt)), "Account", account))
		}
		pay("before", 1, "acme").is(201, "completed", "charge 1")
		w.register(rl, step+later)
		pay("after", 1, "acme").is(201, "completed", "charge 2")
		for _, current := range []string{step + later, step} {
			w.register(rl, current)
			pay("before", 1, "globex").is(201, "completed", "charge 1")
			pay("before", 2, "acme").conflicts()
			pay("after", 2, "acme").is(201, "completed", "charge 2")
			pay("after", 1, "globex").conflicts()
		}
		w.charged(2)
	}
}

func TestIDThatCannotBeReadIsRefusedWithItsCause(t *testing.T) {
	sides(t, ", id_field: id", func(w *world, pay func(string, content, ...string) result) {
		for c, cause := range map[content]string{
			asJSON(`{"n":1}`):             "missing",
			asJSON(`{"id":"a","id":"b"}`): "more than once",
			asForm(`id=a&id=b`):           "more than once",
			asJSON(`{"id":{}}`):           "neither a string nor a number",
			asJSON(`{"id":"a",}`):         "valid JSON at byte 11",
			asForm(`id=a&n=%`):            "hex digits",
		} {
			got := pay("", c)
			if text := fmt.Sprint(got.body, got.err); !strings.Contains(text, cause) || got.status != 400 && sdk.Reason(got.err) != pb.Reason_REASON_BAD_ID {
				w.Errorf("%s got %d %s, want BAD_ID with %q", c.body, got.status, text, cause)
			}
		}
		w.charged(0)
	})
}

func TestKeysParametersAreNoPartOfTheID(t *testing.T) {
	sides(t, "", func(w *world, pay func(string, content, ...string) result) {
		for _, key := range []string{`"k";a=1`, `k`, `"k";a=2`} {
			pay(key, asForm("a=1")).is(201, "completed", "charge 1")
		}
		for _, got := range []result{pay(`"a", "b"`, asForm("a=1")), pay("a", asForm("a=1"), "Idempotency-Key", "b")} {
			if text := fmt.Sprint(got.body, got.err); !strings.Contains(text, "more than one") {
				w.Errorf("two keys got %s", text)
			}
		}
		w.charged(1)
	})
}

func TestConflictWithWorkThatNeverAppliedSaysSo(t *testing.T) {
	t.Parallel()
	w := newWorld(t, owned+", max_attempts: 1")
	url, orders := w.receive(status(429))+"/charges", w.sender("orders")
	w.do(orders, w.requestOf(url, "k", asForm("a=1"))).ends(sdk.NotApplied, 429)
	got := w.do(orders, w.requestOf(url, "k", asForm("a=1&b=2"))).ends(sdk.NotApplied, 0)
	if got.conflicts(); !strings.Contains(fmt.Sprint(got.err), "nothing applied") {
		t.Error(got.err)
	}
	w.counts(1, 1)
}

// after serves the guard behind outer, and returns a function that posts to it, chunked or not.
func (w *world) after(outer func(*http.Request)) func(c content, chunked bool) result {
	guarded := w.guarded(w.charge)
	url := w.serve(http.HandlerFunc(func(rw http.ResponseWriter, r *http.Request) {
		outer(r)
		guarded.ServeHTTP(rw, r)
	}))
	return func(c content, chunked bool) result {
		req := w.requestOf(url+"/charges", rand.Text(), c)
		if chunked {
			req.Body, req.ContentLength = io.NopCloser(strings.NewReader(c.body)), -1
		}
		return w.do(w.plain(), req)
	}
}

func TestConsumedBodyIsRefused(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	for _, c := range []struct {
		outer   func(*http.Request)
		content content
		cause   string
	}{
		{func(r *http.Request) { _ = r.ParseForm() }, asForm("amount=100"), "ParseForm"},
		{func(r *http.Request) { r.FormValue("file") }, w.upload("x"), "ParseForm"},
		{func(r *http.Request) { _ = r.ParseForm(); r.Body, r.ContentLength = http.NoBody, 0 }, asForm("amount=100"), "ParseForm"},
		{func(r *http.Request) { parts, _ := r.MultipartReader(); _, _ = parts.NextPart() }, w.upload(strings.Repeat("x", 9000)), "ParseForm"},
		{func(r *http.Request) { _, _ = io.ReadAll(r.Body) }, asForm("amount=100"), "consumed"},
		{func(r *http.Request) { _ = json.NewDecoder(r.Body).Decode(new(any)) }, asJSON("{}" + strings.Repeat("\n", 9000)), "consumed"},
	} {
		post := w.after(c.outer)
		post(c.content, false).is(400, "uncertain", c.cause)
		post(c.content, true).is(400, "uncertain", c.cause)
	}
	w.after(func(r *http.Request) { _, _ = r.Body.Read(make([]byte, 8)) })(asForm("amount=100"), false).is(400, "uncertain", "consumed")

	half := w.requestOf(w.provide(w.charge)+"/charges", "k", asForm("amount=100"))
	_, _ = half.Body.Read(make([]byte, 8))
	w.do(w.sender("orders"), half).because(pb.Reason_REASON_BAD_REQUEST)
	w.charged(0)
}

func TestBodyIsKnownForConsumedAlthoughRoutingHasLookedAtIt(t *testing.T) {
	t.Parallel()
	w := newWorld(t, strings.Replace(open, "POST", "PUT", 1))
	post := w.after(func(r *http.Request) { _, _ = r.Body.Read(make([]byte, len("amount=100&"))) })
	post(asForm("amount=100&_method=PUT"), false).is(400, "uncertain", "consumed")
	w.charged(0)
}

func TestBodyThatIsWholeIsNotTakenForConsumed(t *testing.T) {
	t.Parallel()
	w := newWorld(t, open)
	parse := func(r *http.Request) { _ = r.ParseForm() }
	for _, chunked := range []bool{false, true} {
		w.after(parse)(asJSON(`{}`), chunked).is(201, "completed", "")
		w.after(parse)(content{}, chunked).is(201, "completed", "")
		w.after(func(r *http.Request) {
			parse(r)
			r.Body = io.NopCloser(strings.NewReader(r.PostForm.Encode()))
		})(asForm("amount=%31"), chunked).is(201, "completed", "")
	}
	w.after(parse)(asForm(""), false).is(201, "completed", "")
	w.charged(7)
}
