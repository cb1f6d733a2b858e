package httpwire

import (
	"math/big"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/retryledger/retryledger/internal/protocol/ident"
)

var now = time.Date(2026, 3, 1, 6, 0, 0, 0, time.UTC)

var pauses = map[string]time.Duration{
	"2": 2 * time.Second, " 002 ": 2 * time.Second, "3600": time.Hour, "99999999999999999999": longestDelay,
	"Sun, 01 Mar 2026 06:00:02 GMT": 2 * time.Second, "Sunday, 01-Mar-26 06:00:02 GMT": 2 * time.Second, "Sun Mar  1 06:00:02 2026": 2 * time.Second,
	"Fri, 31 Dec 9999 23:59:59 GMT": longestDelay, "Sun, 01 Mar 2026 05:00:00 GMT": 0,
	"": 0, "0": 0, "-1": 0, "-1.5": 0, "1 2": 0, "soon": 0, "NaN": 0, "Inf": 0, "0x10": 0, "1.2.3": 0, "Sun, 99 Mar 2026 06:00:02 GMT": 0,

	// What providers write, though HTTP does not allow it.
	"2.0": 2 * time.Second, "1.5": 1500 * time.Millisecond, ".3": 300 * time.Millisecond, "+1": time.Second, "1.0E3": 1000 * time.Second, "1e999": longestDelay,
	`"2"`: 2 * time.Second, "2, 3": 3 * time.Second, "2 Seconds": 2 * time.Second, "2s": 2 * time.Second, "500ms": time.Second / 2, "1m30s": 90 * time.Second,
	"1772344802": 2 * time.Second, "1772344802500": 2500 * time.Millisecond, "1772344000": 0, "999999999": 999999999 * time.Second,
	"Sun, 1 Mar 2026 06:00:02 GMT": 2 * time.Second, "Sun, 01 Mar 2026 06:00:02 UTC": 2 * time.Second, "Sun, 01 Mar 2026 07:00:02 +0100": 2 * time.Second,
	"2026-03-01T06:00:02Z": 2 * time.Second, "2026-03-01T07:00:02.500+01:00": 2500 * time.Millisecond, "2026-03-01T06:01Z": time.Minute,
	"2026-03-01T06:00:02.000+0000": 2 * time.Second, "2026-03-01 06:00:02": 2 * time.Second, "2026-03-01 06:00:02 UTC": 2 * time.Second,
}

func TestRetryAfterReadsEveryForm(t *testing.T) {
	for value, want := range pauses {
		if got := retryAfter(http.Header{"Retry-After": {value}}, now); got != want {
			t.Errorf("%q: got %v, want %v", value, got, want)
		}
	}
	if got := retryAfter(http.Header{"Retry-After": {"1", "soon", "5", "2"}}, now); got != 5*time.Second {
		t.Errorf("of several values, got %v", got)
	}
	for _, name := range []string{"Retry-After-Ms", "X-Ms-Retry-After-Ms"} {
		if got := retryAfter(http.Header{name: {"1500"}, "Retry-After": {"1"}}, now); got != 1500*time.Millisecond {
			t.Errorf("with %s, got %v", name, got)
		}
	}
}

func FuzzRetryAfterIsNeverNegativeNorEarly(f *testing.F) {
	for value := range pauses {
		f.Add(value, "Sun, 01 Mar 2026 05:59:00 GMT")
	}
	f.Fuzz(func(t *testing.T, value, date string) {
		got := retryAfter(http.Header{"Retry-After": {value}, "Date": {date}}, now)
		if got < 0 || got > longestDelay {
			t.Fatalf("got %v", got)
		}
		seconds, ok := new(big.Int).SetString(value, 10)
		// A longer number may be a Unix time.
		if ok && value[0] != '-' && len(value) < 10 && got != longestDelay && seconds.Cmp(big.NewInt(int64(got/time.Second))) != 0 {
			t.Fatalf("got %v for %s seconds", got, value)
		}
	})
}

func TestQuotedKeyMayHaveParametersAndNothingElse(t *testing.T) {
	for _, rest := range []string{";a", ";a=1", "; a=-1.5;b=?0", `;a="x;\"y"`, ";a=t/x:y", ";*a=:aGk=:", ";at=@1700000000", `;a=%"f%c3%bc"`} {
		if id, err := parseKey(`"k"` + rest); id != "k" || err != nil {
			t.Errorf("with %s got %q, %v", rest, id, err)
		}
	}
	for rest, cause := range map[string]string{
		`, "j"`: "more than one", `;a=1, "j"`: "goes on", "x": "goes on", ";": "goes on", ";A=1": "goes on", ";a=": "goes on", `;a="x`: "goes on", " ;a": "goes on",
	} {
		if id, err := parseKey(`"k"` + rest); err == nil || !strings.Contains(err.Error(), cause) {
			t.Errorf("with %s got %q, %v", rest, id, err)
		}
	}
	if id, _ := parseKey("k;a=1"); id != "k;a=1" {
		t.Errorf("a bare key became %q", id)
	}
}

func FuzzKeysKeepTheirIdentity(f *testing.F) {
	for _, value := range []string{"k", `"k"`, `"a\"b\\"`, `a"b`, `"`, `"\`, `"a"b`, `"a\n"`, ` "k" `, `""`, `"k";a=1;b="x"`} {
		f.Add(value)
	}
	f.Fuzz(func(t *testing.T, value string) {
		quote := func(id string) string {
			return `"` + strings.ReplaceAll(strings.ReplaceAll(id, `\`, `\\`), `"`, `\"`) + `"`
		}
		// Only the two spellings of an ID may parse to it, the quoted one with parameters too.
		if id, err := parseKey(value); err == nil {
			if trimmed := strings.Trim(value, " \t"); trimmed != id && trimmed != quote(id) && !strings.HasPrefix(trimmed, quote(id)+";") {
				t.Fatalf("%q was read as %q", value, id)
			}
		}
		if ident.CheckID(value) != nil {
			return
		}
		for _, written := range []string{FormatKey(value), quote(value)} {
			if id, err := parseKey(written); err != nil || id != value {
				t.Fatalf("%q came back from %q as %q, %v", value, written, id, err)
			}
		}
	})
}
