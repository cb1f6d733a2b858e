package cli

import (
	"context"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

func (f *fixture) wantReply(key *pb.OperationKey, want string) {
	f.t.Helper()
	var reply pb.Reply
	f.must(proto.Unmarshal(f.read(key).GetResult().GetData(), &reply))
	if reply.GetJson() != want {
		f.t.Errorf("%v has the reply %.80q, want %.80q", key, reply.GetJson(), want)
	}
}

func (f *fixture) resolve(key *pb.OperationKey, verdict string, flags ...string) printed {
	return f.run(append([]string{"ops", "resolve", key.Step, key.Id, "--as", verdict, "--why", "looked"}, flags...)...)
}

func TestFindingNothingCountsOnlyAfterTheClaimIsOver(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	key := chargeKey("1")
	f.begin(key)
	f.resolve(key, "failed").want(exitFailure, "It is PROCESSING")
	f.pass(20 * time.Second)

	early := f.run("ops", "show", key.Step, key.Id).want(exitOK, "Start again after 2026-03-01 06:01:00 UTC (in 40s)").without("--as not-applied")
	f.resolve(key, "not-applied").want(exitFailure, "may still act until 2026-03-01 06:01:00 UTC (in 40s)")
	f.resolve(key, "not-applied", "--json").want(exitFailure, `"reason": "REASON_CLAIM_NOT_OVER"`)
	f.resolve(key, "cancelled").want(exitFailure, "cancelling would claim that nothing applied")
	f.pass(40 * time.Second)

	refused := early.paste("--as completed").want(exitFailure, "changed since the version that you examined")
	f.wantState(pb.State_STATE_UNCERTAIN, key)
	refused.paste("ops show").paste("--as not-applied").want(exitOK, "is now NOT_APPLIED")
	f.run("ops", "show", key.Step, key.Id).want(exitOK, "verdict by", "opens another round").paste("--as cancelled").want(exitOK)
	if !f.read(key).GetOperation().GetCancelled() {
		t.Error("the operation is not cancelled")
	}
}

func TestCompletedCarriesAValidReply(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	keys := numberedOrders("", 3)
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, keys...)
	const reply = `{"id": 9007199254740993, "name": "é"}`

	f.resolve(keys[0], "completed", "--reply", `{id: 1}`).want(exitWrongCall, "not valid JSON")
	f.resolve(keys[0], "completed", "--reply", `"`+strings.Repeat("x", ident.MaxResult)+`"`).want(exitWrongCall, "over the limit")
	f.resolve(keys[0], "completed", "--why", strings.Repeat("x", 1025)).want(exitWrongCall, "over the limit")
	f.resolve(keys[0], "failed", "--reply", reply).want(exitWrongCall, "only the verdict completed")
	f.resolve(keys[0], "completed", "--reply", reply, "--dry-run").want(exitOK, "Dry run", "would be COMPLETED")
	f.wantState(pb.State_STATE_UNCERTAIN, keys[0])

	f.resolve(keys[0], "completed", "--reply", reply).want(exitOK)
	f.resolve(keys[1], "Completed", "--reply", "@"+scratchFile(t, "reply.json", "\ufeff"+reply+"\r\n")).want(exitOK)
	f.resolve(keys[2], "failed").want(exitOK, "is now FAILED")
	f.wantReply(keys[0], reply)
	f.wantReply(keys[1], reply)
	f.resolve(keys[0], "failed").want(exitFailure, "already COMPLETED, and that is final")
}

func TestCancellingAnUnseenIDWarnsAndKeepsItFromRunning(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	key := chargeKey("1")
	f.resolve(key, "cancelled", "--version", "5").want(exitFailure, "cannot find")
	f.resolve(key, "cancelled").want(exitOK, "had no record", "check their spelling")
	if answer := f.ask(&pb.RecordAttemptRequest{Key: key}); answer.GetReason() != pb.Reason_REASON_CANCELLED {
		t.Errorf("the sender was told %v", answer)
	}
}

func TestOnlyForceDeniesAParentWhoseChildCompleted(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	parent, child := chargeKey("1"), &pb.OperationKey{Step: "shop/authorize", Id: "child-1"}
	claim := f.begin(parent)
	// A client of release 1 names the parent, and no more.
	sent := f.ask(&pb.RecordAttemptRequest{Key: child, Service: "payments", Parent: parent})
	f.report(child, f.claim(child, sent.GetPermit()), pb.Outcome_OUTCOME_COMPLETED)
	f.report(parent, claim, pb.Outcome_OUTCOME_UNCERTAIN)

	version := f.read(parent).GetOperation().GetVersion()
	f.resolve(parent, "failed").want(exitFailure, "called shop/authorize child-1, which applied", "--force")
	f.run("ops", "show", parent.Step, parent.Id).want(exitOK, "accepts neither not-applied nor failed").without("--as failed")
	if now := f.read(parent).GetOperation().GetVersion(); now != version {
		t.Errorf("the refused verdict moved the version from %d to %d", version, now)
	}
	f.resolve(parent, "failed", "--force").want(exitOK, "is now FAILED")
	f.run("ops", "show", parent.Step, parent.Id).want(exitOK, "forced verdict by")
}

func TestForceRecordsForgottenWork(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	key := chargeKey("forgotten")
	f.resolve(key, "completed").want(exitFailure)
	f.resolve(key, "completed", "--force", "--reply", `{"chargeId":"ch_1"}`).want(exitOK, "had no record", "is now COMPLETED")
	f.wantReply(key, `{"chargeId":"ch_1"}`)
	if answer := f.ask(&pb.RecordAttemptRequest{Key: key}); answer.GetDecision() != pb.Decision_DECISION_STORED {
		t.Errorf("a repeat got %v", answer)
	}
	f.run("ops", "show", key.Step, key.Id).want(exitOK, "forced verdict by")
	f.run("audit", "--since", "1h").want(exitOK)
}

func TestCancellingADuplicateNamesItsTwin(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.run("apply", scratchFile(t, "app.yaml", `{workflow: app, steps: {tap: {sender: "*", receiver: app, function: true, refuse_duplicates: true}}}`)).want(exitOK)
	var key *pb.OperationKey
	for _, id := range []string{"first", "second"} {
		key = &pb.OperationKey{Step: "app/tap", Id: id}
		_, err := f.ledger.Claim(t.Context(), &pb.ClaimRequest{
			Key: key, Service: "app", Revision: 1, Token: newToken(), Fingerprint: testFingerprint,
			Understands: []string{"refuse_duplicates"}, Likenesses: []*pb.Likeness{{Digest: make([]byte, 16)}},
		})
		f.must(err)
	}
	f.resolve(key, "cancelled").want(exitOK, "Recorded cancelled", `repeat "first"`)
}

func TestEffectFoundAfterADenialIsKeptAloneOrInAFile(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	keys := numberedOrders("", 3)
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, keys...)
	shown, s := f.run("ops", "show", keys[0].Step, keys[0].Id), f.export()
	for i, verdict := range []string{"not-applied", "not-applied", "failed"} {
		f.resolve(keys[i], verdict).want(exitOK)
	}
	shown.paste("--as completed").want(exitOK, "is now COMPLETED", "logged as a contradiction")
	s.set("order-1", "verdict", "completed")
	s.set("order-2", "verdict", "completed")
	f.resolveFrom(s, "--why", "found").want(exitOK, "Recorded 2 verdicts", "shop/order order-2. The work had been denied")
	f.resolveFrom(s, "--why", "found").want(exitOK, "2 already recorded")
	f.wantState(pb.State_STATE_COMPLETED, keys[:2]...)
	f.run("ops", "list", "--finding", "contradiction").want(exitOK, "order-0", "order-1", "order-2")
	f.run("ops", "show", keys[2].Step, keys[2].Id).want(exitOK, "The work applied", "why: found").without("needs a new ID")
}

func TestSecondCancellationIsToldWhoseStands(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	key := orderKey("", "order-0")
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, key)
	s := f.export()
	f.resolve(key, "not-applied").want(exitOK)
	f.resolve(key, "cancelled", "--by", "ann").want(exitOK, "Recorded cancelled")
	f.resolve(key, "cancelled", "--by", "bob").want(exitOK, "Nothing was recorded", "stands is cancelled, by ann").without("Recorded cancelled")
	f.resolveFrom(s, "--as", "cancelled", "--why", "unwanted").want(exitOK, "Recorded 0 verdicts; 1 already recorded")
}

// failingVerdicts is a ledger that can be read, and fails when it is given a verdict.
type failingVerdicts struct {
	pb.UnimplementedLedgerServer
	ledger pb.LedgerClient
}

func (s failingVerdicts) Status(ctx context.Context, req *pb.StatusRequest) (*pb.StatusResponse, error) {
	return s.ledger.Status(ctx, req)
}

func (failingVerdicts) Resolve(context.Context, *pb.ResolveRequest) (*pb.ResolveResponse, error) {
	return nil, status.Error(codes.Internal, "the store went away")
}

func TestAnUnansweredVerdictMustBeRepeatedIfASuccessorMayRun(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	superseded, plain := chargeKey("order-1"), chargeKey("order-2")
	f.supersede(superseded, f.spendRounds(superseded))
	f.report(plain, f.begin(plain), pb.Outcome_OUTCOME_UNCERTAIN)
	failing := "--server=" + serveStub(t, func(s *grpc.Server) { pb.RegisterLedgerServer(s, failingVerdicts{ledger: f.ledger}) })

	f.resolve(superseded, "completed", "--force", failing).want(exitFailure, "Run this command again").without("To see whether")
	f.resolve(plain, "completed", failing).want(exitFailure, "To see whether the verdict was recorded").without("successor")
}
