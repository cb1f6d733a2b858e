package duration_test

import (
	"math"
	"strings"
	"testing"
	"time"

	"github.com/retryledger/retryledger/internal/protocol/duration"
)

func TestFormatIsShortAndReadsBackExactly(t *testing.T) {
	for want, d := range map[string]time.Duration{
		"0s": 0, "1ns": 1, "1.5µs": 1500, "100ms": 100 * time.Millisecond, "1.5s": 1500 * time.Millisecond,
		"1m": time.Minute, "1m30s": 90 * time.Second, "1h5ms": time.Hour + 5*time.Millisecond,
		"24h": duration.Day, "2d12h": 60 * time.Hour, "35d": 840 * time.Hour,
		"106751d23h47m16.854775807s": math.MaxInt64,
	} {
		if got := duration.Format(d); got != want {
			t.Errorf("Format(%v) = %q, want %q", d, got, want)
		}
		if got, err := duration.Parse(want); got != d || err != nil {
			t.Errorf("Parse(%q) = %v, %v, want %v", want, got, err, d)
		}
	}
}

func TestParseReadsWhatPeopleType(t *testing.T) {
	for text, want := range map[string]time.Duration{
		" 30 s ": 30 * time.Second, "24H": duration.Day, "1.5d": 36 * time.Hour, ".5s": 500 * time.Millisecond,
		"1 hour 30 min": 90 * time.Minute, "35 Days": 840 * time.Hour, "20MS": 20 * time.Millisecond,
	} {
		if got, err := duration.Parse(text); got != want || err != nil {
			t.Errorf("Parse(%q) = %v, %v, want %v", text, got, err, want)
		}
	}
}

func TestParseNamesTheCause(t *testing.T) {
	for text, want := range map[string]string{
		"30": "no unit; write, for example, 30s or 30ms", "0": "no unit", "1m30": "no unit",
		"": "not a duration", "soon": "not a duration", "1,5s": "not a duration",
		"-1s": "negative", "3M": "minutes or months", "1y": "unknown unit",
		"106752d": "too long", "99999999999999999999s": "too long", "100000d100000d": "too long",
	} {
		if _, err := duration.Parse(text); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Parse(%q): %v, want %q", text, err, want)
		}
	}
}
