package httpwire

import (
	"math/big"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/retryledger/retryledger/internal/ident"
)

var now = time.Date(2026, 3, 1, 6, 0, 0, 0, time.UTC)

var pauses = map[string]time.Duration{
	"2": 2 * time.Second, " 002 ": 2 * time.Second, "3600": time.Hour, "99999999999999999999": longestDelay,
	"Sun, 01 Mar 2026 06:00:02 GMT": 2 * time.Second, "Sunday, 01-Mar-26 06:00:02 GMT": 2 * time.Second, "Sun Mar  1 06:00:02 2026": 2 * time.Second,
	"Fri, 31 Dec 9999 23:59:59 GMT": longestDelay, "Sun, 01 Mar 2026 05:00:00 GMT": 0,
	"": 0, "0": 0, "-1": 0, "+1": 0, "1.5": 0, "1e3": 0, "1 2": 0, "soon": 0,
}

func TestRetryAfterReadsEveryForm(t *testing.T) {
	for value, want := range pauses {
		if got := RetryAfter(http.Header{"Retry-After": {value}}, now); got != want {
			t.Errorf("%q: got %v, want %v", value, got, want)
		}
	}
	if got := RetryAfter(http.Header{"Retry-After": {"1", "soon", "5", "2"}}, now); got != 5*time.Second {
		t.Errorf("of several values, got %v", got)
	}
}

func FuzzRetryAfterIsNeverNegativeNorEarly(f *testing.F) {
	for value := range pauses {
		f.Add(value, "Sun, 01 Mar 2026 05:59:00 GMT")
	}
	f.Fuzz(func(t *testing.T, value, date string) {
		got := RetryAfter(http.Header{"Retry-After": {value}, "Date": {date}}, now)
		if got < 0 || got > longestDelay {
			t.Fatalf("got %v", got)
		}
		seconds, ok := new(big.Int).SetString(value, 10)
		if ok && value[0] != '+' && value[0] != '-' && got != longestDelay && seconds.Cmp(big.NewInt(int64(got/time.Second))) != 0 {
			t.Fatalf("got %v for %s seconds", got, value)
		}
	})
}

func FuzzKeysKeepTheirIdentity(f *testing.F) {
	for _, value := range []string{"k", `"k"`, `"a\"b\\"`, `a"b`, `"`, `"\`, `"a"b`, `"a\n"`, ` "k" `, `""`} {
		f.Add(value)
	}
	f.Fuzz(func(t *testing.T, value string) {
		quote := func(id string) string {
			return `"` + strings.ReplaceAll(strings.ReplaceAll(id, `\`, `\\`), `"`, `\"`) + `"`
		}
		// Only the two spellings of an ID may parse to it.
		if id, err := ParseKey(value); err == nil {
			if trimmed := strings.Trim(value, " \t"); trimmed != id && trimmed != quote(id) {
				t.Fatalf("%q was read as %q", value, id)
			}
		}
		if ident.CheckID(value) != nil {
			return
		}
		for _, written := range []string{FormatKey(value), quote(value)} {
			if id, err := ParseKey(written); err != nil || id != value {
				t.Fatalf("%q came back from %q as %q, %v", value, written, id, err)
			}
		}
	})
}
