package httpwire

import (
	"net/http"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// stripeMembers are the part of a problem that Stripe's clients read. Some take any JSON without it for a success.
type stripeMembers struct {
	// Error is a stripeError, or only its code with a Description beside it.
	Error       any    `json:"error"`
	Description string `json:"error_description,omitempty"`
}

type stripeError struct {
	Type    string `json:"type"`
	Code    string `json:"code"`
	Message string `json:"message"`
}

// forStripe gives the members and the status with which r's client raises its own error, and retries if
// the problem is curable. No one form does that for all. Each needs an object for its own error, but
// stripe-go then ignores Stripe-Should-Retry, and retries only a 429 with the code lock_timeout.
func (p Problem) forStripe(r *http.Request, code string, status int, curable bool) (stripeMembers, int) {
	object := stripeError{Type: "idempotency_error", Code: code, Message: p.Detail}
	client := r.UserAgent()
	stripe := strings.HasPrefix(client, "Stripe/")
	stripeGo := stripe && strings.Contains(client, " GoBindings/")
	didNotRun := status < http.StatusInternalServerError || p.Outcome == pb.Outcome_OUTCOME_NOT_APPLIED
	if p.Outcome == pb.Outcome_OUTCOME_UNSPECIFIED || !didNotRun {
		// This is Stripe's own word for a request that may have applied.
		object.Type = "api_error"
	}
	switch {
	case !curable, p.Outcome == pb.Outcome_OUTCOME_UNSPECIFIED:
	case !stripe, stripeGo && !didNotRun && p.Reason == pb.Reason_REASON_UNSPECIFIED:
		// Release 1 gave everyone this form. stripe-go retries it as the lost reply that it is, and then learns the outcome.
		return stripeMembers{Error: code, Description: p.Detail}, status
	case stripeGo && didNotRun && p.Shown == "" && r.Header.Get(PermitHeader) == "":
		// A 429 says that this request did not run. It must not replace a status that uncertain_as or retry_on relies on.
		object.Code, status = "lock_timeout", http.StatusTooManyRequests
	}
	return stripeMembers{Error: object}, status
}
