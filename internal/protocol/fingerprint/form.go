package fingerprint

import (
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"
)

var errTooManyFields = fmt.Errorf("the body has over %d fields", maxFields)

// formField is a field of a URL-encoded form, or a part of a multipart body.
type formField struct {
	name, value string
	// form is what stands for the field in the canonical form, beside its name.
	form string
}

type formFields []formField

func (fields formFields) field(path string) (string, error) {
	path = dotted(path)
	at := func(f formField) bool { return dotted(f.name) == path }
	i := slices.IndexFunc(fields, at)
	switch {
	case i < 0:
		return "", nil
	case slices.ContainsFunc(fields[i+1:], at):
		return "", errRepeated
	}
	return fields[i].value, nil
}

// canonical sorts the fields by name, but for those whose order a framework gives a meaning.
func (fields formFields) canonical(ignore []string) ([]string, bool) {
	type keyed struct {
		key string
		formField
	}
	var kept []keyed
	for _, f := range fields {
		if !utf8.ValidString(f.name) {
			return nil, false
		}
		if !f.ignored(ignore) {
			// In items[][id]=1&items[][n]=2&items[][id]=3 the order says which item has n.
			list, _, _ := strings.Cut(f.name, "[]")
			// This puts a[b] right after a.
			kept = append(kept, keyed{strings.ReplaceAll(sortKey(list), "[", "\x00"), f})
		}
	}
	slices.SortStableFunc(kept, func(a, b keyed) int { return strings.Compare(a.key, b.key) })
	form := make([]string, 0, 2*len(kept))
	for i, f := range kept {
		// Of a=1 and a[b]=2, the last one wins.
		if i > 0 && strings.HasPrefix(f.key, kept[i-1].key+"\x00") {
			return nil, false
		}
		form = append(form, f.name, f.form)
	}
	return form, true
}

func (f formField) ignored(paths []string) bool {
	if len(paths) == 0 {
		return false
	}
	name, unindexed := dotted(f.name)+".", dotted(listIndex.ReplaceAllString(f.name, ""))+"."
	return slices.ContainsFunc(paths, func(path string) bool {
		prefix := dotted(path) + "."
		return strings.HasPrefix(name, prefix) || strings.HasPrefix(unindexed, prefix)
	})
}

// listIndex is left out of a name so that the path items.at reaches items[0][at], as it does in JSON.
var listIndex = regexp.MustCompile(`\[[0-9]+\]`)

var brackets = strings.NewReplacer("[]", "", "[", ".", "]", "")

// dotted spells a name such as meta[order] as the path meta.order.
func dotted(name string) string { return brackets.Replace(name) }

// formBody is application/x-www-form-urlencoded.
type formBody struct {
	formFields
	text string
}

func parseForm(text string) (body, error) {
	b := formBody{text: text}
	if strings.Contains(text, ";") {
		return nil, errors.New("the form has an unescaped semicolon, which some take for a separator")
	}
	for pair := range strings.SplitSeq(text, "&") {
		if pair == "" {
			continue
		}
		name, value, hasValue := strings.Cut(pair, "=")
		name, nameErr := url.QueryUnescape(name)
		value, valueErr := url.QueryUnescape(value)
		switch {
		case nameErr != nil || valueErr != nil:
			return nil, errors.New("the form has a % without two hex digits after it")
		case len(b.formFields) == maxFields:
			return nil, errTooManyFields
		}
		f := formField{name: name, value: value}
		// Rails reads "a" as nil, and "a=" as empty.
		if hasValue {
			f.form = "=" + value
		}
		b.formFields = append(b.formFields, f)
	}
	return b, nil
}

func (b formBody) canonical(ignore []string) ([]string, bool) {
	// An encoder escapes these. A body that has them may be text or binary data
	// under a client's default label, and there "+" is no space.
	unescaped := func(r rune) bool { return r <= ' ' || r > '~' }
	if len(b.text) > maxSize || strings.ContainsFunc(b.text, unescaped) {
		return nil, false
	}
	return b.formFields.canonical(ignore)
}
