// Package httpwire is the guard's protocol over HTTP: which step a request
// belongs to, what headers and statuses mean, and how a reply is stored.
// sdk/httpguard and the proxy share it.
package httpwire

import (
	"net/http"
	"strings"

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
