package proxy

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/idna"

	"github.com/retryledger/retryledger/internal/client/httpwire"
)

const anyOrigin = "*"

// exposed are the guard's headers that a page may read.
var exposed = []string{httpwire.OutcomeHeader, httpwire.ReplayedHeader, httpwire.RetryHeader, "Retry-After"}

// Origins are those whose pages may call through the proxy, as browsers spell them. It is a flag's value.
type Origins []string

// Set adds origins, or "*", with commas between them.
func (o *Origins) Set(list string) error {
	for text := range strings.SplitSeq(list, ",") {
		origin, err := parseOrigin(strings.TrimSpace(text))
		if err != nil {
			return err
		}
		*o = append(*o, origin)
	}
	return nil
}

func (o *Origins) String() string { return strings.Join(*o, " ") }

// Type names the value in a flag's help.
func (*Origins) Type() string { return "origin" }

func parseOrigin(text string) (string, error) {
	u, err := url.Parse(text)
	switch {
	case text == anyOrigin:
		return text, nil
	case text == "null":
		return "", errors.New("any site can make a page whose origin is null")
	case strings.ContainsAny(text, "* "):
		return "", errors.New("it must be an origin with no wildcard, or * alone, with a comma before the next")
	case err != nil || u.Scheme == "" || u.Hostname() == "":
		return "", errors.New("an origin is a scheme and a host, such as https://shop.example")
	case u.User != nil || u.Path != "" && u.Path != "/" || strings.ContainsAny(text, "?#"):
		return "", errors.New("an origin has no login, path or query")
	}
	host, err := idna.ToASCII(strings.ToLower(u.Hostname()))
	if err != nil {
		return "", fmt.Errorf("its host is not valid: %w", err)
	}
	if strings.Contains(host, ":") {
		host = "[" + host + "]"
	}
	if port := portOf(u); port != portOf(&url.URL{Scheme: u.Scheme}) {
		number, err := strconv.ParseUint(port, 10, 16)
		if err != nil || number == 0 {
			return "", errors.New("its port must be from 1 to 65535")
		}
		host += ":" + strconv.FormatUint(number, 10)
	}
	return u.Scheme + "://" + host, nil
}

// allowed is the Access-Control-Allow-Origin for a request, or empty if that is left to the upstream.
func (o Origins) allowed(r *http.Request) string {
	switch origin := r.Header.Get("Origin"); {
	case origin == "":
	case slices.Contains(o, origin):
		return origin
	case slices.Contains(o, anyOrigin):
		return anyOrigin
	}
	return ""
}

// share answers the preflights of the origins, and lets their pages read what next answers.
func (o Origins) share(next http.Handler) http.Handler {
	if len(o) == 0 {
		return next
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		allowed, method := o.allowed(r), r.Header.Get("Access-Control-Request-Method")
		w = &sharedReply{ResponseWriter: w, allowed: allowed}
		if allowed == "" || r.Method != http.MethodOptions || method == "" {
			next.ServeHTTP(w, r)
			return
		}
		h := w.Header()
		h.Set("Access-Control-Allow-Methods", method)
		h["Access-Control-Allow-Headers"] = r.Header.Values("Access-Control-Request-Headers")
		h.Set("Access-Control-Max-Age", "600")
		h.Set("Vary", "Access-Control-Request-Method, Access-Control-Request-Headers")
		w.WriteHeader(http.StatusNoContent)
	})
}

// sharedReply sets the CORS headers as a reply leaves. So they are never stored, and they
// replace those that the upstream gave, which in a replay were meant for the first caller.
type sharedReply struct {
	http.ResponseWriter
	allowed string
	begun   bool
}

func (s *sharedReply) WriteHeader(status int) {
	if !s.begun && status >= http.StatusOK {
		s.begun = true
		s.label(s.Header())
	}
	s.ResponseWriter.WriteHeader(status)
}

func (s *sharedReply) label(h http.Header) {
	addElements(h, "Vary", "Origin")
	if s.allowed == "" {
		return
	}
	h.Set("Access-Control-Allow-Origin", s.allowed)
	if h.Del("Access-Control-Allow-Credentials"); s.allowed != anyOrigin {
		h.Set("Access-Control-Allow-Credentials", "true")
	}
	addElements(h, "Access-Control-Expose-Headers", exposed...)
}

func (s *sharedReply) Write(p []byte) (int, error) {
	if !s.begun {
		s.WriteHeader(http.StatusOK)
	}
	return s.ResponseWriter.Write(p)
}

// Unwrap lets an http.ResponseController flush, hijack and set deadlines.
func (s *sharedReply) Unwrap() http.ResponseWriter { return s.ResponseWriter }

// addElements adds to a header's list the names that it lacks.
func addElements(h http.Header, header string, names ...string) {
	list := httpwire.Elements(h, header)
	for _, name := range names {
		if !slices.ContainsFunc(list, func(have string) bool { return strings.EqualFold(have, name) }) {
			list = append(list, name)
		}
	}
	h.Set(header, strings.Join(list, ", "))
}
