package verdictfile

import (
	"encoding/csv"
	"fmt"
	"slices"
	"strings"
	"testing"

	"golang.org/x/text/encoding/charmap"
	"golang.org/x/text/encoding/unicode"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

const testVersion = 47421860775794

var everyRow = Defaults{Kind: pb.VerdictKind_VERDICT_KIND_FAILED, Why: "looked"}

func key(scope, id string) *pb.OperationKey {
	return &pb.OperationKey{Step: "shop/charge", Scope: scope, Id: id}
}

// table is a file as a spreadsheet holds it.
type table [][]string

func export(t testing.TB, keys ...*pb.OperationKey) table {
	t.Helper()
	var b strings.Builder
	w := NewWriter(&b)
	for _, key := range keys {
		if err := w.Write(&pb.Operation{Key: key, Version: testVersion, State: pb.State_STATE_UNCERTAIN}, nil); err != nil {
			t.Fatal(err)
		}
	}
	if err := w.Flush(); err != nil {
		t.Fatal(err)
	}
	rows, err := csv.NewReader(strings.NewReader(b.String())).ReadAll()
	if err != nil {
		t.Fatal(err)
	}
	return rows
}

func (rows table) set(row int, column, value string) table {
	rows[row][slices.Index(header, column)] = value
	return rows
}

func (rows table) each(change func(row []string) []string) table {
	changed := make(table, len(rows))
	for i, row := range rows {
		changed[i] = change(slices.Clone(row))
	}
	return changed
}

func (rows table) eachCell(change func(cell string) string) table {
	return rows.each(func(row []string) []string {
		for i := range row {
			row[i] = change(row[i])
		}
		return row
	})
}

func (rows table) save(separator rune) string {
	var b strings.Builder
	w := csv.NewWriter(&b)
	w.Comma = separator
	_ = w.WriteAll(rows) // a Builder takes everything
	return b.String()
}

func decided(t testing.TB) table {
	return export(t, key("acme", "007"), key("", "=1+1"), key("12", "order-3"), key("", "undecided")).
		set(1, "verdict", "completed").set(1, "why", "réglé; seen,\ntwice").set(1, "reply", `{"id": "ch_1", "n": 2}`).
		set(2, "verdict", "Not Applied").set(2, "why", "absent").
		set(3, "verdict", "CANCELLED").set(3, "why", "unwanted")
}

func summary(f File) string {
	text := fmt.Sprintf("problems %v, undecided %d", f.Problems, f.Undecided)
	for _, r := range f.Rows {
		text += fmt.Sprintf("\n%s|%s|%s|%d|%s|%q|%s", r.Key.Step, r.Key.Scope, r.Key.Id, r.Version, r.Kind, r.Why, r.Reply)
	}
	return text
}

func TestFileAsASpreadsheetSavesItReadsLikeTheCleanOne(t *testing.T) {
	t.Parallel()
	const want = `problems [], undecided 1
shop/charge|acme|007|47421860775794|VERDICT_KIND_COMPLETED|"réglé; seen,\ntwice"|{"id": "ch_1", "n": 2}
shop/charge||=1+1|47421860775794|VERDICT_KIND_NOT_APPLIED|"absent"|
shop/charge|12|order-3|47421860775794|VERDICT_KIND_CANCELLED|"unwanted"|`
	rows := decided(t)
	clean := rows.save(',')
	head, body, _ := strings.Cut(clean, "\n")
	utf16, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(rows.save('\t'))
	ansi, _ := charmap.Windows1252.NewEncoder().String(rows.save(';'))
	for name, text := range map[string]string{
		"clean":              clean,
		"BOM":                "\ufeff" + clean,
		"CRLF":               strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":                 strings.ReplaceAll(clean, "\n", "\r"),
		"no last line end":   strings.TrimSpace(clean),
		"semicolons":         rows.save(';'),
		"separator hint":     "sep=;\n" + rows.save(';'),
		"UTF-16 with tabs":   utf16,
		"Windows-1252":       ansi,
		"header case":        strings.ToUpper(head) + "\n" + body,
		"title":              "Outage of 1 March, the \"big one\n,,,\n\n" + clean,
		"blank rows":         head + "\n\n,,,,\n  \n" + body + ",,\n",
		"remarks":            head + "\n(name),(text),(text),(word)\n" + body + "Total,,4\n```\n",
		"header again":       head + "\n\ufeff" + clean,
		"reversed columns":   rows.each(func(row []string) []string { slices.Reverse(row); return row }).save(','),
		"extra columns":      rows.each(func(row []string) []string { return slices.Concat([]string{"", "note"}, row, []string{"note", ""}) }).save(','),
		"padded cells":       rows.eachCell(func(cell string) string { return " " + cell + "\u00a0" }).save(','),
		"apostrophes eaten":  rows.eachCell(func(cell string) string { return strings.TrimPrefix(cell, "'") }).save(','),
		"a row pasted twice": clean + rows[1:2].save(','),
	} {
		if got := summary(Read([]byte(text), Defaults{})); got != want {
			t.Errorf("%s:\n%s\nwant:\n%s", name, got, want)
		}
	}
}

func TestMistakesAreNamedByLine(t *testing.T) {
	t.Parallel()
	two := func() table { return export(t, key("acme", "007"), key("acme", "7")) }
	clean := two().save(',')
	ansi, _ := charmap.Windows1252.NewEncoder().String(two().set(2, "verdict", "completed").set(2, "reply", `"é"`).save(','))
	for _, c := range []struct {
		text    string
		line    int
		message string
	}{
		{"", 0, "no header row"},
		{"PK\x03\x04", 0, "save it as CSV"},
		{"s\x00t\x00", 0, "not text"},
		{"Title\n" + two().set(0, "verdict", "verdikt").save(','), 2, "lacks verdict"},
		{two().set(0, "state", "Verdict").save(','), 1, "two columns named verdict"},
		{two().set(1, "id", "7").save(','), 2, "do not match the row's check"},
		{two().set(0, "scope", "tenant").save(',')[:strings.LastIndex(clean, "shop")], 2, "do not match the row's check"},
		{two().set(2, "version", "4.74219E+13").save(','), 3, "do not match the row's check"},
		{"Title\n\n" + two().set(1, "why", "two\nlines").set(2, "verdict", "yes").save(','), 6, `"yes" is not a verdict`},
		{clean + two().set(1, "verdict", "completed")[1:2].save(','), 4, "line 2 has the same operation"},
		{clean[:len(clean)-30], 3, "check is missing"},
		{clean + "shop/charge,,8,completed\n", 4, "check is missing"},
		{clean + two()[1:2].save(';'), 4, "all one cell"},
		{strings.Replace(clean, "'007,,,", "'007,,seen, twice,", 1), 2, "16 cells and the header 15"},
		{strings.Replace(clean, "'007,,,", `'007,,,{"id": 1}`, 1), 2, "quote is out of place"},
		{strings.Replace(clean, "'007,,", `'007,,"never closed`, 1), 2, "quote is out of place"},
		{ansi, 3, "not UTF-8"},
	} {
		got := Read([]byte(c.text), everyRow).Problems
		if len(got) != 1 || got[0].Line != c.line || !strings.Contains(got[0].Message, c.message) {
			t.Errorf("%q\nhas the problems %v, want %q on line %d", c.text, got, c.message, c.line)
		}
	}
}

func TestRowWhoseCellsSlippedIsNotTakenForUndecided(t *testing.T) {
	t.Parallel()
	rows := export(t, key("", "1")).set(1, "verdict", "completed")
	for _, text := range []string{rows[:1].save(',') + rows[1:].save(';'), rows[:1].save(',') + ",," + rows[1:].save(',')} {
		if file := Read([]byte(text), Defaults{}); len(file.Problems) != 1 || file.Undecided > 0 {
			t.Errorf("%q reads as %s", text, summary(file))
		}
	}
}

var (
	valueLike = []string{
		"=1+1", "+1", "-1", "@SUM(A1)", "#N/A", "007", "1e5", "12E3", "12345678901234567890", "1,5", "50%", "$5", "(5)", "0x1F",
		"2026-03-01", "2026-03-01T06:00:00Z", "1/2", "1-2", "MAR-1", "Sept2", "1 Dec", "12:30 PM", "TRUE", "NaN", "'quoted", "'", `"`, " a", "a ",
	}
	textLike = []string{"order-8472", "ch_3Nx", "550e8400-e29b-41d4-a716-446655440000", "marketing-1", "it's", "a,b", "a;b"}
)

func TestOnlyWhatASpreadsheetWouldChangeGetsAnApostrophe(t *testing.T) {
	t.Parallel()
	want := map[string]string{"": "", "b;=1+1": "b;'=1+1", "a;'b": "a;''b"}
	for _, text := range valueLike {
		want[text] = "'" + text
	}
	for _, text := range textLike {
		want[text] = text
	}
	for text, cell := range want {
		if got := protect(text); got != cell {
			t.Errorf("protect(%q) = %q, want %q", text, got, cell)
		}
	}
}

func FuzzKeyComesBackAsItWentOut(f *testing.F) {
	for _, text := range slices.Concat(valueLike, textLike, []string{"a;=1", "a;'b", "'';;'; =", "check"}) {
		f.Add(text, strings.TrimSpace(text))
	}
	f.Fuzz(func(t *testing.T, scope, id string) {
		if ident.CheckText("scope", scope) != nil || ident.CheckID(id) != nil {
			return
		}
		rows := export(t, key(scope, id))
		for _, cell := range rows[1] {
			if cell != "" && strings.ContainsAny(cell[:1], "=+-@ ") {
				t.Errorf("the cell %q could start a formula", cell)
			}
		}
		eaten := rows.eachCell(func(cell string) string { return strings.TrimPrefix(cell, "'") })
		for _, text := range []string{rows.save(','), rows.save(';'), eaten.save('\t')} {
			if file := Read([]byte(text), everyRow); len(file.Rows) != 1 || !ident.SameKey(file.Rows[0].Key, key(scope, id)) {
				t.Errorf("%q reads as %s", text, summary(file))
			}
		}
	})
}

func FuzzDamagedFileNamesOnlyOperationsThatWereExported(f *testing.F) {
	rows := decided(f)
	clean := rows.save(',')
	exported := Read([]byte(clean), everyRow).Rows
	f.Add([]byte(rows.save(';')))
	for i := range len(clean) {
		if i%7 == 0 {
			f.Add([]byte(clean[:i] + clean[i+1:]))
			f.Add([]byte(clean[:i] + string(`",'0;`[i%5]) + clean[i:]))
		}
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		for _, row := range Read(data, everyRow).Rows {
			known := slices.ContainsFunc(exported, func(r Row) bool { return ident.SameKey(r.Key, row.Key) })
			if !known || row.Version != testVersion || row.Line < 2 {
				t.Errorf("line %d names %v at version %d", row.Line, row.Key, row.Version)
			}
		}
	})
}
