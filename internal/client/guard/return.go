package guard

import (
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// Return is how one send, or one run of a handler, ended.
type Return struct {
	protocol.Evidence
	RetryAfter time.Duration
	NoRetry    bool
	// Reply builds what is stored, and returns nil if that would be too large.
	// It is called only if the reply is needed, and may itself be nil if there is none.
	Reply func() *pb.Reply
	// Err becomes the cause of the caller's error.
	Err error
}

// Relays takes in the outcome that a handler's reply has copied from a guard's, if it has one. That speaks of a child.
func (ret *Return) Relays(child pb.Outcome) {
	if child == pb.Outcome_OUTCOME_UNSPECIFIED {
		return
	}
	ret.Child = child != pb.Outcome_OUTCOME_FAILED
	if ret.Declared == child {
		ret.Declared = pb.Outcome_OUTCOME_UNSPECIFIED
		// A status that proved no success further on, as a 302 to a login page, proves none here.
		if !settles(child) && ret.Success() {
			ret.Declared = pb.Outcome_OUTCOME_UNCERTAIN
		}
	}
}
