package httpwire

import (
	"cmp"
	"encoding/json"
	"errors"
	"net/http"
	"strconv"
	"strings"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/spool"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

const (
	problemType = "application/problem+json"
	// typePrefix tells the guard's problems from an application's.
	typePrefix = "urn:retryledger:"
	// maxProblem is far above the size of any that a guard writes.
	maxProblem = 64 << 10
)

// Problem is a reply that the guard makes itself.
type Problem struct {
	// Status is 0 if the reason decides it.
	Status int
	// Shown replaces the status, as the step's uncertain_as asks. It changes no advice on retrying.
	Shown string
	// Reason is unspecified if the fault lies with the service behind the guard.
	Reason pb.Reason
	// Outcome is unspecified for a request that no step governs.
	Outcome    pb.Outcome
	Detail     string
	RetryAfter time.Duration
	// DuplicateOf is as in [guard.Conclusion].
	DuplicateOf string
}

// ProblemOf is a conclusion as a refusal.
func ProblemOf(c guard.Conclusion) Problem {
	return Problem{Reason: c.Reason, Outcome: c.Outcome, Shown: c.Shown(), Detail: c.Text(), RetryAfter: c.RetryAfter, DuplicateOf: c.DuplicateOf}
}

// ProblemFrom is the refusal that err carries, if it carries one.
func ProblemFrom(err error) (Problem, bool) {
	e, ok := errors.AsType[*guard.Error](err)
	if !ok {
		return Problem{}, false
	}
	details := rpcerr.From(e)
	return Problem{Reason: e.Reason, Outcome: e.Outcome, Shown: e.Shown, Detail: e.Error(), RetryAfter: details.RetryAfter, DuplicateOf: details.DuplicateOf}, true
}

// status keeps every refusal that a retry cannot cure under 412, which no client retries.
func (p Problem) status() int {
	switch p.Reason {
	case pb.Reason_REASON_UNSPECIFIED:
		return http.StatusBadGateway
	case pb.Reason_REASON_BAD_ID, pb.Reason_REASON_BAD_REQUEST:
		return http.StatusBadRequest
	case pb.Reason_REASON_TOO_LARGE:
		return http.StatusRequestEntityTooLarge
	case pb.Reason_REASON_IN_PROGRESS:
		return http.StatusConflict
	case pb.Reason_REASON_PAUSED:
		return http.StatusServiceUnavailable
	case pb.Reason_REASON_PAYLOAD_CHANGED:
		return http.StatusUnprocessableEntity
	}
	if (guard.Conclusion{Reason: p.Reason}).Unreachable() {
		return http.StatusServiceUnavailable
	}
	return http.StatusPreconditionFailed
}

// problemBody follows RFC 9457.
type problemBody struct {
	Type        string `json:"type"`
	Title       string `json:"title"`
	Status      int    `json:"status"`
	Detail      string `json:"detail"`
	Reason      string `json:"reason,omitempty"`
	Outcome     string `json:"outcome,omitempty"`
	DuplicateOf string `json:"duplicate_of,omitempty"`
	stripeMembers
}

// Write answers r with the problem.
func (p Problem) Write(w http.ResponseWriter, r *http.Request) {
	status := cmp.Or(p.Status, p.status())
	body := problemBody{Status: ShownStatus(p.Shown, status), Detail: p.Detail, Outcome: guard.FormatOutcome(p.Outcome), DuplicateOf: p.DuplicateOf}
	code := "no_reply"
	if p.Reason != pb.Reason_REASON_UNSPECIFIED {
		body.Reason = rpcerr.Name(p.Reason)
		code = strings.ToLower(body.Reason)
	}
	// After a 502 a retry does no harm: it runs only if the ledger allows it.
	curable := status >= 500 || status == http.StatusConflict || status == http.StatusRequestTimeout
	body.stripeMembers, body.Status = p.forStripe(r, code, body.Status, curable)
	body.Type, body.Title = typePrefix+code, http.StatusText(body.Status)

	h := w.Header()
	h.Set("Content-Type", problemType)
	h.Set("Cache-Control", "no-store")
	if body.Outcome != "" {
		SetOutcome(h, p.Outcome)
		h.Set(RetryHeader, strconv.FormatBool(curable))
	}
	if p.RetryAfter > 0 || status == http.StatusConflict {
		h.Set("Retry-After", strconv.FormatInt(int64(max(p.RetryAfter-1, 0)/time.Second)+1, 10))
	}
	w.WriteHeader(body.Status)
	// A client that has left needs no reply.
	_ = json.NewEncoder(w).Encode(body)
}

// ShownStatus is the status that [guard.Conclusion.Shown] names, or else own.
func ShownStatus(shown string, own int) int {
	if status, err := strconv.Atoi(shown); err == nil {
		return status
	}
	return own
}

// reasonOf is the reason in a reply, if that is a guard's refusal.
func reasonOf(h http.Header, body *spool.Spool) pb.Reason {
	if !strings.HasPrefix(h.Get("Content-Type"), problemType) {
		return pb.Reason_REASON_UNSPECIFIED
	}
	var problem struct{ Type, Reason string }
	if json.Unmarshal(plainStart(h, body, maxProblem), &problem) != nil || !strings.HasPrefix(problem.Type, typePrefix) || problem.Reason == "" {
		return pb.Reason_REASON_UNSPECIFIED
	}
	return rpcerr.Named(problem.Reason)
}
