package server

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/emptypb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/auth"
)

// admitted lists, for every RPC and route, the callers who get past the door.
// It is kept apart from the server's own rules on purpose.
var admitted = map[string]string{
	"/retryledger.v1.Ledger/RecordAttempt":   "service",
	"/retryledger.v1.Ledger/Claim":           "service",
	"/retryledger.v1.Ledger/Renew":           "service",
	"/retryledger.v1.Ledger/Complete":        "service",
	"/retryledger.v1.Ledger/Inspect":         "service",
	"/retryledger.v1.Ledger/Attach":          "service",
	"/retryledger.v1.Ledger/Resolve":         "operator service",
	"/retryledger.v1.Ledger/FindOperations":  "operator viewer",
	"/retryledger.v1.Ledger/Status":          "operator service viewer",
	"/retryledger.v1.Ledger/Batch":           "operator service viewer",
	"/retryledger.v1.Ledger/ListOperations":  "operator service viewer",
	"/retryledger.v1.Ledger/ListSettlements": "operator service viewer",
	"/retryledger.v1.Ledger/Erase":           "operator",

	"/retryledger.v1.Registry/RegisterSteps": "deployer operator",
	"/retryledger.v1.Registry/RetireStep":    "deployer operator",
	"/retryledger.v1.Registry/PauseStep":     "operator",
	"/retryledger.v1.Registry/ResumeStep":    "operator",
	"/retryledger.v1.Registry/GetStep":       withoutLogin,
	"/retryledger.v1.Registry/ListSteps":     withoutLogin,
	"/retryledger.v1.Registry/ListRevisions": withoutLogin,
	"/retryledger.v1.Registry/FollowSteps":   withoutLogin,

	"/retryledger.v1.Threads/ListPosts": withoutLogin,
	"/retryledger.v1.Threads/AddPost":   "author operator",
	"/retryledger.v1.Auditor/Audit":     "operator viewer",

	"/retryledger.v1.Access/CreateToken":         "operator",
	"/retryledger.v1.Access/CreateExpiringToken": "operator",
	"/retryledger.v1.Access/ListTokens":          "operator",
	"/retryledger.v1.Access/RevokeToken":         "operator",

	"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo":      withoutLogin,
	"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo": withoutLogin,

	"/grpc.health.v1.Health/Check": everybody,
	"/grpc.health.v1.Health/List":  everybody,
	"/grpc.health.v1.Health/Watch": everybody,
	"GET /healthz":                 everybody,
	"GET /readyz":                  everybody,
	"GET /metrics":                 everybody,

	"GET /{$}":                         withoutLogin,
	"GET /workflows/{workflow}":        withoutLogin,
	"GET /workflows/{workflow}/export": withoutLogin,
	"POST /workflows/{workflow}":       "author operator",
	"GET /operations":                  "operator viewer",
	"GET /operation":                   "operator viewer",
	"POST /operation":                  "operator",
	"POST /steps/pause":                "operator",
	"POST /steps/resume":               "operator",
	"GET /audit":                       "operator viewer",
	"GET /find":                        "operator viewer",
	"GET /sign-in":                     withoutLogin,
	"POST /sign-in":                    withoutLogin,
	"POST /sign-out":                   everybody,
	"GET /assets/{file}":               everybody,
	"GET /":                            withoutLogin,
}

const (
	withoutLogin = "author deployer none operator service viewer"
	everybody    = "author deployer expired none operator revoked service viewer wrong"
)

// strangers are told these words. Every other caller has a role, and is told that it may not.
var strangers = map[string]string{"none": "needs an access token", "wrong": "is not known", "revoked": "was revoked", "expired": "expired at"}

// callers returns the secret of each role and each stranger.
func (n *node) callers() map[string]string {
	revoked := n.newToken("former", pb.Role_ROLE_OPERATOR)
	must(auth.Revoke(n.t.Context(), n.db, revoked.GetToken().GetId(), ""))(n.t)
	callers := map[string]string{
		"none": "", "wrong": "rlt_wrong", "revoked": revoked.GetSecret(), "expired": n.expiring("temp", pb.Role_ROLE_OPERATOR, time.Hour),
	}
	n.db.ahead.Add(int64(time.Hour))
	for _, role := range enum.Values[pb.Role]() {
		callers[enum.Word(role)] = n.newToken("payments", role).GetSecret()
	}
	equal(n.t, "refresh", n.s.parts.Auth.Refresh(n.t.Context()), nil)
	return callers
}

// targets are the routes, the RPCs that the protos declare, and those of gRPC's own that are served.
func (n *node) targets() []string {
	pages, probes := n.s.routes()
	targets := slices.AppendSeq(slices.Collect(maps.Keys(pages)), maps.Keys(probes))
	protoregistry.GlobalFiles.RangeFilesByPackage("retryledger.v1", func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			for j := range service.Methods().Len() {
				targets = append(targets, fmt.Sprintf("/%s/%s", service.FullName(), service.Methods().Get(j).Name()))
			}
		}
		return true
	})
	rpc := n.s.newGRPCServer(false)
	defer rpc.Stop()
	for service, info := range rpc.GetServiceInfo() {
		for _, method := range info.Methods {
			targets = append(targets, "/"+service+"/"+method.Name)
		}
	}
	slices.Sort(targets)
	return slices.Compact(targets)
}

// knock sends an empty request to an RPC or a route, and returns the answer as an error.
func (n *node) knock(target, secret string) error {
	if method, path, isRoute := strings.Cut(target, " "); isRoute {
		code, body := n.fetch(method, strings.TrimSuffix(path, "{$}"), secret)
		return status.Error(map[int]codes.Code{http.StatusUnauthorized: codes.Unauthenticated, http.StatusForbidden: codes.PermissionDenied}[code], body)
	}
	ctx, cancel := context.WithCancel(bearing(n.t, secret))
	defer cancel()
	stream := must(n.conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, target))(n.t)
	_ = errors.Join(stream.SendMsg(&emptypb.Empty{}), stream.CloseSend()) // a refusal comes with the reply
	return stream.RecvMsg(&emptypb.Empty{})
}

// asAdmitted checks that an answer lets a caller in if the target's row does, and otherwise refuses it for the right cause.
func asAdmitted(t *testing.T, target, caller string, answer error) {
	t.Helper()
	row, listed := admitted[target]
	if !listed {
		t.Fatalf("%s is not in this test's table", target)
	}
	code, words := codes.PermissionDenied, "role "+caller+" may not"
	if told, isStranger := strangers[caller]; isStranger {
		code, words = codes.Unauthenticated, told
	}
	got := status.Convert(answer)
	if !slices.Contains(strings.Fields(row), caller) {
		if got.Code() != code || !strings.Contains(got.Message(), words) {
			t.Errorf("%s, as %s: got %.200v, want %v with %q", target, caller, answer, code, words)
		}
	} else if slices.Contains([]codes.Code{codes.Unauthenticated, codes.PermissionDenied, codes.Unimplemented}, got.Code()) {
		t.Errorf("%s, as %s: got %.200v, want to be let in", target, caller, answer)
	}
}

func TestEveryRPCAndRouteAdmitsExactlyItsRoles(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	callers, targets := n.callers(), n.targets()
	for _, target := range targets {
		for caller, secret := range callers {
			asAdmitted(t, target, caller, n.knock(target, secret))
		}
	}
	equal(t, "rows in the table", len(admitted), len(targets))
	equal(t, "rules", len(auth.Rules), len(targets))

	// Every kind of item is treated as its own RPC is.
	kinds := (&pb.BatchItem{}).ProtoReflect().Descriptor().Fields()
	for i := range kinds.Len() {
		item, kind := &pb.BatchItem{}, kinds.Get(i)
		item.ProtoReflect().Mutable(kind)
		for caller, secret := range callers {
			resp, err := n.Batch(bearing(t, secret), &pb.BatchRequest{Items: []*pb.BatchItem{item}})
			if err == nil {
				err = rpcerr.FromBatch(resp.GetResults()[0].GetError())
			}
			asAdmitted(t, "/retryledger.v1.Ledger/"+strings.TrimSuffix(string(kind.Message().Name()), "Request"), caller, err)
		}
	}
	equal(t, "operations read or written", n.db.loads.Load()+n.db.commits.Load(), 0)
}
