package guard

import (
	"strconv"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

// The metadata that passes between sender and receiver, as gRPC spells it.
const (
	IDHeader       = protocol.DefaultIDHeader
	PermitHeader   = "retryledger-permit"
	ScopeHeader    = "retryledger-scope"
	OutcomeHeader  = "retryledger-outcome"
	ReplayedHeader = "idempotent-replayed"
	// GuardHeader repeats an outcome that a guard wrote, so that a copy of it declares nothing.
	GuardHeader = "retryledger-guard-outcome"
)

// FormatOutcome is the value of the outcome header, or empty if the outcome is unspecified.
func FormatOutcome(outcome pb.Outcome) string {
	if outcome == pb.Outcome_OUTCOME_UNSPECIFIED {
		return ""
	}
	return enum.Word(outcome)
}

// ParseOutcome reads the values of the outcome header. None is unspecified;
// an unknown word, or two that disagree, is uncertain.
func ParseOutcome(values []string) pb.Outcome {
	result := pb.Outcome_OUTCOME_UNSPECIFIED
	for i, value := range values {
		outcome := enum.Named[pb.Outcome](strings.ToUpper(strings.ReplaceAll(strings.TrimSpace(value), "-", "_")))
		if outcome == pb.Outcome_OUTCOME_UNSPECIFIED || i > 0 && outcome != result {
			return pb.Outcome_OUTCOME_UNCERTAIN
		}
		result = outcome
	}
	return result
}

// resendMarks are the headers by which a layer gives away that it resent a
// request, with the value that each has on a first try.
var resendMarks = []struct {
	header, layer string
	first         int
}{
	{"grpc-previous-rpc-attempts", "grpc-service-config", 0},
	{"x-retry-attempt", "grpc-middleware-retry", 0},
	{"x-envoy-attempt-count", "envoy", 1},
}

// ResentBy names the layer that resent a request, if its headers tell.
func ResentBy(values func(header string) []string) string {
	for _, mark := range resendMarks {
		for _, value := range values(mark.header) {
			if n, err := strconv.Atoi(value); err == nil && n > mark.first {
				return mark.layer
			}
		}
	}
	return ""
}
