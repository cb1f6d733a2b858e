package web_test

import (
	"context"
	"crypto/rand"
	"html"
	"io"
	"net"
	"net/http"
	"net/url"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/server"
)

const (
	hook   = "shop/hook"
	thread = "/workflows/shop"
	// hostile would add an element, or leave an attribute or a text area, wherever it was not escaped.
	hostile    = `"'></textarea><x-evil a=1>&amp;`
	agreements = `
workflow: shop
steps:
  hook: {sender: "*", receiver: payments, grpc: /shop.v1.Shop/Hook, note: "</p><x-evil> call the bank"}
  capture: {sender: payments, receiver: bank, grpc: /shop.v1.Shop/Capture, parent: hook, passive: [egress], owner: receiver}
`
)

// site is a real server on real sockets, with a clock that stands still until it is moved.
type site struct {
	t      *testing.T
	server *server.Server
	url    string
	conn   *grpc.ClientConn
	ledger pb.LedgerClient
	ahead  atomic.Int64
	// admin bears the first token, once there is one.
	admin context.Context
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func start(t *testing.T) *site {
	t.Helper()
	return startWith(t, must(registry.Parse("shop.yaml", []byte(agreements))))
}

func startWith(t *testing.T, steps []*pb.Agreement) *site {
	t.Helper()
	s, noon := &site{t: t, admin: t.Context()}, time.Date(2026, 3, 10, 12, 0, 0, 0, time.UTC)
	s.server = must(server.Open(t.Context(), server.Config{
		DB: ":memory:", Agreements: steps, Now: func() time.Time { return noon.Add(time.Duration(s.ahead.Load())) },
	}))
	rpc, web := must(net.Listen("tcp", "127.0.0.1:0")), must(net.Listen("tcp", "127.0.0.1:0"))
	served := make(chan error)
	go func() { served <- s.server.Serve(t.Context(), rpc, web) }()
	s.url, s.conn = "http://"+web.Addr().String(), must(grpc.NewClient(rpc.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	s.ledger = pb.NewLedgerClient(s.conn)
	t.Cleanup(func() {
		s.conn.Close()
		if err := <-served; err != nil {
			t.Error(err)
		}
		s.server.Close()
	})
	return s
}

func (s *site) after(d time.Duration) {
	s.ahead.Add(int64(d))
	if err := s.server.Sweep(s.t.Context()); err != nil {
		s.t.Fatal(err)
	}
}

// token makes an access token. The first must be an operator's.
func (s *site) token(name string, role pb.Role) *pb.CreateTokenResponse {
	made := must(pb.NewAccessClient(s.conn).CreateToken(s.admin, &pb.CreateTokenRequest{Name: name, Role: role}))
	if s.admin == s.t.Context() {
		s.admin = metadata.AppendToOutgoingContext(s.admin, "authorization", "Bearer "+made.GetSecret())
	}
	return made
}

// claim opens an operation, and returns its page and the function that reports on it.
func (s *site) claim(key *pb.OperationKey, refs ...*pb.Reference) (page string, report func(pb.Outcome, *pb.Result)) {
	token := []byte(rand.Text())
	must(s.ledger.Claim(s.t.Context(), &pb.ClaimRequest{
		Key: key, Service: "payments", Revision: 1, Token: token, References: refs, Fingerprint: &pb.Fingerprint{Scheme: "v1", Digest: []byte("a")},
	}))
	return "/operation?" + url.Values{"step": {key.GetStep()}, "scope": {key.GetScope()}, "id": {key.GetId()}}.Encode(), func(outcome pb.Outcome, result *pb.Result) {
		must(s.ledger.Complete(s.t.Context(), &pb.CompleteRequest{Key: key, Service: "payments", ClaimToken: token, Outcome: outcome, Result: result}))
	}
}

func key(id string) *pb.OperationKey { return &pb.OperationKey{Step: hook, Id: id} }

func (s *site) uncertain(id string) (page string) {
	page, report := s.claim(key(id))
	report(pb.Outcome_OUTCOME_UNCERTAIN, nil)
	return page
}

func (s *site) verdicts(id string) []*pb.Verdict {
	return must(s.ledger.Status(s.admin, &pb.StatusRequest{Key: key(id)})).GetOperation().GetVerdicts()
}

// replies are the posts that people wrote.
func (s *site) replies() []*pb.Post {
	return must(pb.NewThreadsClient(s.conn).ListPosts(s.t.Context(), &pb.ListPostsRequest{Workflow: "shop"})).GetPosts()[2:]
}

type page struct {
	t       *testing.T
	path    string
	status  int
	header  http.Header
	cookies []*http.Cookie
	html    string
}

// get and post take headers as pairs of names and values, and follow no redirect.
func (s *site) get(path string, headers ...string) page {
	return s.send(http.MethodGet, path, nil, headers)
}

func (s *site) post(path string, form url.Values, headers ...string) page {
	return s.send(http.MethodPost, path, form, append(headers, "Content-Type", "application/x-www-form-urlencoded"))
}

func (s *site) send(method, path string, form url.Values, headers []string) page {
	req := must(http.NewRequestWithContext(s.t.Context(), method, s.url+path, strings.NewReader(form.Encode())))
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	req.Host, req.Close = req.Header.Get("Host"), true
	resp, err := http.DefaultTransport.RoundTrip(req)
	if err != nil {
		s.t.Fatal(err)
	}
	defer resp.Body.Close()
	return page{s.t, method + " " + path, resp.StatusCode, resp.Header, resp.Cookies(), string(must(io.ReadAll(resp.Body)))}
}

func cookie(token *pb.CreateTokenResponse) []string {
	return []string{"Cookie", "retryledger_token=" + token.GetSecret()}
}

var tags = regexp.MustCompile(`<[^>]*>`)

func (p page) text() string { return html.UnescapeString(tags.ReplaceAllString(p.html, "")) }

// want checks the status, the text that a reader sees, and that nothing hostile became markup.
func (p page) want(status int, texts ...string) page {
	p.t.Helper()
	if p.status != status || strings.Contains(p.html, "<x-evil") {
		p.t.Fatalf("%s: status %d, want %d with no injected element:\n%s", p.path, p.status, status, p.html)
	}
	for _, text := range texts {
		if !strings.Contains(p.text(), text) {
			p.t.Fatalf("%s does not say %q:\n%s", p.path, text, p.text())
		}
	}
	return p
}

func (p page) lacks(texts ...string) page {
	p.t.Helper()
	for _, text := range texts {
		if strings.Contains(p.html, text) {
			p.t.Fatalf("%s holds %q", p.path, text)
		}
	}
	return p
}

// find returns the first group of a pattern in the HTML.
func (p page) find(pattern string) string {
	p.t.Helper()
	match := regexp.MustCompile(pattern).FindStringSubmatch(p.html)
	if match == nil {
		p.t.Fatalf("%s has no %s:\n%s", p.path, pattern, p.html)
	}
	return html.UnescapeString(match[1])
}

// form is the page's hidden fields, with pairs of names and values filled in.
func (p page) form(pairs ...string) url.Values {
	form := url.Values{}
	for _, match := range regexp.MustCompile(`type="hidden" name="(\w+)" value="([^"]*)"`).FindAllStringSubmatch(p.html, -1) {
		form.Set(match[1], html.UnescapeString(match[2]))
	}
	for i := 0; i < len(pairs); i += 2 {
		form.Set(pairs[i], pairs[i+1])
	}
	return form
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}
