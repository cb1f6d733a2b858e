package web_test

import (
	"context"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/web"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

func down[Req, Resp any](context.Context, *Req) (*Resp, error) {
	return nil, rpcerr.New(pb.Reason_REASON_LEDGER_UNAVAILABLE, "the ledger cannot use its database")
}

// postInOutage sends a form over TLS to pages whose server admits everybody, and then fails.
func postInOutage(t *testing.T, path string, form url.Values) page {
	mux := http.NewServeMux()
	for pattern, handler := range web.Routes(web.Server{
		Admit: func(ctx context.Context, _ string, _ []string) (context.Context, web.Visitor, error) {
			return ctx, web.Visitor{}, nil
		},
		Trusting:  func() bool { return false },
		ListPosts: down[pb.ListPostsRequest, pb.ListPostsResponse],
		AddPost:   down[pb.AddPostRequest, pb.AddPostResponse],
		Status:    down[pb.StatusRequest, pb.StatusResponse],
		Resolve:   down[pb.ResolveRequest, pb.ResolveResponse],
	}) {
		mux.Handle(pattern, handler)
	}
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(t.Context(), http.MethodPost, "https://ledger.example"+path, strings.NewReader(form.Encode()))
	r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	mux.ServeHTTP(w, r)
	return page{t: t, path: path, status: w.Code, header: w.Header(), html: w.Body.String()}
}

func TestOutageLosesNoTextAndNeverReadsAsARefusal(t *testing.T) {
	t.Parallel()
	postInOutage(t, thread, url.Values{"text": {hostile}}).want(http.StatusServiceUnavailable, "its database", hostile)
	postInOutage(t, "/operation", url.Values{"verdict": {"completed"}, "version": {"7"}, "why": {hostile}}).
		want(http.StatusServiceUnavailable, "may have been recorded", hostile)
}

func TestCookieIsSecureUnderTLS(t *testing.T) {
	t.Parallel()
	in := postInOutage(t, "/sign-in", url.Values{"token": {"rlt_a"}}).want(http.StatusSeeOther)
	equal(t, "Secure", must(http.ParseSetCookie(in.header.Get("Set-Cookie"))).Secure, true)
}
