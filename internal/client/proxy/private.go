package proxy

import (
	"net/http"
	"net/url"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/retryledger/retryledger/internal/client/httpwire"
)

// maxEscapes is how many times the layers behind the proxy are taken to decode a path.
const maxEscapes = 4

// privatePath is the path of the verify URL, which the proxy's clients must not reach.
// No host is compared, as the upstream may have other names, or pass the request on.
//
// Which spellings the upstream takes for that path is unknown. So this errs on the side
// of refusing, unlike the routing of steps, which must leave other requests alone.
type privatePath []string

// privatePathOf returns nil if there is nothing to keep from clients.
func privatePathOf(verify, upstream *url.URL) privatePath {
	segments, _ := segmentsOf(path.Clean("/" + verify.EscapedPath()))
	if len(segments) == 0 && portOf(verify) != portOf(upstream) {
		// The root of another server. The upstream's own stays open.
		return nil
	}
	return append(privatePath{}, segments...)
}

func portOf(u *url.URL) string {
	if port := u.Port(); port != "" {
		return port
	}
	return map[string]string{"http": "80", "https": "443"}[u.Scheme]
}

// asked reports whether a request is for the path, or for one below it.
func (p privatePath) asked(r *http.Request) bool {
	if p == nil {
		return false
	}
	// IIS and some frameworks route by these headers in place of the path.
	for _, target := range slices.Concat(r.Header.Values("X-Original-Url"), r.Header.Values("X-Rewrite-Url")) {
		if target, _, _ = strings.Cut(target, "?"); p.fits(target) {
			return true
		}
	}
	return p.fits(r.URL.EscapedPath())
}

func (p privatePath) fits(escaped string) bool {
	segments, ambiguous := segmentsOf(escaped)
	if len(p) == 0 {
		return len(segments) == 0 || ambiguous
	}
	rest := p
	for _, segment := range segments {
		if sameSegment(segment, rest[0]) {
			if rest = rest[1:]; len(rest) == 0 {
				return true
			}
		} else if !ambiguous {
			return false
		}
	}
	return false
}

// sameSegment allows for a suffix that names a format, on either.
func sameSegment(got, want string) bool {
	want = strings.TrimSuffix(want, path.Ext(strings.TrimLeft(want, ".")))
	return got == want || strings.HasPrefix(got, want+".")
}

var (
	escape = regexp.MustCompile(`%[0-9a-fA-F]{2}`)
	// ambiguity is what makes some router drop segments: a step up, a parameter, or what it may take for a host.
	ambiguity = regexp.MustCompile(`\.\.|;|^//|^[^/]`)
)

// segmentsOf decodes a path and splits it, without case, parameters or padding.
// ambiguous means that routers may differ on which of the segments count.
func segmentsOf(escaped string) (segments []string, ambiguous bool) {
	for range maxEscapes {
		escaped = escape.ReplaceAllStringFunc(escaped, func(code string) string {
			plain, _ := url.PathUnescape(code)
			return plain
		})
	}
	plain := strings.ToLower(strings.ToUpper(strings.ReplaceAll(escaped, `\`, "/")))
	for segment := range strings.SplitSeq(plain, "/") {
		if end := strings.IndexAny(segment, ";?#\x00"); end >= 0 {
			segment = segment[:end]
		}
		if segment = strings.TrimFunc(segment, httpwire.IsPadding); strings.Trim(segment, ".") != "" {
			segments = append(segments, segment)
		}
	}
	return segments, ambiguity.MatchString(plain)
}
