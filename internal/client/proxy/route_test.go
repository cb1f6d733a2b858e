package proxy

import (
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

func (r *rig) conn() *grpc.ClientConn {
	conn, err := grpc.NewClient(r.ledger.Addr(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	r.must(err)
	r.Cleanup(func() { conn.Close() })
	return conn
}

// apply registers one step, and returns once the proxy knows of it.
func (r *rig) apply(step string) {
	r.Helper()
	parsed, err := registry.Parse("test", []byte("workflow: shop\nsteps:\n  "+step))
	r.must(err)
	_, err = pb.NewRegistryClient(r.conn()).RegisterSteps(r.Context(), &pb.RegisterStepsRequest{Proposals: []*pb.Proposal{{Agreement: parsed[0]}}})
	r.must(err)
	r.must((*guard.Guard)(r.client).Refresh(r.Context()))
}

func TestFormerRouteAndRespellingsReachTheUpstreamOnce(t *testing.T) {
	t.Parallel()
	r := newRig(t, echo)
	r.send("POST /charges", keyed("known"), "x").gets(200, "completed")
	r.apply(`charge: {sender: "*", receiver: payments, http: PUT /v2/charges}`)
	for range 2 {
		r.send("POST /charges", keyed("known"), "x").gets(200, "completed")
		r.send("put //V2/charges.json", keyed("a"), "x").gets(200, "completed", "//V2/charges.json")
		r.send("POST /v2/charges", keyed("b"), "_method=put").gets(200, "completed", "_method=put")
	}
	r.saw(3)
}

func TestBodyThatBreaksOffWhileItIsRoutedIsNotTakenForWhole(t *testing.T) {
	t.Parallel()
	r := newRig(t, echo)
	r.apply(`cancel: {sender: "*", receiver: payments, http: DELETE /orders}`)
	c := r.open("POST /orders", keyed("k", "Content-Length: 30"), "_method=DELETE&amount=1")
	r.must(c.conn.(interface{ CloseWrite() error }).CloseWrite())
	c.gets(400, "uncertain", "cannot be read")
	r.saw(0)
}

func TestPermitDroppedBeforeTheProxyReachesNoUpstream(t *testing.T) {
	t.Parallel()
	r := newRig(t, echo)
	r.apply(`public: {sender: "*", receiver: payments, http: POST /refunds}`)
	gateway := roundTripper(func(req *http.Request) (*http.Response, error) {
		req.Header.Del("Retryledger-Permit")
		req.Header.Set("Account", "orders")
		return r.upstream.Client().Transport.RoundTrip(req)
	})
	ctx := httpguard.NewContext(t.Context(), sdk.OperationID("k"), sdk.Scope("acme"))
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+r.addr+"/refunds", strings.NewReader("x"))
	r.must(err)
	resp, err := httpguard.Transport(r.ledger.Client("orders"), gateway).RoundTrip(req) //nolint:bodyclose // A refusal has no response.
	if got := httpguard.OutcomeOf(resp, err); got != sdk.NotApplied {
		t.Errorf("got %v (%v)", got, err)
	}
	r.saw(0)
}

// signal is a log that calls a function for each line.
type signal func()

func (s signal) Write(p []byte) (int, error) {
	s()
	return len(p), nil
}

func TestProxyWhoseTokenIsRevokedIsUnreadyAndObservesNoMore(t *testing.T) {
	t.Parallel()
	r := newRig(t, echo)
	r.apply(`trial: {sender: "*", receiver: payments, http: POST /trials, mode: observe}`)
	access := pb.NewAccessClient(r.conn())
	root, err := access.CreateToken(t.Context(), &pb.CreateTokenRequest{Name: "root", Role: pb.Role_ROLE_OPERATOR})
	r.must(err)
	asRoot := metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+root.GetSecret())
	token, err := access.CreateToken(asRoot, &pb.CreateTokenRequest{Name: "payments", Role: pb.Role_ROLE_SERVICE})
	r.must(err)
	logged := make(chan struct{})
	log := signal(sync.OnceFunc(func() { close(logged) }))
	client := r.ledger.Client("payments", sdk.WithScope(Scope), sdk.WithToken(token.GetSecret()), sdk.WithLogger(slog.New(slog.NewTextHandler(log, nil))))
	p := New(client, r.proxy.config)
	server := httptest.NewServer(p)
	defer server.Close()
	defer p.upstream.CloseIdleConnections()
	r.addr = server.Listener.Addr().String()
	readiness := func(status int, part string) {
		t.Helper()
		reply := httptest.NewRecorder()
		if p.client.ReadyHandler().ServeHTTP(reply, nil); reply.Code != status || !strings.Contains(reply.Body.String(), part) {
			t.Errorf("readiness is %d %q, want %d with %q", reply.Code, reply.Body, status, part)
		}
	}
	readiness(200, "ok")
	r.send("POST /trials", keyed("k"), "x").gets(200, "completed")

	_, err = access.RevokeToken(asRoot, &pb.RevokeTokenRequest{Id: token.GetToken().GetId()})
	r.must(err)
	<-logged
	readiness(503, "was revoked")
	r.send("POST /trials", keyed("k"), "x").gets(412, "uncertain", "UNAUTHENTICATED")
	r.send("POST /trials", keyed("k"), strings.Repeat("x", 65)).gets(413, "uncertain")
	r.saw(1)
}
