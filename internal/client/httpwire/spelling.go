package httpwire

import (
	"cmp"
	"net"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

func hostOf(req *http.Request) string {
	host := cmp.Or(req.Host, req.URL.Host)
	if name, _, err := net.SplitHostPort(host); err == nil {
		if host = name; strings.Contains(name, ":") {
			host = "[" + name + "]"
		}
	}
	return strings.TrimSuffix(strings.ToLower(host), ".")
}

var backslashes = strings.NewReplacer("%5C", "/", "%5c", "/")

// spellings are the normalised paths that some router would take u's for, the nearest first: with an escaped slash and a
// backslash read both ways, without what looks like a host, with and without a trailing slash, and then without a suffix.
func spellings(u *url.URL) []*url.URL {
	slashed, decoded := backslashes.Replace(u.EscapedPath()), &url.URL{Path: u.Path}
	readings := []string{u.EscapedPath(), slashed, backslashes.Replace(decoded.EscapedPath())}
	if strings.HasPrefix(slashed, "//") {
		// As Node's new URL(req.url, base) reads it.
		_, afterHost, _ := strings.Cut(strings.TrimLeft(slashed, "/"), "/")
		readings = append(readings, afterHost)
	}
	var paths []string
	for _, escaped := range slices.Compact(readings) {
		segments := strings.Split(escaped, "/")
		for i, segment := range segments {
			segments[i] = normalSegment(segment)
		}
		paths = append(paths, path.Clean("/"+strings.Join(segments, "/")))
	}
	for _, whole := range paths {
		// Rails takes the last dot for the start of a format, and Spring any.
		dir, last := path.Split(whole)
		if stem, _, dotted := strings.Cut(last, "."); dotted {
			paths = append(paths, path.Clean(strings.TrimSuffix(whole, path.Ext(last))), path.Clean(dir+stem))
		}
	}
	var list []*url.URL
	for _, clean := range slices.Compact(paths) {
		for _, raw := range []string{clean, clean + "/"} {
			if plain, err := url.PathUnescape(raw); err == nil {
				list = append(list, &url.URL{Path: plain, RawPath: raw})
			}
		}
	}
	return list
}

// normalSegment is an escaped segment without case, parameters, spaces around it or needless escapes.
func normalSegment(escaped string) string {
	segment, err := url.PathUnescape(escaped)
	if err != nil {
		segment = escaped
	}
	segment, _, _ = strings.Cut(segment, ";")
	return url.PathEscape(strings.ToLower(strings.ToUpper(strings.TrimFunc(segment, IsPadding))))
}

// IsPadding reports what some server trims from a request's target. A byte that is not
// UTF-8 counts, as those that read Latin-1 take 0x85 and 0xA0 for spaces.
func IsPadding(r rune) bool { return unicode.IsSpace(r) || r == '\ufeff' || r == utf8.RuneError }

// normalPatterns gives the patterns that a pattern's respellings fit once they are normalised.
func normalPatterns(pattern string) []string {
	segments := strings.Split(pattern, "/")
	for i, segment := range segments {
		// The first holds the method and the host.
		if i > 0 && !strings.HasPrefix(segment, "{") {
			segments[i] = normalSegment(segment)
		}
	}
	normalised := strings.Join(segments, "/")
	// Any other suffix may be part of a name, as in /api/chat.postMessage.
	if ext := path.Ext(normalised); (ext == ".json" || ext == ".xml") && path.Base(normalised) != ext {
		return []string{normalised, strings.TrimSuffix(normalised, ext)}
	}
	return []string{normalised}
}
