package verdictfile

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/registry"
)

// Row is a verdict on one version of one operation.
type Row struct {
	// Line is where the row starts in the file.
	Line    int
	Key     *pb.OperationKey
	Version int64
	Kind    pb.VerdictKind
	Why     string
	// Reply is the reply's text, or empty. It has not been checked.
	Reply string
}

// Defaults stand in for empty cells.
type Defaults struct {
	Kind pb.VerdictKind
	Why  string
}

// Problem is a mistake in a file. Line is 0 if it concerns the whole file.
type Problem struct {
	Line    int
	Message string
}

// File is what a verdict file holds. Act on its rows only if it has no problems.
type File struct {
	// Rows are in the file's order, one for each operation.
	Rows []Row
	// Undecided counts the rows that have no verdict.
	Undecided int
	// Guessed means that the file was not Unicode, and was read as Windows-1252.
	Guessed  bool
	Problems []Problem
}

// Read reads a whole file, and finds all its problems at once.
func Read(data []byte, defaults Defaults) File {
	text, guessed, err := decode(data)
	if err != nil {
		return File{Problems: []Problem{{Message: err.Error()}}}
	}
	l, problem := findLayout(text)
	if problem != nil {
		return File{Problems: []Problem{*problem}}
	}
	r := reader{File: File{Guessed: guessed}, layout: l, defaults: defaults, seen: map[[16]byte]Row{}}
	for records := newReader(l.body, l.separator); ; {
		cells, err := records.Read()
		if errors.Is(err, io.EOF) {
			return r.File
		}
		if bad, ok := errors.AsType[*csv.ParseError](err); ok {
			r.Problems = append(r.Problems, Problem{l.line + bad.StartLine,
				`a quote is out of place: wrap a cell that holds quotes in quotes, and double those inside, as in "{""id"": 7}"`})
			continue
		}
		line, _ := records.FieldPos(0)
		if err := r.add(l.line+line, cells); err != nil {
			r.Problems = append(r.Problems, Problem{l.line + line, err.Error()})
		}
	}
}

type reader struct {
	File
	layout
	defaults Defaults
	seen     map[[16]byte]Row
}

func (r *reader) add(line int, cells []string) error {
	text := func(name string) string { return strings.TrimSpace(r.cell(cells, name)) }
	if r.repeatsHeader(cells) || r.isRemark(cells) {
		return nil
	}
	row := Row{Line: line, Kind: r.defaults.Kind, Why: cmp.Or(text(columnWhy), r.defaults.Why), Reply: text(columnReply)}
	// If the check is out of place, so is the verdict, and an empty cell means nothing.
	if text(columnVerdict) == "" && row.Kind == pb.VerdictKind_VERDICT_KIND_UNSPECIFIED && checkAlone.MatchString(text(columnCheck)) {
		r.Undecided++
		return nil
	}
	var err error
	if row.Key, row.Version, err = r.identify(cells); err != nil {
		return err
	}
	if verdict := text(columnVerdict); verdict != "" {
		if row.Kind, err = explain.ParseVerdict(verdict); err != nil {
			return err
		}
	}
	switch {
	case row.Why == "":
		return errors.New("why is empty: fill in the evidence, or give --why for all such rows")
	case r.Guessed && utf8.RuneCountInString(row.Reply) < len(row.Reply):
		// Callers will get this text, so a guess at its letters will not do.
		return errors.New("the reply is not plain ASCII and the file is not UTF-8: save it as CSV in UTF-8")
	}

	hash := ident.Hash(row.Key)
	first, repeated := r.seen[hash]
	switch {
	case !repeated:
		r.seen[hash] = row
		r.Rows = append(r.Rows, row)
	case first.Kind != row.Kind || first.Reply != row.Reply || first.Version != row.Version:
		return fmt.Errorf("line %d has the same operation with another verdict, reply or version", first.Line)
	}
	return nil
}

// isRemark reports whether a row shows no sign of an operation or a verdict,
// like a blank row, a note or a total.
func (r *reader) isRemark(cells []string) bool {
	_, noVerdict := explain.ParseVerdict(r.cell(cells, columnVerdict))
	step := strings.Trim(r.cell(cells, columnStep), " '")
	return !slices.ContainsFunc(cells, checkInside.MatchString) && noVerdict != nil && registry.CheckStep(step) != nil
}

// identify finds the reading of a row's cells that its check vouches for.
func (r *reader) identify(cells []string) (*pb.OperationKey, int64, error) {
	want := strings.ToLower(strings.TrimSpace(r.cell(cells, columnCheck)))
	digits := strings.TrimPrefix(strings.TrimSpace(r.cell(cells, columnVersion)), "'")
	if version, err := strconv.ParseInt(digits, 10, 64); err == nil {
		for _, step := range readings(r.cell(cells, columnStep)) {
			for _, scope := range readings(r.cell(cells, columnScope)) {
				for _, id := range readings(r.cell(cells, columnID)) {
					if check(step, scope, id, digits) == want {
						return &pb.OperationKey{Step: step, Scope: scope, Id: id}, version, nil
					}
				}
			}
		}
	}
	switch {
	case len(cells) > len(r.names):
		return nil, 0, fmt.Errorf("the row has %d cells and the header %d: wrap a cell that holds %q in quotes", len(cells), len(r.names), r.separator)
	case len(cells) == 1 && checkInside.MatchString(cells[0]):
		return nil, 0, fmt.Errorf("the row is all one cell: separate its cells by %q, as in the header", r.separator)
	case want == "":
		return nil, 0, errors.New("the check is missing: only whole rows from `retryledger ops list --csv` can take a verdict")
	}
	return nil, 0, fmt.Errorf("step %.80q, scope %.80q, id %.80q and version %.20q do not match the row's check, so one of them changed "+
		"after the export, as when a spreadsheet turns text into a number or a date: export the row again",
		r.cell(cells, columnStep), r.cell(cells, columnScope), r.cell(cells, columnID), digits)
}
