package registry

import (
	"fmt"
	"strings"

	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// Problem is one mistake in an agreement.
type Problem struct {
	// File and Line say where it is. Both are zero for an agreement that came
	// from no file, and Line is for a mistake in a file as a whole.
	File string
	Line int
	// Step is "workflow/name", and Field is as a file spells it, such as
	// "backoff.max". Either is empty where it does not apply. Message stands
	// alone: it names the field again.
	Step, Field, Message string
}

// String returns the problem on one line.
func (p Problem) String() string {
	var where string
	switch {
	case p.Line > 0:
		where = fmt.Sprintf("%s:%d: ", p.File, p.Line)
	case p.File != "":
		where = p.File + ": "
	}
	if p.Step == "" {
		return where + p.Message
	}
	step := p.Step
	if _, name, ok := strings.Cut(step, "/"); ok && p.Line > 0 {
		step = name // as the file spells it
	}
	if CheckName(step) != nil && CheckStep(step) != nil {
		step = ident.Quote(step)
	}
	return where + "step " + step + ": " + p.Message
}

// Problems is the error that Parse, Normalize and Conflicts return.
type Problems []Problem

// Error returns one problem a line.
func (ps Problems) Error() string {
	lines := make([]string, len(ps))
	for i, p := range ps {
		lines[i] = p.String()
	}
	return strings.Join(lines, "\n")
}
