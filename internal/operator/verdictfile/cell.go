package verdictfile

import (
	"regexp"
	"slices"
	"strings"

	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// checkDigits are consonants, which no spreadsheet reads as a number, a date or a word to correct.
const checkDigits = "bcdfghjklmnpqrst"

var (
	checkAlone  = regexp.MustCompile(`(?i)^[` + checkDigits + `]{16}$`)
	checkInside = regexp.MustCompile(`(?i)\b[` + checkDigits + `]{16}\b`)
)

// check ties a row to one version of one operation.
func check(step, scope, id, version string) string {
	sum := ident.Sum("verdict row", step, scope, id, version)
	text := make([]byte, 0, 16)
	for _, b := range sum[:8] {
		text = append(text, checkDigits[b>>4], checkDigits[b&15])
	}
	return string(text)
}

var (
	// Formulas, signs, error values, hexadecimal, and spaces that get trimmed.
	riskyEdge = regexp.MustCompile(`(?i)^[^a-z0-9]|^0x| $`)
	letters   = regexp.MustCompile(`[A-Za-z]+`)
	// The words that can be part of a number, an amount, a time, a date or a
	// truth value, in the common locales. The check catches what this misses.
	valueWord = regexp.MustCompile(`(?i)^(e|t|z|[ap]m?|utc|gmt|usd|eur|gbp|chf|kr|r|true|false|wahr|falsch|vrai|faux|nan?|inf|null|none|` +
		`(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?|` +
		`jan(uary?|v)?|feb(ruary?)?|mar(ch|s)?|apr(il)?|ma[yij]|ju[nl][eyi]?|aug(ust)?|sep(t|tember)?|o[ck]t(ober)?|nov(ember)?|de[cz](ember)?|` +
		`mrz|mrt|mei|ene|fev|a[bv]r|ago|set|out|dic|gen|mag|giu|lug|ott)$`)
	// Where the list separator is a semicolon, a new cell starts after each one.
	riskyInside = regexp.MustCompile(`;( *['"=+@-])`)
)

// protect keeps text as text in a spreadsheet, by an apostrophe before whatever
// could be read as a formula, a number or a date.
func protect(text string) string {
	isText := func(word string) bool { return !valueWord.MatchString(word) }
	cell := riskyInside.ReplaceAllString(text, ";'$1")
	if text != "" && (riskyEdge.MatchString(text) || !slices.ContainsFunc(letters.FindAllString(text, -1), isText)) {
		return "'" + cell
	}
	return cell
}

// readings lists what a cell may have held before protect, likeliest first.
// Some spreadsheets keep the apostrophe and some drop it, and editors pad cells.
func readings(cell string) []string {
	var texts []string
	for _, text := range []string{cell, strings.TrimSpace(cell)} {
		text = strings.ReplaceAll(text, ";'", ";")
		texts = append(texts, strings.TrimPrefix(text, "'"), text)
	}
	return slices.Compact(texts)
}
