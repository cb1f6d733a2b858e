package httpwire

import (
	"errors"
	"net/http"
	"regexp"
	"strings"
)

// parameters are those of a structured field's item, as in RFC 9651.
var parameters = regexp.MustCompile(`^(; *[a-z*][a-z0-9_.*-]*(=(` + strings.Join([]string{
	`@?-?\d+(\.\d+)?`,                 // a number or a date
	`%?"([^"\\]|\\["\\])*"`,           // a string
	"[A-Za-z*][\\w!#$%&'*+.^`|~:/-]*", // a token
	`:[A-Za-z0-9+/=]*:`,               // bytes
	`\?[01]`,                          // a boolean
}, "|") + `))?)*$`)

// parseKey reads one Idempotency-Key, bare or as a structured field's string, whose parameters it drops.
// Whether the result is a valid ID is for the guard to say.
func parseKey(value string) (string, error) {
	value = strings.Trim(value, " \t")
	if !strings.HasPrefix(value, `"`) {
		return value, nil
	}
	var id strings.Builder
	for i := 1; i < len(value); i++ {
		switch value[i] {
		case '"':
			switch rest := value[i+1:]; {
			case parameters.MatchString(rest):
				return id.String(), nil
			case strings.HasPrefix(strings.TrimLeft(rest, " \t"), ","):
				// A proxy has joined two headers.
				return "", errors.New("the request has more than one Idempotency-Key")
			}
			return "", errors.New("the Idempotency-Key goes on after its closing quote with something other than parameters")
		case '\\':
			if i++; i == len(value) || value[i] != '"' && value[i] != '\\' {
				return "", errors.New("the Idempotency-Key has a backslash that escapes neither a quote nor a backslash")
			}
		}
		id.WriteByte(value[i])
	}
	return "", errors.New("the Idempotency-Key has no closing quote")
}

// FormatKey writes an ID bare, as providers expect it, unless it would be taken for a quoted one.
func FormatKey(id string) string {
	if strings.HasPrefix(id, `"`) {
		return `"` + strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace(id) + `"`
	}
	return id
}

// Keys are the keys in all of a request's headers of that name. Only
// Idempotency-Key has a syntax; any other holds the key as it is.
func Keys(h http.Header, name string) ([]string, error) {
	ids := Values(h, name)
	if !strings.EqualFold(name, KeyHeader) {
		return ids, nil
	}
	for i, value := range ids {
		var err error
		if ids[i], err = parseKey(value); err != nil {
			return nil, err
		}
	}
	return ids, nil
}
