package fingerprint

import "google.golang.org/protobuf/encoding/protowire"

// output is wire format whose long lengths are put in at the end. Putting each in as
// it is known would copy a request once for every level of its nesting.
type output struct {
	data []byte
	// gaps are the bytes that stand for lengths, in order, and gapBytes how many more the known ones will take.
	gaps     []gap
	gapBytes int
	// rewritten means that some value is not written as it was given.
	rewritten bool
}

type gap struct{ at, length int }

func (o *output) tag(number protowire.Number, wire protowire.Type) {
	o.data = protowire.AppendTag(o.data, number, wire)
}

// delimited makes a field of what write writes.
func (o *output) delimited(number protowire.Number, write func()) {
	o.tag(number, protowire.BytesType)
	i, at := len(o.gaps), len(o.data)
	o.gaps, o.data = append(o.gaps, gap{at: at}), append(o.data, 0)
	start := o.size()
	write()
	length := o.size() - start
	if more := protowire.SizeVarint(uint64(length)) - 1; more > 0 {
		o.gaps[i].length, o.gapBytes = length, o.gapBytes+more
	} else {
		// What lies inside is shorter still, and has left no gap.
		o.gaps, o.data[at] = o.gaps[:i], byte(length)
	}
}

func (o *output) size() int { return len(o.data) + o.gapBytes }

func (o *output) bytes() []byte {
	if len(o.gaps) == 0 {
		return o.data
	}
	b, done := make([]byte, 0, o.size()), 0
	for _, g := range o.gaps {
		b, done = protowire.AppendVarint(append(b, o.data[done:g.at]...), uint64(g.length)), g.at+1
	}
	return append(b, o.data[done:]...)
}
