package httpwire

import (
	"net/http"
	"net/http/httptest"
	"testing"
)

func TestUpstreamKeepsThePathOverHTTP2(t *testing.T) {
	t.Parallel()
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Seen", r.Proto+" "+r.RequestURI)
	}))
	server.EnableHTTP2 = true
	server.StartTLS()
	defer server.Close()
	upstream := NewUpstream()
	upstream.TLSClientConfig = server.Client().Transport.(*http.Transport).TLSClientConfig
	defer upstream.CloseIdleConnections()
	for method, target := range map[string]string{http.MethodGet: "/a%2Fb/x|y?é", http.MethodPost: "//a%2Fb/é"} {
		req, err := http.NewRequestWithContext(t.Context(), method, server.URL+target, nil)
		if err != nil {
			t.Fatal(err)
		}
		resp, err := upstream.RoundTrip(req)
		if err != nil {
			t.Fatal(err)
		}
		resp.Body.Close()
		if got := resp.Header.Get("Seen"); got != "HTTP/2.0 "+target {
			t.Errorf("%s arrived as %s", target, got)
		}
	}
}
