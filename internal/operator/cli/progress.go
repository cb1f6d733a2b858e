package cli

import (
	"fmt"
	"io"
)

// progress tells of long work in plain lines, which suit a log as well as a terminal.
type progress struct {
	w    io.Writer
	done int
}

// advance counts n more, and prints a line for each thousand passed.
func (p *progress) advance(n int, rest string) {
	const every = 1000
	if p.done += n; p.done/every > (p.done-n)/every {
		fmt.Fprintf(p.w, "%d %s\n", p.done, rest)
	}
}
