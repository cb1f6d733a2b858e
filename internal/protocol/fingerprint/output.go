package fingerprint

import "google.golang.org/protobuf/encoding/protowire"

// output is wire format whose lengths are put in at the end. Putting each in as
// it is known would copy a request once for every level of its nesting.
type output struct {
	data []byte
	// gaps are where lengths belong, in order, and gapBytes what the known ones will take.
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
	i, start := len(o.gaps), o.size()
	o.gaps = append(o.gaps, gap{at: len(o.data)})
	write()
	o.gaps[i].length = o.size() - start
	o.gapBytes += protowire.SizeVarint(uint64(o.gaps[i].length))
}

func (o *output) size() int { return len(o.data) + o.gapBytes }

func (o *output) bytes() []byte {
	if len(o.gaps) == 0 {
		return o.data
	}
	b, done := make([]byte, 0, o.size()), 0
	for _, g := range o.gaps {
		b, done = protowire.AppendVarint(append(b, o.data[done:g.at]...), uint64(g.length)), g.at
	}
	return append(b, o.data[done:]...)
}
