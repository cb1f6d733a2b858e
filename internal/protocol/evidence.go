// Package protocol holds the rules that the ledger and its clients must agree
// on, each stated once. It does no I/O.
package protocol

import (
	"net/http"
	"slices"
	"strconv"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// The statuses of work that gave no reply, where its transport has none for that.
const (
	Timeout      = "TIMEOUT"
	Disconnected = "DISCONNECTED"
	Panic        = "PANIC"
)

// Unfinished is the status of a handler that committed its receipt, then began a
// call that did not complete, and returned no success. That receipt is not the whole work.
const Unfinished = "UNFINISHED"

// Source is who gave a reply.
type Source int

const (
	// Handler is a service's own handler, or the upstream of its proxy.
	Handler Source = iota
	// ThirdParty is the receiver of an external step.
	ThirdParty
	// Path is whatever answered a request for a guarded receiver. That may be
	// something before the guard, such as a gateway or a login page.
	Path
)

// Transaction is what is known of the transaction that holds a handler's receipt.
type Transaction int

// The states of a handler's transaction.
const (
	NoTransaction Transaction = iota
	MayHaveCommitted
	RolledBack
)

// Evidence is all that is known of how one send, or one run of a handler, ended.
type Evidence struct {
	Source Source
	// Status is a gRPC code name, an HTTP code, or one of the constants above.
	// For gRPC inside an HTTP reply it is the gRPC code, not the 200 around it.
	Status string
	// Declared is the outcome that the handler or the receiver stated.
	Declared pb.Outcome
	// Reason is set if the reply is the refusal of a guard further on.
	Reason pb.Reason
	// Unsent means that the request provably never left.
	Unsent bool
	// Silent means that the handler chose no status: its context had ended, or its reply never came.
	Silent bool
	// SlashRedirect is a 307 or 308 that only adds or removes the path's last slash.
	SlashRedirect bool
	// Child means that the handler made a guarded call that did not fail.
	Child       bool
	Transaction Transaction
	// NoOwnEffect means that the handler can change nothing but through its calls and its transaction.
	NoOwnEffect bool
}

// Proves is the outcome that the evidence proves on step a. The first row that fits decides.
func (e Evidence) Proves(a *pb.Agreement) pb.Outcome {
	released := slices.Contains(NotAppliedOn(a), e.Status)
	outcome := pb.Outcome_OUTCOME_UNCERTAIN
	switch {
	case e.Declared != pb.Outcome_OUTCOME_UNSPECIFIED:
		outcome = e.Declared
	case e.Silent, !e.Unsent && provesNothing(a, e.Status):
	case e.Success() && !released:
		outcome = pb.Outcome_OUTCOME_COMPLETED
	case e.Child, e.Source == Path:
		// Uncertain: the child may have applied, and a gateway's error says nothing of the receiver behind it.
	case e.Unsent, released, e.SlashRedirect:
		outcome = pb.Outcome_OUTCOME_NOT_APPLIED
	case e.rejection():
		outcome = pb.Outcome_OUTCOME_FAILED
	case e.Transaction == RolledBack, e.NoOwnEffect:
		outcome = pb.Outcome_OUTCOME_NOT_APPLIED
	}
	if e.Transaction == MayHaveCommitted && outcome != pb.Outcome_OUTCOME_COMPLETED {
		// The commit may have landed whatever the handler says. Only the receipt can tell.
		return pb.Outcome_OUTCOME_UNCERTAIN
	}
	return outcome
}

// provesNothing reports a status that the step distrusts. A 408 is usually a
// timeout wrapper's, which answers while the work goes on.
func provesNothing(a *pb.Agreement, status string) bool {
	return slices.Contains(a.GetUncertainOn().GetNames(), status) || status == "408" && !slices.Contains(NotAppliedOn(a), status)
}

// Success reports a status that says that the work was done.
func (e Evidence) Success() bool {
	switch code := httpCode(e.Status); code {
	case http.StatusSeeOther:
		return e.Source != Path
	case http.StatusFound:
		// From anybody else this is as likely to lead to a login page as to the result.
		return e.Source == Handler
	default:
		return e.Status == "OK" || code/100 == 2
	}
}

// rejections refuse the request itself. They leave out every status that speaks
// of a timeout or a cancellation, and every 4xx that IANA has not assigned.
var rejections = []string{
	"INVALID_ARGUMENT", "FAILED_PRECONDITION", "NOT_FOUND", "ALREADY_EXISTS", "OUT_OF_RANGE",
	"400", "401", "402", "403", "404", "405", "406", "407", "409", "410", "411", "412", "413", "414", "415", "416", "417",
	"421", "422", "423", "424", "425", "426", "428", "429", "431", "451",
}

func (e Evidence) rejection() bool {
	// Providers answer 409 while an earlier request with the same key is running.
	busy := e.Status == "409" && e.Source != Handler
	// A guard's refusal uses the same statuses, and confirms nothing.
	return slices.Contains(rejections, e.Status) && !busy && e.Reason == pb.Reason_REASON_UNSPECIFIED
}

// httpCode is 0 for a status that is not HTTP's.
func httpCode(status string) int {
	if len(status) != 3 {
		return 0
	}
	code, _ := strconv.Atoi(status)
	return code
}

// Overstated reports whether a claimant inferred more from a status than the
// status proves, as release 1 did from a 408 or a redirect. The ledger sees only
// the status, so it doubts only what no other evidence can explain.
func Overstated(a *pb.Agreement, outcome pb.Outcome, status string) bool {
	e := Evidence{Status: status}
	if a.GetExternal() {
		e.Source = ThirdParty
	}
	class, proved := httpCode(status)/100, e.Proves(a)
	switch outcome {
	case pb.Outcome_OUTCOME_COMPLETED:
		return class == 3 && proved != outcome
	case pb.Outcome_OUTCOME_FAILED:
		return provesNothing(a, status) || class == 4 && proved == pb.Outcome_OUTCOME_UNCERTAIN
	case pb.Outcome_OUTCOME_NOT_APPLIED:
		// Release 1 took a timeout on a connection with no address for a call that never left.
		return provesNothing(a, status) || a.GetExternal() && status == "DEADLINE_EXCEEDED" && proved != outcome
	}
	return false
}

// Redirects reports a status that asks for the same request at another address.
func Redirects(status string) bool { return status == "307" || status == "308" }

// DefaultNotAppliedOn is the not_applied_on of an HTTP step that states none.
func DefaultNotAppliedOn() []string { return []string{"401", "403", "425", "429"} }

// NotAppliedOn is the statuses that release a claim. Release 1 stored its
// default with 408 in it, and that list is read without.
func NotAppliedOn(a *pb.Agreement) []string {
	names := a.GetNotAppliedOn().GetNames()
	if len(names) == 5 && slices.Equal(slices.Sorted(slices.Values(names)), []string{"401", "403", "408", "425", "429"}) {
		return DefaultNotAppliedOn()
	}
	return names
}

// NotAppliedAs is the status that an application sees for "not applied", on a
// step whose uncertain_as is the given one.
func NotAppliedAs(uncertainAs string) string {
	if httpCode(uncertainAs) != 0 {
		return "503"
	}
	return "UNAVAILABLE"
}
