package proxy

import (
	"net/http"
	"strings"
	"testing"
)

func TestOriginsAreReadAsBrowsersSpellThem(t *testing.T) {
	t.Parallel()
	for text, want := range map[string]string{
		"*": "*", "HTTPS://Shop.Example:443/": "https://shop.example", "http://[::1]:3000": "http://[::1]:3000",
		"https://bücher.example": "https://xn--bcher-kva.example", "capacitor://localhost": "capacitor://localhost",
	} {
		if got, err := parseOrigin(text); got != want {
			t.Errorf("%s is %q (%v), want %q", text, got, err, want)
		}
	}
	for text, cause := range map[string]string{
		"": "a scheme and a host", "shop.example": "a scheme and a host", "localhost:3000": "a scheme and a host", "null": "any site",
		"https://*.example": "no wildcard", "https://a.example https://b.example": "a comma", "https://a.example:99999": "port",
		"https://a.example/shop": "path", "https://a.example?": "query", "https://me@a.example": "login",
	} {
		if err := new(Origins).Set(text); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("%q got %v, want an error with %q", text, err, cause)
		}
	}
}

// ownCORS is an upstream that lets any origin read its header Arrival.
func ownCORS(w http.ResponseWriter, req *http.Request) {
	w.Header().Set("Access-Control-Allow-Origin", req.Header.Get("Origin"))
	w.Header().Set("Access-Control-Allow-Credentials", "true")
	w.Header().Set("Access-Control-Expose-Headers", "Arrival, retry-after")
	w.Header().Set("Vary", "Accept")
}

func (r *rig) has(h http.Header, want map[string]string) {
	r.Helper()
	for name, value := range want {
		if got := strings.Join(h.Values(name), "|"); got != value {
			r.Errorf("%s is %q, want %q", name, got, value)
		}
	}
}

func TestEachAllowedOriginGetsItsOwnHeaders(t *testing.T) {
	t.Parallel()
	r := newRig(t, ownCORS, func(c *Config) { c.Origins = Origins{"https://a.example", "https://b.example", "*"} })
	for _, c := range []struct{ origin, allowed, credentials string }{
		{"https://a.example", "https://a.example", "true"}, {"https://b.example", "https://b.example", "true"}, {"https://c.example", "*", ""},
	} {
		want := map[string]string{"Access-Control-Allow-Origin": c.allowed, "Access-Control-Allow-Credentials": c.credentials}
		origin := "Origin: " + c.origin
		preflight := r.send("OPTIONS /charges", []string{origin, "Access-Control-Request-Method: POST", "Access-Control-Request-Headers: idempotency-key"}, "").gets(204, "")
		r.has(preflight, map[string]string{"Access-Control-Allow-Methods": "POST", "Access-Control-Allow-Headers": "idempotency-key"})
		reply := r.send("POST /charges", keyed("k", origin), "x").gets(200, "completed")
		r.has(reply, map[string]string{
			"Vary": "Accept, Origin", "Access-Control-Expose-Headers": "Arrival, retry-after, Retryledger-Outcome, Idempotent-Replayed, Stripe-Should-Retry",
		})
		r.has(preflight, want)
		r.has(reply, want)
		r.has(r.send("POST /charges", keyed("k", origin), "y").gets(422, "uncertain"), want)
		r.has(r.send("GET "+statusPath+"?step=shop/charge&id=k", keyed("k", origin), "").gets(200, ""), want)
	}
	r.saw(1)
}

func TestOtherOriginsAreLeftToTheUpstream(t *testing.T) {
	t.Parallel()
	r := newRig(t, ownCORS, func(c *Config) { c.Origins = Origins{"https://a.example"} })
	const other = "https://a.example.test"
	r.has(r.send("OPTIONS /charges", []string{"Origin: " + other, "Access-Control-Request-Method: POST"}, "").gets(200, ""),
		map[string]string{"Access-Control-Allow-Origin": other, "Access-Control-Allow-Methods": ""})
	r.has(r.send("POST /charges", []string{"Origin: " + other}, "").gets(400, "uncertain"),
		map[string]string{"Access-Control-Allow-Origin": "", "Vary": "Origin"})
	// This is no preflight.
	r.send("OPTIONS /charges", []string{"Origin: https://a.example"}, "").gets(200, "")
	r.saw(2)
}
