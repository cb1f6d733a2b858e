package compat

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/cli"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/server"
)

const (
	workflow   = "shop"
	chargeStep = "shop/charge"
	briefStep  = "shop/brief"
	// pageSize has room for all that is recorded.
	pageSize = 1000
)

var keyRing = "k1=" + base64.StdEncoding.EncodeToString([]byte("a key for these tests, no secret"))

// handles is what the clients of a recorded ledger held. It opens nothing else.
type handles struct {
	// Release is the recorder's. Release 1 left it out.
	Release int `json:"release"`
	// Tokens is by name.
	Tokens map[string]string `json:"tokens"`
	// Permit is the unused one of the operation "pending".
	Permit string `json:"permit"`
}

// session is one run of the server.
type session struct {
	*handles
	t      *testing.T
	server *server.Server
	addr   string
	conn   *grpc.ClientConn
	ledger pb.LedgerClient
	stop   func()
}

func serve(t *testing.T, config server.Config, h *handles) *session {
	s := &session{handles: h, t: t, server: must(server.Open(t.Context(), config))(t)}
	listener := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	s.addr = listener.Addr().String()
	ctx, cancel := context.WithCancel(t.Context())
	served := make(chan error, 1)
	go func() { served <- s.server.Serve(ctx, listener, nil) }()
	s.conn = s.dial(s.addr)
	s.ledger = pb.NewLedgerClient(s.conn)
	s.stop = sync.OnceFunc(func() {
		s.conn.Close()
		cancel()
		check(t, <-served)
		check(t, s.server.Close())
	})
	t.Cleanup(s.stop)
	check(t, s.server.Sweep(t.Context()))
	return s
}

func (s *session) dial(addr string, opts ...grpc.DialOption) *grpc.ClientConn {
	return must(grpc.NewClient(addr, append(opts, grpc.WithTransportCredentials(insecure.NewCredentials()))...))(s.t)
}

func (s *session) as(name string) context.Context {
	if s.Tokens == nil {
		return s.t.Context()
	}
	return metadata.AppendToOutgoingContext(s.t.Context(), "authorization", "Bearer "+s.Tokens[name])
}

// command runs a command line with the named token, and returns its output.
func (s *session) command(name, stdin string, args ...string) string {
	s.t.Helper()
	var stdout, stderr strings.Builder
	line := append(slices.Clip(args), "--server="+s.addr, "--token="+s.Tokens[name])
	if cli.Run(s.t.Context(), line, strings.NewReader(stdin), &stdout, &stderr) != 0 {
		s.t.Fatalf("retryledger %q: %s", args, &stderr)
	}
	return stdout.String()
}

type payments struct {
	shopv1.UnimplementedPaymentsServer
	handle func(ctx context.Context, id string) (*shopv1.ChargeResponse, error)
}

func (p payments) Charge(ctx context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	return p.handle(ctx, req.GetRequestId())
}

func (s *session) client(service string, ring *sdk.KeyRing) *sdk.Client {
	return must(sdk.Dial(s.t.Context(), s.addr, sdk.AsService(service), sdk.WithInstance(service+"-1"),
		sdk.WithToken(s.Tokens[service]), sdk.WithKeyRing(ring)))(s.t)
}

// shop connects orders to payments, with the SDK on both sides.
func (s *session) shop(ring *sdk.KeyRing, handle func(ctx context.Context, id string) (*shopv1.ChargeResponse, error)) (conn *grpc.ClientConn, stop func()) {
	sender, receiver := s.client("orders", ring), s.client("payments", ring)
	srv := grpc.NewServer(grpc.WaitForHandlers(true), grpc.UnaryInterceptor(receiver.UnaryServerInterceptor()))
	shopv1.RegisterPaymentsServer(srv, payments{handle: handle})
	listener := must(net.Listen("tcp", "127.0.0.1:0"))(s.t)
	go srv.Serve(listener) //nolint:errcheck // the call notices if it fails
	conn = s.dial(listener.Addr().String(), sender.DialOptions()...)
	return conn, func() {
		conn.Close()
		srv.Stop()
		receiver.Close()
		sender.Close()
	}
}

func chargeOf(id string) *shopv1.ChargeRequest {
	return &shopv1.ChargeRequest{RequestId: id, Customer: "Zoë", Amount: 4200}
}

// charge makes one call. The ID "encrypted" uses the key ring.
func (s *session) charge(id string, handle func(id string) (*shopv1.ChargeResponse, error)) (*shopv1.ChargeResponse, error) {
	var ring *sdk.KeyRing
	if id == "encrypted" {
		ring = must(sdk.ParseKeyRing([]byte(keyRing)))(s.t)
	}
	conn, stop := s.shop(ring, func(_ context.Context, id string) (*shopv1.ChargeResponse, error) { return handle(id) })
	defer stop()
	return shopv1.NewPaymentsClient(conn).Charge(s.t.Context(), chargeOf(id))
}

func (s *session) status(key *pb.OperationKey) *pb.StatusResponse {
	s.t.Helper()
	return must(s.ledger.Status(s.as("oncall"), &pb.StatusRequest{Key: key, WithResult: true}))(s.t)
}

func (s *session) list(req *pb.ListOperationsRequest) []*pb.Operation {
	s.t.Helper()
	req = proto.CloneOf(req)
	req.PageSize = pageSize
	return must(s.ledger.ListOperations(s.as("oncall"), req))(s.t).GetOperations()
}

// listings go through each index.
var listings = map[string]*pb.ListOperationsRequest{
	"all":         {},
	"step":        {Step: briefStep},
	"scope":       {Scope: new("tenant-1")},
	"in flight":   {States: []pb.State{pb.State_STATE_PENDING, pb.State_STATE_PROCESSING}},
	"rare states": {States: []pb.State{pb.State_STATE_FAILED, pb.State_STATE_NOT_APPLIED, pb.State_STATE_UNCERTAIN}},
	"finding":     {Findings: []pb.FindingKind{pb.FindingKind_FINDING_KIND_CONTRADICTION, pb.FindingKind_FINDING_KIND_NO_PERMIT}},
	"reference":   {Reference: &pb.Reference{Name: "invoice", Value: "8472"}},
	"parent":      {Parent: chargeKey("reply")},
	"inspectable": {Inspectable: true},
}

// snapshot is all that the API shows of the ledger, as JSON by subject. The coverage leaves out the operations.
func (s *session) snapshot() (map[string]json.RawMessage, coverage) {
	t, ctx, all := s.t, s.as("oncall"), map[string]json.RawMessage{}
	held := coverage{}
	note := func(subject string, m proto.Message) {
		all[subject] = must(protojson.Marshal(m))(t)
		held.add(m)
	}
	for _, op := range s.list(&pb.ListOperationsRequest{}) {
		stored := s.status(op.GetKey())
		stored.Now = nil
		all["operation "+op.GetKey().GetId()] = must(protojson.Marshal(stored))(t)
	}
	for _, name := range slices.Sorted(maps.Keys(listings)) {
		var ids []string
		for _, op := range s.list(listings[name]) {
			ids = append(ids, op.GetKey().GetId())
		}
		if ids == nil {
			t.Errorf("the listing %q is empty", name)
		}
		all["listing "+name] = must(json.Marshal(ids))(t)
	}
	registry := pb.NewRegistryClient(s.conn)
	for _, a := range must(registry.ListSteps(ctx, &pb.ListStepsRequest{}))(t).GetAgreements() {
		note("revisions "+a.GetStep(), must(registry.ListRevisions(ctx, &pb.ListRevisionsRequest{Step: a.GetStep()}))(t))
		feed := must(s.ledger.ListSettlements(ctx, &pb.ListSettlementsRequest{Step: a.GetStep(), ReadsSuccessor: true}))(t)
		feed.LastDigest = nil // It is worked out from the settlements, and release 1 had none.
		note("settlements "+a.GetStep(), feed)
	}
	note("posts", must(pb.NewThreadsClient(s.conn).ListPosts(ctx, &pb.ListPostsRequest{Workflow: workflow}))(t))
	note("tokens", must(pb.NewAccessClient(s.conn).ListTokens(ctx, &pb.ListTokensRequest{}))(t))
	return all, held
}
