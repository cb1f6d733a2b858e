package fingerprint

import (
	"encoding/json"
	"fmt"
	"mime"
	"net/http"
	"net/url"
	"strings"
)

// Field reads the string or number at a dotted path of a JSON or form body. It
// returns "" if the body has no such field.
func Field(h http.Header, body []byte, path string) (string, error) {
	if kind, _, _ := mime.ParseMediaType(h.Get("Content-Type")); kind == "application/x-www-form-urlencoded" {
		form, err := url.ParseQuery(string(body))
		if err == nil && len(form[path]) > 1 {
			err = fmt.Errorf("the form has more than one %s", path)
		}
		return form.Get(path), err
	}
	value := json.RawMessage(body)
	for name := range strings.SplitSeq(path, ".") {
		var members map[string]json.RawMessage
		if err := json.Unmarshal(value, &members); err != nil {
			return "", fmt.Errorf("the field %s cannot be read from the body: %w", path, err)
		}
		if value = members[name]; value == nil {
			return "", nil
		}
	}
	var text string
	if json.Unmarshal(value, &text) == nil {
		return text, nil
	}
	var number json.Number
	if json.Unmarshal(value, &number) != nil {
		return "", fmt.Errorf("the field %s is neither a string nor a number", path)
	}
	return number.String(), nil
}
