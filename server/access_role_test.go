package server

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/limits"
)

func TestViewerReadsOperationsButNoResult(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	claim := n.claimed("a")
	n.complete(success(claim, "the card's number"))
	viewer, key := n.as("support", pb.Role_ROLE_VIEWER), claim.GetKey()
	read := must(n.Status(viewer, &pb.StatusRequest{Key: key}))(t)
	equal(t, "the state", read.GetOperation().GetState(), pb.State_STATE_COMPLETED)
	for _, answer := range []any{
		read, must(n.ListOperations(viewer, &pb.ListOperationsRequest{}))(t),
		must(n.ListSettlements(viewer, &pb.ListSettlementsRequest{Step: hook}))(t),
	} {
		equal(t, "the result shows", strings.Contains(fmt.Sprint(answer), "the card"), false)
	}

	withResult := &pb.StatusRequest{Key: key, WithResult: true}
	item := must(n.Batch(viewer, &pb.BatchRequest{Items: []*pb.BatchItem{statusItem(withResult)}}))(t).GetResults()[0]
	for _, err := range []error{
		errOf(n.Status(viewer, withResult)), rpcerr.FromBatch(item.GetError()),
		errOf(n.Status(viewer, &pb.StatusRequest{Key: key, WithResult: true, Wait: durationpb.New(time.Second)})),
		errOf(n.Status(viewer, &pb.StatusRequest{Key: key, Service: "payments"})),
	} {
		refused(t, err, pb.Reason_REASON_FORBIDDEN)
	}
}

func TestDeployerChangesAgreementsButLetsNoIDRunAgain(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	deployer := n.as("ci", pb.Role_ROLE_DEPLOYER)
	change := propose(noted(charge, "changed"))
	change.AllowRerun = true
	refused(t, errOf(n.RegisterSteps(deployer, change)), pb.Reason_REASON_FORBIDDEN)
	refused(t, errOf(n.RetireStep(deployer, &pb.RetireStepRequest{Step: charge, Unguard: true})), pb.Reason_REASON_FORBIDDEN)

	must(n.PauseStep(n.as("oncall", pb.Role_ROLE_OPERATOR), &pb.PauseStepRequest{Step: charge}))(t)
	change.AllowRerun, change.Proposals[0].Agreement.Unguarded = false, true
	stored := must(n.RegisterSteps(deployer, change))(t).GetRegistrations()[0].GetAgreement()
	if stored.GetRevision() != 3 || stored.GetAuthor() != "ci" || !stored.GetPaused() || stored.GetUnguarded() {
		t.Errorf("stored %v, want revision 3 by ci, still paused and guarded", stored)
	}
	equal(t, "retired", must(n.RetireStep(deployer, &pb.RetireStepRequest{Step: ship}))(t).GetAgreement().GetRetired(), true)
}

func toldExpired(t *testing.T, err error) {
	t.Helper()
	if refused(t, err, pb.Reason_REASON_UNAUTHENTICATED); !strings.Contains(err.Error(), "the access token expired at 20") {
		t.Fatalf("got %v, want to be told of the expiry", err)
	}
}

func TestExpiryEndsOpenCalls(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db, func(s *setup) { s.RefreshEvery = 10 * time.Millisecond })
		version := must(n.Claim(n.as("payments", pb.Role_ROLE_SERVICE), claimRequest("a")))(t).GetAnswer().GetVersion()
		n.freeze()
		ctx := bearing(t, n.expiring("support", pb.Role_ROLE_VIEWER, time.Millisecond))
		wait := later(func() (*pb.StatusResponse, error) {
			return n.Status(ctx, &pb.StatusRequest{Key: keyOf(hook, "a"), KnownVersion: version, Wait: durationpb.New(limits.Wait)})
		})
		feed := later(func() (*pb.ListSettlementsResponse, error) {
			return n.ListSettlements(ctx, &pb.ListSettlementsRequest{Step: hook, Wait: durationpb.New(limits.Wait)})
		})
		follower := must(n.FollowSteps(ctx, &pb.FollowStepsRequest{}))(t)
		must(follower.Recv())(t)
		n.awaitWaiting(2)

		n.db.ahead.Add(int64(time.Millisecond))
		for _, err := range promptly(t, func() ([]error, error) { return []error{errOf(wait()), errOf(feed()), errOf(follower.Recv())}, nil }) {
			toldExpired(t, err)
		}
	})
}

func TestLedgerWhoseLastTokenExpiresStaysClosed(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		n.freeze()
		keeper, req := pb.NewAccessClient(n.conn), &pb.CreateExpiringTokenRequest{Name: "oncall", Role: pb.Role_ROLE_OPERATOR}
		for _, req.Lifetime = range []*durationpb.Duration{nil, {}, {Seconds: -1}, {Seconds: 1, Nanos: -1}} {
			refused(t, errOf(keeper.CreateExpiringToken(t.Context(), req)), pb.Reason_REASON_BAD_REQUEST)
		}
		req.Lifetime = durationpb.New(time.Hour)
		operator := bearing(t, must(keeper.CreateExpiringToken(t.Context(), req))(t).GetSecret())
		n.db.ahead.Add(int64(time.Hour - time.Microsecond))
		must(keeper.ListTokens(operator, &pb.ListTokensRequest{}))(t)

		n.db.ahead.Add(int64(time.Microsecond))
		restarted := start(t, db)
		restarted.db.ahead.Add(int64(2 * time.Hour))
		for _, n := range []*node{n, restarted} {
			keeper := pb.NewAccessClient(n.conn)
			toldExpired(t, errOf(keeper.CreateExpiringToken(operator, req)))
			refused(t, errOf(keeper.CreateExpiringToken(t.Context(), req)), pb.Reason_REASON_UNAUTHENTICATED)
			refused(t, errOf(n.Claim(t.Context(), claimRequest("a"))), pb.Reason_REASON_UNAUTHENTICATED)
		}
		// The way back in is through the database.
		must(keeper.ListTokens(n.as("oncall", pb.Role_ROLE_OPERATOR), &pb.ListTokensRequest{}))(t)
	})
}

func TestTokenThatExpiresCanBeRevokedEarly(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	keeper, operator := pb.NewAccessClient(n.conn), n.as("oncall", pb.Role_ROLE_OPERATOR)
	made := must(keeper.CreateExpiringToken(operator, &pb.CreateExpiringTokenRequest{Name: "support", Role: pb.Role_ROLE_VIEWER, Lifetime: durationpb.New(time.Hour)}))(t)
	must(keeper.RevokeToken(operator, &pb.RevokeTokenRequest{Id: made.GetToken().GetId()}))(t)
	refused(t, errOf(n.ListOperations(bearing(t, made.GetSecret()), &pb.ListOperationsRequest{})), pb.Reason_REASON_UNAUTHENTICATED)
	equal(t, "tokens", len(must(keeper.ListTokens(operator, &pb.ListTokensRequest{}))(t).GetTokens()), 2)
}
