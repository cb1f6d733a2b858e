package proxy

import (
	"fmt"
	"testing"
)

const (
	asJSON = "Content-Type: application/json"
	asForm = "Content-Type: application/x-www-form-urlencoded"
)

// bothWays runs test on a proxy before a service, and on one before a provider. Each guards POST /events by the rules.
func bothWays(t *testing.T, rules string, test func(r *rig)) {
	t.Parallel()
	for name, parties := range map[string]string{"incoming": `sender: "*", receiver: payments`, "outgoing": "sender: payments, receiver: cards, external: true"} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, echo, func(c *Config) { c.Outgoing, c.MaxBody = name == "outgoing", 1<<10 })
			r.apply(fmt.Sprintf("event: {%s, http: POST /events%s}", parties, rules))
			test(r)
		})
	}
}

func (r *rig) event(body string, headers ...string) call {
	return r.send("POST /events", append(headers, "Account: acme"), body)
}

func TestAnotherSpellingGetsTheFirstOnesReply(t *testing.T) {
	bothWays(t, "", func(r *rig) {
		const key = `Idempotency-Key: "json";attempt=`
		r.event(`{"a":1,"b":2}`, asJSON, key+"1").gets(200, "completed", `{"a":1,"b":2}`)
		r.event(`{"b": 2, "a": 1}`, asJSON, key+"2").gets(200, "completed", `{"a":1,"b":2}`)
		r.event(`{"b": 1, "a": 2}`, asJSON, key+"3").gets(422, "uncertain")

		upload := func(boundary, file string) call {
			body := fmt.Sprintf("--%s\r\nContent-Disposition: form-data; name=file\r\n\r\n%s\r\n--%[1]s--\r\n", boundary, file)
			return r.event(body, "Content-Type: multipart/form-data; boundary="+boundary, "Idempotency-Key: upload")
		}
		upload("first", "x").gets(200, "completed", "--first")
		upload("second", "x").gets(200, "completed", "--first")
		upload("first", "y").gets(422, "uncertain")
		r.saw(2)
	})
}

func TestEventIsKnownByItsBodyAndItsMatchedHeaders(t *testing.T) {
	bothWays(t, ", id_field: event.id, ignore_fields: [try], match_headers: [Shop]", func(r *rig) {
		r.event(`{"event":{"id":"a"},"try":1}`, asJSON, "Shop: 1").gets(200, "completed", `"try":1`)
		r.event(`{"event":{"id":"a"},"try":2}`, asJSON, "Shop: 1").gets(200, "completed", `"try":1`)
		r.event(`{"event":{"id":"a"},"try":1}`, asJSON, "Shop: 2").gets(422, "uncertain")
		r.event(`event[id]=b&try=1`, asForm).gets(200, "completed", "try=1")
		r.event(`try=2&event%5Bid%5D=b`, asForm).gets(200, "completed", "try=1")
		r.event(`event[id]=b&try=1&amount=5`, asForm).gets(422, "uncertain")

		r.event(`{"event":{}}`, asJSON).gets(400, "uncertain", "BAD_ID", "missing")
		r.event(`event[id]=c&event[id]=d`, asForm).gets(400, "uncertain", "BAD_ID", "more than once")
		r.event(`{"event":{"id":"c"}`, asJSON).gets(400, "uncertain", "BAD_ID", "valid JSON")
		r.event(`{"event":{"id":"c"}}`, asJSON, "Content-Encoding: br").gets(400, "uncertain", "BAD_ID", "Content-Encoding")
		r.saw(2)
	})
}

func TestDeliveryIsKnownByItsHeaderAlone(t *testing.T) {
	bothWays(t, `, id_header: X-GitHub-Delivery, ignore_fields: ["*"]`, func(r *rig) {
		r.event("first", "X-GitHub-Delivery: d").gets(200, "completed", "first")
		r.event("second", "X-GitHub-Delivery: d").gets(200, "completed", "first")
		r.event("first").gets(400, "uncertain", "BAD_ID", "x-github-delivery")
		r.event("first", "X-GitHub-Delivery: e", "X-GitHub-Delivery: f").gets(400, "uncertain", "BAD_ID", "more than one")
		r.saw(1)
	})
}

func TestEmptyChunkedBodyIsNotTakenForConsumed(t *testing.T) {
	bothWays(t, "", func(r *rig) {
		r.open("POST /events", keyed("k", asForm, "Transfer-Encoding: chunked"), "0\r\n\r\n").gets(200, "completed")
		r.event("", asForm, "Idempotency-Key: k").gets(200, "completed")
		r.saw(1)
	})
}
