package httpwire

import (
	"cmp"
	"net/http"
	"net/url"
	"strings"
)

// If a path holds a byte that should have been escaped, such as "|", net/url escapes the decoded
// path afresh. That changes the byte, and turns each %2F into a slash. The functions here undo that.

// KeepSlashes is u with an EscapedPath that has the segments that were sent.
func KeepSlashes(u *url.URL) *url.URL {
	if !rewritten(u) {
		return u
	}
	segments := strings.Split(u.RawPath, "/")
	for i, segment := range segments {
		plain, _ := url.PathUnescape(segment)
		segments[i] = strings.ReplaceAll((&url.URL{Path: plain}).EscapedPath(), "/", "%2F")
	}
	kept := *u
	kept.RawPath = strings.Join(segments, "/")
	return &kept
}

// verbatim is req as net/http must get it to write its path byte for byte.
func verbatim(req *http.Request) *http.Request {
	if !rewritten(req.URL) {
		return req
	}
	u := *req.URL
	if u.Opaque = u.RawPath; strings.HasPrefix(u.Opaque, "//") {
		// net/http can write such a path only after a scheme and a host.
		u.Opaque = "//" + cmp.Or(req.Host, u.Host) + u.RawPath
	}
	req = req.WithContext(req.Context())
	req.URL = &u
	return req
}

// rewritten reports whether u.EscapedPath is not the path as it was parsed.
func rewritten(u *url.URL) bool {
	if u.RawPath == "" || u.RawPath == u.EscapedPath() {
		return false
	}
	// Middleware may have changed the path since.
	plain, err := url.PathUnescape(u.RawPath)
	return err == nil && plain == u.Path
}
