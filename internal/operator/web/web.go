// Package web serves the pages: HTML and SVG made on the server, with no script
// and no outside asset. It decides nothing about access or about operations. It
// makes the calls that any client would, as the visitor, and shows their answers.
package web

import (
	"context"
	"embed"
	"errors"
	"net"
	"net/http"
	"net/netip"
	"strings"

	"golang.org/x/sync/semaphore"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
)

// Call is an RPC, made as the visitor whom [Server.Admit] put in the context.
type Call[Req, Resp any] func(context.Context, *Req) (*Resp, error)

// Server is what the pages need of a server. Its errors are fit to be shown.
type Server struct {
	// Admit applies the rule of a route's pattern to the values of an authorization header.
	Admit func(ctx context.Context, pattern string, authorization []string) (context.Context, Visitor, error)
	// Trusting reports whether the server has no tokens, and so believes every caller.
	Trusting func() bool
	// Backlog counts by step what waits for a verdict. It is for pages that list operations, and its error is not to be shown.
	Backlog func(context.Context) ([]Waiting, error)

	ListSteps      Call[pb.ListStepsRequest, pb.ListStepsResponse]
	GetStep        Call[pb.GetStepRequest, pb.GetStepResponse]
	PauseStep      Call[pb.PauseStepRequest, pb.PauseStepResponse]
	ResumeStep     Call[pb.ResumeStepRequest, pb.ResumeStepResponse]
	ListPosts      Call[pb.ListPostsRequest, pb.ListPostsResponse]
	AddPost        Call[pb.AddPostRequest, pb.AddPostResponse]
	ListOperations Call[pb.ListOperationsRequest, pb.ListOperationsResponse]
	FindOperations Call[pb.FindOperationsRequest, pb.FindOperationsResponse]
	Status         Call[pb.StatusRequest, pb.StatusResponse]
	Resolve        Call[pb.ResolveRequest, pb.ResolveResponse]
	Audit          Call[pb.AuditRequest, pb.AuditReport]
}

// Visitor is who asks for a page. It decides what is offered, never what is allowed.
type Visitor struct {
	// Name is the token's, or empty.
	Name string
	// MayRead is about operations, as everybody may read the rest.
	MayRead, MaySearch, MayAudit  bool
	MayPost, MayResolve, MayPause bool
}

const (
	// maxFormBytes leaves room to hand back a post that is several times too long.
	maxFormBytes = 128 << 10
	// maxExports bounds the threads that are in memory at once, as exporting needs no login.
	maxExports = 4

	securityPolicy = "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
)

//go:embed assets templates
var files embed.FS

type site struct {
	Server
	origins http.CrossOriginProtection
	exports *semaphore.Weighted
	threads threadIndexes
}

// Routes returns the handlers by pattern. Each asks Admit before it does anything.
func Routes(server Server) map[string]http.Handler {
	s := &site{Server: server, exports: semaphore.NewWeighted(maxExports)}
	s.threads.byWorkflow = map[string]*explain.Thread{}
	routes := map[string]http.Handler{}
	for pattern, serve := range map[string]func(*visit) error{
		"GET /{$}":                         s.showWorkflows,
		"GET /workflows/{workflow}":        s.showThread,
		"POST /workflows/{workflow}":       s.addPost,
		"GET /workflows/{workflow}/export": s.exportThread,
		"POST /steps/pause":                s.pauseStep,
		"POST /steps/resume":               s.resumeStep,
		"GET /operations":                  s.showQueue,
		"GET /operation":                   s.showOperation,
		"POST /operation":                  s.resolve,
		"GET /audit":                       s.showAudit,
		"GET /find":                        s.find,
		"GET /sign-in":                     s.showSignIn,
		signInRoute:                        s.signIn,
		"POST /sign-out":                   s.signOut,
		"GET /assets/{file}":               serveAsset,
		"GET /":                            func(*visit) error { return errNoPage },
	} {
		routes[pattern] = s.route(pattern, serve)
	}
	return routes
}

// visit is one request. The templates get it, with what a handler found as Page.
type visit struct {
	w http.ResponseWriter
	r *http.Request

	Visitor
	Trusting bool
	// SignInEnded says why this visit lost its sign-in, on a page that needs none.
	SignInEnded string
	// Section is the entry of the navigation under which the page belongs.
	Section string
	Page    any
}

func (s *site) route(pattern string, serve func(*visit) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h := w.Header()
		h.Set("Content-Security-Policy", securityPolicy)
		h.Set("X-Content-Type-Options", "nosniff")
		h.Set("Referrer-Policy", "same-origin")
		h.Set("Cache-Control", "no-store")
		v := &visit{w: w, r: r, Trusting: s.Trusting()}
		err := s.open(v, pattern)
		if err == nil {
			err = serve(v)
		}
		if err != nil {
			v.fail(err)
		}
	})
}

// open makes the checks that come before every page.
func (s *site) open(v *visit, pattern string) error {
	if v.Trusting && !fixedHost(v.r.Host) {
		return refuse(http.StatusMisdirectedRequest, "This server has no access tokens, so its pages answer only at localhost or "+
			"an IP address: any other name could be a stranger's, pointed here. To use a name, make a token.")
	}
	if s.origins.Check(v.r) != nil {
		return refuse(http.StatusForbidden, "This form was sent from another site, so nothing was done.")
	}
	v.r.Body = http.MaxBytesReader(v.w, v.r.Body, maxFormBytes)
	if err := v.r.ParseForm(); err != nil {
		if _, over := errors.AsType[*http.MaxBytesError](err); over {
			return refuse(http.StatusRequestEntityTooLarge, "A form may hold %d KiB at most. Go back and shorten it.", maxFormBytes>>10)
		}
		return refuse(http.StatusBadRequest, "The address or the form is malformed: %.200s", err)
	}
	return s.identify(v, pattern)
}

// fixedHost reports whether no DNS server decides where a Host header leads.
func fixedHost(host string) bool {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	_, err := netip.ParseAddr(strings.Trim(host, "[]"))
	return err == nil || strings.EqualFold(host, "localhost")
}

func (v *visit) query(name string) string { return strings.TrimSpace(v.r.URL.Query().Get(name)) }

// field is a value of the form, with the line ends that were typed: browsers send CRLF.
func (v *visit) field(name string) string {
	return strings.ReplaceAll(v.r.PostForm.Get(name), "\r\n", "\n")
}

func (v *visit) redirect(to string) error {
	http.Redirect(v.w, v.r, to, http.StatusSeeOther)
	return nil
}
