package httpwire

import (
	"math"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// longestDelay stands for any pause too long to count. It outlasts every budget.
const longestDelay = 100 * 365 * 24 * time.Hour

// millisecondHeaders are OpenAI's and Azure's finer forms of Retry-After.
var millisecondHeaders = []string{"Retry-After-Ms", "X-Ms-Retry-After-Ms"}

// dateLayouts are HTTP's three, and what the usual libraries write in their place. A date with no zone is in UTC.
var dateLayouts = []string{
	time.RFC850, time.ANSIC, "Mon, _2 Jan 2006 15:04:05 GMT", "Mon, _2 Jan 2006 15:04:05 UTC", "Mon, _2 Jan 2006 15:04:05 -0700",
	time.RFC3339, "2006-01-02T15:04Z07:00", "2006-01-02T15:04:05Z0700", "2006-01-02T15:04:05", time.DateTime, "2006-01-02 15:04:05 UTC",
}

var amount = regexp.MustCompile(`^\+?((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)(?: ?(?:secs?|seconds?))?$`)

// retryAfter is the longest pause that a reply asks for. A value that cannot be read asks for none.
func retryAfter(h http.Header, now time.Time) time.Duration {
	// A date is by the receiver's clock, which may differ from ours.
	if sent, err := http.ParseTime(h.Get("Date")); err == nil {
		now = sent
	}
	var longest time.Duration
	for _, value := range h.Values("Retry-After") {
		longest = max(longest, readPause(value, time.Second, now))
	}
	for _, name := range millisecondHeaders {
		longest = max(longest, readPause(h.Get(name), time.Millisecond, now))
	}
	return min(longest, longestDelay)
}

// readPause reads a date, or amounts that are in unit unless they say otherwise.
func readPause(value string, unit time.Duration, now time.Time) (pause time.Duration) {
	if value = strings.Trim(value, " \t\""); value == "" {
		return 0
	}
	for _, layout := range dateLayouts {
		if date, err := time.Parse(layout, value); err == nil {
			return date.Sub(now)
		}
	}
	// A proxy may have joined two headers into a list.
	for element := range strings.SplitSeq(value, ",") {
		pause = max(pause, readAmount(strings.ToLower(strings.TrimSpace(element)), unit, now))
	}
	return pause
}

func readAmount(text string, unit time.Duration, now time.Time) time.Duration {
	match := amount.FindStringSubmatch(text)
	if match == nil {
		pause, _ := time.ParseDuration(text) // as in 500ms or 1m30s
		return pause
	}
	n, _ := strconv.ParseFloat(match[1], 64) // On overflow this is infinite, which is what is wanted.
	// A number that is within a year of the Unix time, in seconds or milliseconds, is that time.
	const year = 365 * 24 * 3600e3
	for _, millis := range []float64{n * 1000, n} {
		if ahead := millis - float64(now.UnixMilli()); math.Abs(ahead) < year {
			return time.Duration(ahead * float64(time.Millisecond))
		}
	}
	return time.Duration(min(math.Round(n*float64(unit)), float64(longestDelay)))
}
