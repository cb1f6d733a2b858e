package httpwire

import (
	"encoding/json"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// overrideHeaders and overrideField ask a framework to route a request under another method.
var overrideHeaders = []string{"X-Http-Method-Override", "X-Http-Method", "X-Method-Override"}

const overrideField = "_method"

// mayOverride is a quick test of whether [overrides] can find anything.
func mayOverride(req *http.Request) bool {
	return isPost(req) || slices.ContainsFunc(overrideHeaders, func(name string) bool { return len(Values(req.Header, name)) > 0 })
}

func isPost(req *http.Request) bool { return strings.EqualFold(req.Method, http.MethodPost) }

// overrides is every method that a request asks for. Frameworks differ on which of several counts.
func overrides(req *http.Request, body func(use func(string))) []string {
	var asked []string
	for _, name := range overrideHeaders {
		asked = append(asked, Values(req.Header, name)...)
	}
	// Only a POST, or a browser's preflight for such a URL would count too.
	if isPost(req) {
		// PostForm is set if something before the guard has consumed the body.
		asked = slices.Concat(asked, req.URL.Query()[overrideField], req.PostForm[overrideField])
		if body != nil {
			asked = append(asked, overridesInBody(req.Header.Get("Content-Type"), body)...)
		}
	}
	return strings.FieldsFunc(strings.ToUpper(strings.Join(asked, ",")), func(r rune) bool { return r == ',' || IsPadding(r) })
}

// overridesInBody takes what it can from a body that is malformed or cut off, as frameworks do.
func overridesInBody(contentType string, body func(use func(string))) (asked []string) {
	switch media, params, _ := mime.ParseMediaType(contentType); {
	case media == "", media == "application/x-www-form-urlencoded":
		body(func(text string) {
			for pair := range strings.SplitSeq(text, "&") {
				name, value, _ := strings.Cut(pair, "=")
				if name, _ := url.QueryUnescape(name); name == overrideField {
					method, _ := url.QueryUnescape(value)
					asked = append(asked, method)
				}
			}
		})
	case media == "multipart/form-data":
		body(func(text string) {
			form := multipart.NewReader(strings.NewReader(text), params["boundary"])
			for part, err := form.NextPart(); err == nil; part, err = form.NextPart() {
				if part.FormName() == overrideField {
					value, _ := io.ReadAll(part)
					asked = append(asked, string(value))
				}
			}
		})
	case strings.HasSuffix(media, "/json"), strings.HasSuffix(media, "+json"):
		var fields struct {
			Method string `json:"_method"`
		}
		body(func(text string) { _ = json.Unmarshal([]byte(text), &fields) })
		asked = append(asked, fields.Method)
	}
	return asked
}
