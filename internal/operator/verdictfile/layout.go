package verdictfile

import (
	"bytes"
	"encoding/csv"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/charmap"

	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/textfile"
)

// This file finds the table in a file: its encoding, its header and its separator.

// leftovers come from converting line ends twice, and from joining files.
var leftovers = strings.NewReplacer("\r\r\n", "\n", "\ufeff", "")

// decode returns data as UTF-8 with LF line ends. A file that is not Unicode is
// read as Windows-1252, which is Excel's plain CSV, and guessed says so.
func decode(data []byte) (text string, guessed bool, err error) {
	if bytes.HasPrefix(data, []byte("PK\x03\x04")) || bytes.HasPrefix(data, []byte("\xd0\xcf\x11\xe0")) {
		return "", false, errors.New("this is a spreadsheet's own format: save it as CSV")
	}
	text, err = textfile.Decode(data)
	if guessed = !utf8.ValidString(text); guessed {
		text, err = charmap.Windows1252.NewDecoder().String(text)
	}
	return textfile.LF(leftovers.Replace(text)), guessed, err
}

var (
	// A verdict column is needed even with a default verdict: if its name were
	// misspelt, the default would overrule every verdict in it.
	required = []string{columnStep, columnID, columnVerdict, columnVersion, columnCheck}
	optional = []string{columnScope, columnWhy, columnReply}
)

// layout is where a file's table is, and how its rows are cut.
type layout struct {
	// line is the header's line, and body the text after it.
	line      int
	body      string
	separator rune
	// names are the header's cells, normalised.
	names []string
}

// findLayout takes the first line that names every required column for the
// header, so a title or notes may stand above it.
func findLayout(text string) (layout, *Problem) {
	nearest := Problem{Message: "there is no header row: start from the output of `retryledger ops list --csv`"}
	fewest := len(required) - 1
	for number := 1; text != ""; number++ {
		var line string
		line, text, _ = strings.Cut(text, "\n")
		for _, separator := range ",;\t|" {
			cells, _ := newReader(line, separator).Read() // a line that is not CSV is no header
			l := layout{line: number, body: text, separator: separator, names: normalizeAll(cells)}
			missing := slices.DeleteFunc(slices.Clone(required), func(name string) bool { return slices.Contains(l.names, name) })
			if len(missing) == 0 {
				return l, l.checkRepeats()
			}
			if len(missing) < fewest {
				fewest = len(missing)
				nearest = Problem{number, fmt.Sprintf("the header lacks %s: keep the columns that `retryledger ops list --csv` wrote",
					strings.Join(missing, " and "))}
			}
		}
	}
	return layout{}, &nearest
}

func (l layout) checkRepeats() *Problem {
	for _, name := range slices.Concat(required, optional) {
		if i := slices.Index(l.names, name); i >= 0 && slices.Contains(l.names[i+1:], name) {
			return &Problem{l.line, "the header has two columns named " + name}
		}
	}
	return nil
}

// cell returns a row's cell in the named column, or "" if there is none.
func (l layout) cell(cells []string, name string) string {
	if i := slices.Index(l.names, name); i >= 0 && i < len(cells) {
		return cells[i]
	}
	return ""
}

// repeatsHeader reports whether a row is the header again, as when two exports are joined.
func (l layout) repeatsHeader(cells []string) bool {
	return enum.Normalize(l.cell(cells, columnCheck)) == columnCheck && slices.Equal(normalizeAll(cells), l.names)
}

func normalizeAll(cells []string) []string {
	names := make([]string, len(cells))
	for i, cell := range cells {
		names[i] = enum.Normalize(cell)
	}
	return names
}

func newReader(text string, separator rune) *csv.Reader {
	r := csv.NewReader(strings.NewReader(text))
	r.Comma, r.FieldsPerRecord = separator, -1
	// Trimming would swallow a tab, and with it an empty cell.
	r.TrimLeadingSpace = separator != '\t'
	return r
}
