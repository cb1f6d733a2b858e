package registry

import (
	"fmt"
	"strings"

	"github.com/retryledger/retryledger/internal/protocol/enum"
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

// closest returns the choice that word most likely misspells, or "".
func closest(word string, choices []string) string {
	word = enum.Normalize(word)
	best, least := "", min(len(word)/3, 2)+1
	for _, choice := range choices {
		if d := distance(word[:min(len(word), ident.MaxName)], enum.Normalize(choice)); d < least {
			best, least = choice, d
		}
	}
	return best
}

// distance counts the insertions, deletions, replacements and swaps from a to b.
func distance(a, b string) int {
	rows := make([][]int, len(a)+1)
	for i := range rows {
		rows[i] = make([]int, len(b)+1)
		for j := range rows[i] {
			switch {
			case i == 0 || j == 0:
				rows[i][j] = i + j
			case a[i-1] == b[j-1]:
				rows[i][j] = rows[i-1][j-1]
			case i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1]:
				rows[i][j] = 1 + min(rows[i-2][j-2], rows[i-1][j], rows[i][j-1])
			default:
				rows[i][j] = 1 + min(rows[i-1][j-1], rows[i-1][j], rows[i][j-1])
			}
		}
	}
	return rows[len(a)][len(b)]
}
