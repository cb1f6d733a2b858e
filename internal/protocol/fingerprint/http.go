package fingerprint

import (
	"bytes"
	"fmt"
	"slices"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// wholeBody is the entry of ignore_fields that leaves the body out.
const wholeBody = "*"

// HTTP is an HTTP request.
type HTTP struct {
	Method string
	// Target is the path and the query, as they are spelt.
	Target string
	Header Header
	Body   string
}

// Digest hashes the request as step a compares it.
func (r HTTP) Digest(a *pb.Agreement) Digest {
	headers, ignore := r.Header.matched(a), a.GetIgnoreFields()
	hash := func(parts ...string) []byte { return sum(append(parts, headers...)...) }
	digest := Digest{Sum: hash("http", r.Method, r.Target, r.Body)}

	// A router redirects from one spelling to the other, and the client must be able to follow.
	target := withoutLastSlash(r.Target)
	media := mediaOf(r.Header, r.Body)
	hasFields := media.hasFields(len(ignore) > 0)
	canonical := func(ignore []string) []byte {
		if slices.Contains(ignore, wholeBody) {
			return hash("canonical http", r.Method, target, "", "")
		}
		if hasFields {
			if form, ok := media.canonical(r.Body, ignore); ok {
				return hash("canonical http", r.Method, target, string(sum(media.parts()...)), string(sum(form...)))
			}
		}
		if body := r.withoutGzipTime(); target != r.Target || body != r.Body {
			return hash("http", r.Method, target, body)
		}
		return digest.Sum
	}
	if len(ignore) > 0 {
		digest.Whole = canonical(nil)
	}
	if hash := canonical(ignore); !bytes.Equal(hash, digest.Sum) {
		digest.Canonical = hash
	}
	return digest
}

// Field reads the string or number at a dotted path of the body. It returns ""
// if the body has no such field. Its errors never quote the body.
func (r HTTP) Field(path string) (text string, err error) {
	if r.Body == "" {
		return "", nil
	}
	body, err := mediaOf(r.Header, r.Body).open(r.Body)
	if err == nil {
		text, err = body.field(path)
	}
	if err != nil {
		return "", fmt.Errorf("the field %s cannot be read: %w", path, err)
	}
	return text, nil
}

// withoutGzipTime is the body with no time in its gzip header, where Python and others put the present.
func (r HTTP) withoutGzipTime() string {
	const magic, timeStart, timeEnd = "\x1f\x8b", 4, 8
	if !slices.Equal(r.Header("content-encoding"), []string{"gzip"}) || !strings.HasPrefix(r.Body, magic) || len(r.Body) < timeEnd {
		return r.Body
	}
	return r.Body[:timeStart] + "\x00\x00\x00\x00" + r.Body[timeEnd:]
}

func withoutLastSlash(target string) string {
	if path, _, _ := strings.Cut(target, "?"); len(path) > 1 && strings.HasSuffix(path, "/") {
		return path[:len(path)-1] + target[len(path):]
	}
	return target
}
