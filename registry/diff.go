package registry

import (
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Change is one field that differs between two revisions. The field and its
// values are spelt as in a file; a value that is not set is empty.
type Change struct{ Field, From, To string }

// serverSwitches are in no file, so they are only shown.
var serverSwitches = []field{
	rare(switchField("retired", (*pb.Agreement).GetRetired, nil)),
	rare(switchField("unguarded", (*pb.Agreement).GetUnguarded, nil)),
	rare(switchField("paused", (*pb.Agreement).GetPaused, nil)),
}

// Diff lists what differs between two normalized revisions of a step, in the
// order of a file, with "retired", "unguarded" and "paused" last. It ignores revision, author and
// created_at. If previous is nil, it lists every field that next sets.
func Diff(previous, next *pb.Agreement) []Change {
	var changes []Change
	for _, f := range slices.Concat(fields, serverSwitches) {
		c := Change{Field: f.name}
		switch {
		case previous != nil && next != nil:
			c.From, c.To = f.show(previous), f.show(next)
		case next != nil:
			c.To = f.stated(next)
		case previous != nil:
			c.From = f.stated(previous)
		}
		if c.From != c.To {
			changes = append(changes, c)
		}
	}
	return changes
}
