package protocol

import (
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Part is what a service does in a step.
type Part int

// The parts.
const (
	Stranger Part = iota
	Sender
	Receiver
	Hop
)

// PartOf is a service's part in a step today, under its current name or a former
// one, given all the step's revisions, oldest first.
func PartOf(revisions []*pb.Agreement, service string) Part {
	if service == Anyone {
		return Stranger
	}
	for _, b := range Bindings(revisions) {
		switch {
		case service == b.Sender:
			return Sender
		case service == b.Receiver:
			return Receiver
		case slices.Contains(b.Agreement.GetPassive(), service):
			return Hop
		}
	}
	return Stranger
}
