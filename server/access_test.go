package server

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/auth"
	"github.com/retryledger/retryledger/internal/server/limits"
)

// newToken makes a token straight in the database, behind the server's back.
func (n *node) newToken(name string, role pb.Role) *pb.CreateTokenResponse {
	n.t.Helper()
	return must(auth.Create(n.t.Context(), n.db.Store, auth.Grant{Name: name, Role: role}, auth.Identity{}))(n.t)
}

// expiring is the secret of a new token that lasts for a time.
func (n *node) expiring(name string, role pb.Role, lifetime time.Duration) string {
	n.t.Helper()
	return must(auth.Create(n.t.Context(), n.db, auth.Grant{Name: name, Role: role, Lifetime: lifetime}, auth.Identity{}))(n.t).GetSecret()
}

// as is a context whose calls bear a new token.
func (n *node) as(name string, role pb.Role) context.Context {
	n.t.Helper()
	return bearing(n.t, n.newToken(name, role).GetSecret())
}

func bearing(t *testing.T, secret string) context.Context {
	if secret == "" {
		return t.Context()
	}
	return metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+secret)
}

func TestWhatHasNoRuleIsClosedEvenWithoutTokens(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	refused(t, errOf(n.s.api.Admit(t.Context(), "/retryledger.v1.Ledger/New", nil)), pb.Reason_REASON_FORBIDDEN)
	visit := func(pattern, authorization string) string {
		w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", nil)
		if authorization != "" {
			r.Header.Set("Authorization", authorization)
		}
		n.s.api.Route(pattern, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Served", "served")
		})).ServeHTTP(w, r)
		return fmt.Sprint(w.Code, " ", w.Header().Get("Served"), w.Header().Get("WWW-Authenticate"))
	}
	equal(t, "an unlisted route", visit("GET /new", ""), "403 ")
	secret, operatorsOnly := n.newToken("oncall", pb.Role_ROLE_OPERATOR).GetSecret(), pb.Ledger_Erase_FullMethodName
	equal(t, "with a token", visit(operatorsOnly, "bearer "+secret), "200 served")
	for _, authorization := range []string{"", secret, "Basic " + secret, "Bearer "} {
		equal(t, "with "+authorization, visit(operatorsOnly, authorization), "401 Bearer")
	}
}

func TestFirstTokenClosesTheServerForGood(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n, other, ctx := start(t, db), start(t, db), t.Context()
		keeper := pb.NewAccessClient(n.conn)
		refused(t, errOf(n.ListSteps(bearing(t, "rlt_early"), &pb.ListStepsRequest{})), pb.Reason_REASON_UNAUTHENTICATED)
		wait := n.waitFor(n.claimed("a").GetKey())
		for _, bad := range []*pb.CreateTokenRequest{{Name: "orders", Role: pb.Role_ROLE_SERVICE}, {Name: "a b", Role: pb.Role_ROLE_OPERATOR}, {Name: "oncall"}} {
			refused(t, errOf(keeper.CreateToken(ctx, bad)), pb.Reason_REASON_BAD_REQUEST)
		}
		req := &pb.CreateTokenRequest{Name: "oncall", Role: pb.Role_ROLE_OPERATOR}
		first := must(keeper.CreateToken(ctx, req))(t)
		refused(t, errOf(wait()), pb.Reason_REASON_UNAUTHENTICATED)
		refused(t, errOf(n.Claim(ctx, claimRequest("b"))), pb.Reason_REASON_UNAUTHENTICATED)

		// The other server has yet to learn of it.
		late := pb.NewAccessClient(other.conn)
		revoke := &pb.RevokeTokenRequest{Id: first.GetToken().GetId()}
		refused(t, errOf(late.CreateToken(ctx, req)), pb.Reason_REASON_UNAUTHENTICATED)
		refused(t, errOf(late.RevokeToken(ctx, revoke)), pb.Reason_REASON_UNAUTHENTICATED)

		operator := bearing(t, first.GetSecret())
		second := must(late.CreateToken(operator, &pb.CreateTokenRequest{Name: "orders", Role: pb.Role_ROLE_SERVICE}))(t).GetToken()
		for range 2 {
			equal(t, "revoked by", must(keeper.RevokeToken(operator, &pb.RevokeTokenRequest{Id: second.GetId()}))(t).GetToken().GetRevokedBy(), "oncall")
		}
		page := must(keeper.ListTokens(operator, &pb.ListTokensRequest{PageSize: 1}))(t)
		rest := must(keeper.ListTokens(operator, &pb.ListTokensRequest{PageToken: page.GetNextPageToken()}))(t).GetTokens()
		if len(rest) != 1 || rest[0].GetCreatedBy() != "oncall" || rest[0].GetRevokedAt() == nil || rest[0].GetHash() != nil || second.GetHash() != nil {
			t.Errorf("the second page: %v", rest)
		}
		refused(t, errOf(keeper.RevokeToken(operator, &pb.RevokeTokenRequest{Id: "none"})), pb.Reason_REASON_BAD_REQUEST)

		must(keeper.RevokeToken(operator, revoke))(t)
		for _, n := range []*node{n, start(t, db)} {
			for _, ctx := range []context.Context{ctx, operator} {
				refused(t, errOf(pb.NewAccessClient(n.conn).CreateToken(ctx, req)), pb.Reason_REASON_UNAUTHENTICATED)
			}
		}
		entries := must(n.db.Read(ctx, auth.Journal, 0, 0))(t)
		equal(t, "entries", len(entries), 4)
		equal(t, "the secret is stored", strings.Contains(string(entries[0].Data), first.GetSecret()), false)
	})
}

func TestServiceActsOnlyAsItselfInItsOwnSteps(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	payments, depot, operator := n.as("payments", pb.Role_ROLE_SERVICE), n.as("depot", pb.Role_ROLE_SERVICE), n.as("payments", pb.Role_ROLE_OPERATOR)
	claim := claimRequest("a")
	claim.Service = ""
	equal(t, "with the service filled in", must(n.Claim(payments, claim))(t).GetAnswer().GetDecision(), pb.Decision_DECISION_GRANTED)
	commits, key := n.db.commits.Load(), claim.GetKey()

	for service, want := range map[string]pb.Reason{"payments": pb.Reason_REASON_FORBIDDEN, "depot": pb.Reason_REASON_NOT_A_PARTY, "": pb.Reason_REASON_NOT_A_PARTY} {
		done := success(claim, "forged")
		done.Service = service
		read := &pb.StatusRequest{Key: key, Service: service, WithResult: true}
		cancel := &pb.ResolveRequest{Key: keyOf(charge, "a"), Service: service, Token: token(), Kind: pb.VerdictKind_VERDICT_KIND_CANCELLED, Why: "forged"}
		errs := []error{
			errOf(n.Complete(depot, done)),
			errOf(n.Status(depot, read)),
			errOf(n.Status(depot, &pb.StatusRequest{Key: key, Service: service, Wait: durationpb.New(limits.Wait)})),
			errOf(n.Resolve(depot, cancel)),
			errOf(n.ListOperations(depot, &pb.ListOperationsRequest{Step: hook, Service: service})),
			errOf(n.ListSettlements(depot, &pb.ListSettlementsRequest{Step: hook, Service: service})),
		}
		items := []*pb.BatchItem{completeItem(done), statusItem(read), {Request: &pb.BatchItem_Resolve{Resolve: cancel}}}
		for _, result := range must(n.Batch(depot, &pb.BatchRequest{Items: items}))(t).GetResults() {
			errs = append(errs, rpcerr.FromBatch(result.GetError()))
		}
		for _, err := range errs {
			refused(t, err, want)
		}
	}
	refused(t, errOf(n.ListOperations(depot, &pb.ListOperationsRequest{})), pb.Reason_REASON_BAD_REQUEST)
	refused(t, errOf(n.Status(operator, &pb.StatusRequest{Key: key, Service: "payments"})), pb.Reason_REASON_FORBIDDEN)
	equal(t, "commits", n.db.commits.Load(), commits)
	must(n.Status(operator, &pb.StatusRequest{Key: key}))(t)
}

func TestTokensNameOverridesWhoeverARequestNames(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	operator := n.as("oncall", pb.Role_ROLE_OPERATOR)
	for name, ctx := range map[string]context.Context{"oncall": operator, "orders": n.as("orders", pb.Role_ROLE_SERVICE)} {
		key := keyOf(charge, name)
		must(n.Resolve(ctx, &pb.ResolveRequest{Key: key, Token: token(), Kind: pb.VerdictKind_VERDICT_KIND_CANCELLED, By: "other", Why: "withdrawn"}))(t)
		erase := &pb.BatchItem{Request: &pb.BatchItem_Erase{Erase: &pb.EraseRequest{Key: key, By: "other", Why: "asked"}}}
		must(n.Batch(operator, &pb.BatchRequest{Items: []*pb.BatchItem{erase}}))(t)
		equal(t, "who ruled", n.stored(key).GetVerdicts()[0].GetBy(), name)
		equal(t, "who erased", n.stored(key).GetErasure().GetBy(), "oncall")
	}
	registered := must(n.RegisterSteps(operator, propose(noted(charge, "changed"))))(t)
	equal(t, "who registered", registered.GetRegistrations()[0].GetAgreement().GetAuthor(), "oncall")
	equal(t, "who retired", must(n.RetireStep(operator, &pb.RetireStepRequest{Step: charge, Author: "other"}))(t).GetAgreement().GetAuthor(), "oncall")
}

func TestRevocationReachesAnotherServerAndEndsItsOpenCalls(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		a, b := start(t, db), start(t, db, func(s *setup) { s.RefreshEvery = 10 * time.Millisecond })
		made := a.newToken("payments", pb.Role_ROLE_SERVICE)
		ctx := bearing(t, made.GetSecret())
		version := must(b.Claim(ctx, claimRequest("a")))(t).GetAnswer().GetVersion()
		wait := later(func() (*pb.StatusResponse, error) {
			return b.Status(ctx, &pb.StatusRequest{Key: keyOf(hook, "a"), KnownVersion: version, Wait: durationpb.New(limits.Wait)})
		})
		feed := later(func() (*pb.ListSettlementsResponse, error) {
			return b.ListSettlements(ctx, &pb.ListSettlementsRequest{Step: hook, Wait: durationpb.New(limits.Wait)})
		})
		follower := must(b.FollowSteps(ctx, &pb.FollowStepsRequest{}))(t)
		must(follower.Recv())(t)
		b.awaitWaiting(2)

		must(pb.NewAccessClient(a.conn).RevokeToken(a.as("oncall", pb.Role_ROLE_OPERATOR), &pb.RevokeTokenRequest{Id: made.GetToken().GetId()}))(t)
		refused(t, errOf(a.Claim(ctx, claimRequest("b"))), pb.Reason_REASON_UNAUTHENTICATED)
		for _, err := range promptly(t, func() ([]error, error) { return []error{errOf(wait()), errOf(feed()), errOf(follower.Recv())}, nil }) {
			refused(t, err, pb.Reason_REASON_UNAUTHENTICATED)
		}
		refused(t, errOf(b.Claim(ctx, claimRequest("b"))), pb.Reason_REASON_UNAUTHENTICATED)
	})
}

func TestServerThatCannotRefreshItsTokensAdmitsNobody(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t), func(s *setup) { s.TrustFor = 0 })
	n.db.journalsDown.Store(true)
	refused(t, errOf(n.Claim(t.Context(), claimRequest("a"))), pb.Reason_REASON_LEDGER_UNAVAILABLE)
	n.db.journalsDown.Store(false)

	made := n.newToken("payments", pb.Role_ROLE_SERVICE)
	ctx := bearing(t, made.GetSecret())
	refused(t, errOf(n.Claim(t.Context(), claimRequest("a"))), pb.Reason_REASON_UNAUTHENTICATED)
	version := must(n.Claim(ctx, claimRequest("a")))(t).GetAnswer().GetVersion()
	wait := later(func() (*pb.StatusResponse, error) {
		return n.Status(ctx, &pb.StatusRequest{Key: keyOf(hook, "a"), KnownVersion: version, Wait: durationpb.New(limits.Wait)})
	})
	n.awaitWaiting(1)
	n.db.journalsDown.Store(true)
	refused(t, errOf(n.Claim(ctx, claimRequest("b"))), pb.Reason_REASON_LEDGER_UNAVAILABLE)
	n.after(time.Hour) // wakes the wait
	refused(t, errOf(wait()), pb.Reason_REASON_LEDGER_UNAVAILABLE)

	must(auth.Revoke(t.Context(), n.db.Store, made.GetToken().GetId(), ""))(t)
	n.db.journalsDown.Store(false)
	refused(t, errOf(n.Claim(ctx, claimRequest("b"))), pb.Reason_REASON_UNAUTHENTICATED)
}
