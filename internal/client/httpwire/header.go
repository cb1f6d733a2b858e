// Package httpwire is the guard's protocol over HTTP: which step a request
// belongs to, what headers and statuses mean, and how a reply is stored.
// sdk/httpguard and the proxy share it.
package httpwire

import (
	"errors"
	"net/http"
	"regexp"
	"strings"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
)

// The headers that pass between sender and receiver, in canonical form.
const (
	KeyHeader      = "Idempotency-Key"
	PermitHeader   = "Retryledger-Permit"
	ScopeHeader    = "Retryledger-Scope"
	OutcomeHeader  = "Retryledger-Outcome"
	ReplayedHeader = "Idempotent-Replayed"
	// GuardHeader repeats an outcome that a guard wrote. A handler that copies a
	// child's reply copies both, and so is not taken to declare the child's outcome as its own.
	GuardHeader = "Retryledger-Guard-Outcome"
	// RetryHeader overrides what Stripe-style clients would infer from the status.
	RetryHeader = "Stripe-Should-Retry"
)

// longestDelay stands for any pause too long to count. It outlasts every budget.
const longestDelay = 100 * 365 * 24 * time.Hour

// parameters are those of a structured field's item, as in RFC 9651.
var parameters = regexp.MustCompile(`^(; *[a-z*][a-z0-9_.*-]*(=(` + strings.Join([]string{
	`@?-?\d+(\.\d+)?`,                 // a number or a date
	`%?"([^"\\]|\\["\\])*"`,           // a string
	"[A-Za-z*][\\w!#$%&'*+.^`|~:/-]*", // a token
	`:[A-Za-z0-9+/=]*:`,               // bytes
	`\?[01]`,                          // a boolean
}, "|") + `))?)*$`)

// ParseKey reads one Idempotency-Key, bare or as a structured field's string, whose parameters it drops.
// Whether the result is a valid ID is for the guard to say.
func ParseKey(value string) (string, error) {
	value = strings.Trim(value, " \t")
	if !strings.HasPrefix(value, `"`) {
		return value, nil
	}
	var id strings.Builder
	for i := 1; i < len(value); i++ {
		switch value[i] {
		case '"':
			switch rest := value[i+1:]; {
			case parameters.MatchString(rest):
				return id.String(), nil
			case strings.HasPrefix(strings.TrimLeft(rest, " \t"), ","):
				// A proxy has joined two headers.
				return "", errors.New("the request has more than one Idempotency-Key")
			}
			return "", errors.New("the Idempotency-Key goes on after its closing quote with something other than parameters")
		case '\\':
			if i++; i == len(value) || value[i] != '"' && value[i] != '\\' {
				return "", errors.New("the Idempotency-Key has a backslash that escapes neither a quote nor a backslash")
			}
		}
		id.WriteByte(value[i])
	}
	return "", errors.New("the Idempotency-Key has no closing quote")
}

// FormatKey writes an ID bare, as providers expect it, unless it would be taken for a quoted one.
func FormatKey(id string) string {
	if strings.HasPrefix(id, `"`) {
		return `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(id) + `"`
	}
	return id
}

// Keys are the keys in all of a request's headers of that name. Only
// Idempotency-Key has a syntax; any other holds the key as it is.
func Keys(h http.Header, name string) ([]string, error) {
	ids := Values(h, name)
	if !strings.EqualFold(name, KeyHeader) {
		return ids, nil
	}
	for i, value := range ids {
		var err error
		if ids[i], err = ParseKey(value); err != nil {
			return nil, err
		}
	}
	return ids, nil
}

// Values is a copy of a header's values, however the map spells its name.
func Values(h http.Header, name string) []string {
	var values []string
	for key, list := range h {
		if strings.EqualFold(key, name) {
			values = append(values, list...)
		}
	}
	return values
}

// Delete removes a header, however the map spells its name.
func Delete(h http.Header, name string) {
	for key := range h {
		if strings.EqualFold(key, name) {
			delete(h, key)
		}
	}
}

// SetOutcome puts a guard's word on a reply.
func SetOutcome(h http.Header, outcome pb.Outcome) {
	h.Set(OutcomeHeader, guard.FormatOutcome(outcome))
	h.Set(GuardHeader, guard.FormatOutcome(outcome))
}

// DeleteOutcome takes any outcome off a reply.
func DeleteOutcome(h http.Header) {
	h.Del(OutcomeHeader)
	h.Del(GuardHeader)
}

// Elements are the members of a header that holds a list.
func Elements(h http.Header, name string) []string {
	var list []string
	for _, value := range Values(h, name) {
		for element := range strings.SplitSeq(value, ",") {
			if element = strings.TrimSpace(element); element != "" {
				list = append(list, element)
			}
		}
	}
	return list
}
