// Package servemux checks that net/http matches patterns as the agreements write them.
package servemux

import (
	"errors"
	"net/http"
	"net/url"
	"sync"
)

// Check fails if [http.ServeMux] knows no methods and wildcards. It tries a
// pattern, because the setting that switches them off has several sources.
func Check() error { return check() }

var check = sync.OnceValue(func() error {
	mux := http.NewServeMux()
	mux.Handle("POST /{any}", http.NotFoundHandler())
	if _, pattern := mux.Handler(&http.Request{Method: http.MethodPost, URL: &url.URL{Path: "/probe"}}); pattern == "" {
		return errors.New("this program runs with httpmuxgo121=1, under which no HTTP route matches and nothing would be guarded: " +
			"remove that setting from GODEBUG, go.mod or a //go:debug line, or start it with GODEBUG=httpmuxgo121=0")
	}
	return nil
})
