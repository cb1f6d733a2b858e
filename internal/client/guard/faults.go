package guard

import (
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Faults is how sdktest breaks a user's calls, whatever their transport.
type Faults interface {
	// LosesReply is asked when a reply is about to reach its sender.
	LosesReply(step string) bool
	// Crashes is asked between a claim's work and its report.
	Crashes(a *pb.Agreement) bool
}

// SetFaults must be called before the Guard is used.
func (g *Guard) SetFaults(faults Faults) { g.faults = faults }

func (g *Guard) losesReply(key *pb.OperationKey) bool {
	return g.faults != nil && g.faults.LosesReply(key.GetStep())
}

func (g *Guard) crashes(a *pb.Agreement) bool { return g.faults != nil && g.faults.Crashes(a) }

// broken looks to a sender like a connection that was lost.
func broken(key *pb.OperationKey) Conclusion {
	c := Refusal(pb.Reason_REASON_LEDGER_UNAVAILABLE, "the connection broke, as the test asked")
	c.Key = key
	return c
}
