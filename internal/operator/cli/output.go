package cli

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
)

// safe makes stored text fit to print on one line of a terminal. Whatever
// could move the cursor, start an escape sequence, reorder text or hide
// itself is spelt out as in a Go string: \n, \x1b, \u202e.
func safe(text string) string {
	var b strings.Builder
	for len(text) > 0 {
		r, size := utf8.DecodeRuneInString(text)
		if unicode.IsGraphic(r) && (r != utf8.RuneError || size > 1) {
			b.WriteString(text[:size])
		} else {
			quoted := strconv.Quote(text[:size])
			b.WriteString(quoted[1 : len(quoted)-1])
		}
		text = text[size:]
	}
	return b.String()
}

// safeLines is safe for text whose line breaks and tabs are meant.
func safeLines(text string) string {
	lines := strings.Split(text, "\n")
	for i, line := range lines {
		lines[i] = safe(strings.ReplaceAll(line, "\t", "    "))
	}
	return strings.Join(lines, "\n")
}

// table prints aligned columns, and makes every cell safe.
type table struct{ *tabwriter.Writer }

// newTable starts a table, which the caller flushes.
func newTable(w io.Writer, header ...string) table {
	t := table{tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)}
	if len(header) > 0 {
		t.row(header...)
	}
	return t
}

func (t table) row(cells ...string) {
	printable := make([]string, len(cells))
	for i, cell := range cells {
		printable[i] = safe(cell)
	}
	fmt.Fprintln(t, strings.Join(printable, "\t"))
}

// addJSONFlag gives cmd the --json flag.
func addJSONFlag(cmd *cobra.Command) *bool {
	return cmd.Flags().Bool("json", false, "print JSON")
}

// asProtoJSON lets a protobuf message be part of a larger JSON value.
type asProtoJSON struct{ proto.Message }

func (m asProtoJSON) MarshalJSON() ([]byte, error) { return protojson.Marshal(m.Message) }

// asJSONList is never nil, so that an empty list is printed too.
func asJSONList[M proto.Message](messages []M) []asProtoJSON {
	list := make([]asProtoJSON, len(messages))
	for i, m := range messages {
		list[i] = asProtoJSON{m}
	}
	return list
}

// printResult prints a command's result: the value for --json, and otherwise the text.
func printResult(cmd *cobra.Command, asJSON bool, value any, text string) error {
	if asJSON {
		return printJSON(cmd.OutOrStdout(), value)
	}
	_, err := io.WriteString(cmd.OutOrStdout(), text)
	return err
}

// printJSON prints a protobuf message, or any other value, as indented JSON.
func printJSON(w io.Writer, v any) error { return encodeJSON(w, v, "  ") }

// encodeJSON fixes the white space, which protojson varies on purpose from
// build to build, and escapes the characters that a terminal would act on.
func encodeJSON(w io.Writer, v any, indent string) error {
	if m, ok := v.(proto.Message); ok {
		v = asProtoJSON{m}
	}
	var plain, escaped bytes.Buffer
	encoder := json.NewEncoder(&plain)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(v); err != nil {
		return err
	}
	for _, r := range plain.String() {
		if r == '\n' || unicode.IsGraphic(r) {
			escaped.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&escaped, `\u%04x`, unit)
		}
	}
	_, err := escaped.WriteTo(w)
	return err
}

// wrap breaks a paragraph between words to fit 80 columns, and indents each line.
func wrap(paragraph, indent string) string {
	const width = 80
	var lines []string
	for _, word := range strings.Split(paragraph, " ") {
		if last := len(lines) - 1; last >= 0 && len(lines[last])+1+len(word) <= width {
			lines[last] += " " + word
		} else {
			lines = append(lines, indent+word)
		}
	}
	return strings.Join(lines, "\n")
}
