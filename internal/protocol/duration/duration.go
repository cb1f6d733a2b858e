// Package duration reads and writes lengths of time as people spell them,
// days included.
package duration

import (
	"errors"
	"fmt"
	"math"
	"regexp"
	"strings"
	"time"
)

// Day is always 24 hours.
const Day = 24 * time.Hour

var term = regexp.MustCompile(`^(\d+(?:\.\d*)?|\.\d+)\s*(\pL*)\s*`)

// Parse reads a duration such as "100ms", "1m30s", "35d" or "2 hours". It
// refuses a negative one, and a number with no unit.
func Parse(text string) (time.Duration, error) {
	rest := strings.TrimSpace(text)
	if strings.HasPrefix(rest, "-") {
		return 0, fmt.Errorf("%.40q is negative", text)
	}
	var total time.Duration
	for {
		m := term.FindStringSubmatch(rest)
		if m == nil || m[2] == "" && m[0] != rest {
			return 0, fmt.Errorf("%.40q is not a duration; write one such as 500ms, 1m30s, 24h or 35d", text)
		}
		d, err := parseTerm(m[1], m[2])
		if err == nil && d > math.MaxInt64-total {
			err = errTooLong
		}
		if err != nil {
			return 0, fmt.Errorf("%.40q %w", text, err)
		}
		total += d
		if rest = rest[len(m[0]):]; rest == "" {
			return total, nil
		}
	}
}

var errTooLong = errors.New("is too long")

func parseTerm(number, unit string) (time.Duration, error) {
	if unit == "M" {
		return 0, errors.New("could mean minutes or months; write m for minutes, or d for days")
	}
	scale := int64(1)
	switch unit = strings.ToLower(unit); unit {
	case "":
		return 0, fmt.Errorf("has no unit; write, for example, %.20ss or %.20[1]sms", number)
	case "ns", "us", "µs", "μs", "ms":
	case "s", "sec", "secs", "second", "seconds", "m", "min", "mins", "minute", "minutes", "h", "hr", "hrs", "hour", "hours":
		unit = unit[:1]
	case "d", "day", "days":
		unit, scale = "h", 24
	default:
		return 0, errors.New("has an unknown unit; use ms, s, m, h or d")
	}
	d, err := time.ParseDuration(number + unit)
	if err != nil || int64(d) > math.MaxInt64/scale {
		return 0, errTooLong
	}
	return d * time.Duration(scale), nil
}

// Format writes d exactly and with no empty parts: "100ms", "1m30s", "24h",
// "35d". Days are used from 48 hours up.
func Format(d time.Duration) string {
	if d <= 0 {
		return d.String()
	}
	var b strings.Builder
	take := func(unit time.Duration, name string) {
		if d >= unit {
			fmt.Fprintf(&b, "%d%s", d/unit, name)
			d %= unit
		}
	}
	if d >= 2*Day {
		take(Day, "d")
	}
	take(time.Hour, "h")
	take(time.Minute, "m")
	if d > 0 {
		b.WriteString(d.String())
	}
	return b.String()
}
