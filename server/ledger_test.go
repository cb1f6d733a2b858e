package server

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/limits"
)

func TestGuardedCallTakesOneWritePerRequestAndNoRead(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n, ctx, key := start(t, db), t.Context(), keyOf(charge, "order-1")
		sent := must(n.RecordAttempt(ctx, sendRequest("order-1")))(t).GetAnswer()
		equal(t, "RecordAttempt", sent.GetDecision(), pb.Decision_DECISION_SEND)

		claim := claimRequest("")
		claim.Key, claim.Permit = &pb.OperationKey{Id: "order-1"}, sent.GetPermit()
		granted := must(n.Claim(ctx, claim))(t)
		equal(t, "Claim", granted.GetAnswer().GetDecision(), pb.Decision_DECISION_GRANTED)
		claim.Key = granted.GetKey()
		renewed := must(n.Renew(ctx, &pb.RenewRequest{Key: key, Service: "payments", ClaimToken: claim.GetToken(), Token: token()}))(t)
		equal(t, "Renew", renewed.GetAnswer().GetDecision(), pb.Decision_DECISION_GRANTED)
		n.complete(success(claim, "receipt"))
		equal(t, "commits", n.db.commits.Load(), 4)
		equal(t, "loads", n.db.loads.Load(), 0)

		// A later write must leave the result alone.
		must(n.Attach(ctx, &pb.AttachRequest{Key: key, Service: "orders", References: []*pb.Reference{{Name: "invoice", Value: "7"}}}))(t)
		replay := must(n.RecordAttempt(ctx, sendRequest("order-1")))(t).GetAnswer()
		equal(t, "replay", replay.GetDecision(), pb.Decision_DECISION_STORED)
		equal(t, "replayed result", string(replay.GetResult().GetData()), "receipt")

		plain := must(n.Status(ctx, &pb.StatusRequest{Key: key, Service: "orders"}))(t)
		equal(t, "result not asked for", plain.GetResult(), nil)
		equal(t, "references", len(plain.GetOperation().GetReferences()), 1)
		equal(t, "claim token shown", len(plain.GetOperation().GetAttempts()[0].GetClaim().GetToken()), 0)
		read := &pb.StatusRequest{Key: key, WithResult: true}
		equal(t, "result", string(must(n.Status(ctx, read))(t).GetResult().GetData()), "receipt")

		must(n.Erase(ctx, &pb.EraseRequest{Key: key, By: "privacy", Why: "asked"}))(t)
		equal(t, "erased result", must(n.Status(ctx, read))(t).GetResult(), nil)
		equal(t, "body", must(n.RecordAttempt(ctx, sendRequest("order-1")))(t).GetAnswer().GetBody(), pb.Body_BODY_ERASED)
	})
}

func TestEmptyResultIsReplayedAsOne(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		n.complete(success(n.claimed("a"), ""))
		if answer := n.claim(claimRequest("a"), pb.Decision_DECISION_STORED); answer.GetResult() == nil {
			t.Errorf("the replay has no result: %v", answer)
		}
	})
}

func TestUncertainOperationIsInspectedResolvedAndFed(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n, ctx := start(t, db), t.Context()
		n.freeze()
		claim := n.claimed("a")
		n.complete(report(claim, pb.Outcome_OUTCOME_UNCERTAIN))
		inspectable := func() int {
			return len(must(n.ListOperations(ctx, &pb.ListOperationsRequest{Inspectable: true}))(t).GetOperations())
		}
		equal(t, "inspectable", inspectable(), 1)
		turn := must(n.Inspect(ctx, &pb.InspectRequest{Key: claim.GetKey(), Service: "payments", Token: token()}))(t)
		equal(t, "Inspect", turn.GetAnswer().GetDecision(), pb.Decision_DECISION_GRANTED)
		equal(t, "inspectable during a turn", inspectable(), 0)

		verdict := &pb.ResolveRequest{
			Key: claim.GetKey(), Service: "payments", Token: token(), Kind: pb.VerdictKind_VERDICT_KIND_COMPLETED,
			ExaminedVersion: turn.GetAnswer().GetVersion(), Why: "found", DryRun: true,
		}
		must(n.Resolve(ctx, verdict))(t)
		equal(t, "after a dry run", n.operation(claim.GetKey()).GetState(), pb.State_STATE_UNCERTAIN)
		verdict.DryRun = false
		for range 2 {
			equal(t, "Resolve", must(n.Resolve(ctx, verdict))(t).GetAnswer().GetState(), pb.State_STATE_COMPLETED)
		}
		feed := must(n.ListSettlements(ctx, &pb.ListSettlementsRequest{Step: hook, Service: "payments"}))(t).GetSettlements()
		equal(t, "settlements", len(feed), 1)
		equal(t, "evidence", feed[0].GetVerdict().GetWhy(), "found")
		rest := must(n.ListSettlements(ctx, &pb.ListSettlementsRequest{Step: hook, After: feed[0].GetPosition()}))(t)
		equal(t, "later settlements", len(rest.GetSettlements()), 0)
	})
}

func TestBadInputWritesNothing(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	for name, c := range map[string]struct {
		change func(*pb.ClaimRequest)
		want   pb.Reason
	}{
		"no key":         {func(r *pb.ClaimRequest) { r.Key = nil }, pb.Reason_REASON_BAD_ID},
		"blank ID":       {func(r *pb.ClaimRequest) { r.Key.Id = "  " }, pb.Reason_REASON_BAD_ID},
		"overlong ID":    {func(r *pb.ClaimRequest) { r.Key.Id = strings.Repeat("x", 256) }, pb.Reason_REASON_BAD_ID},
		"unprintable ID": {func(r *pb.ClaimRequest) { r.Key.Id = "a\nb" }, pb.Reason_REASON_BAD_ID},
		"unknown step":   {func(r *pb.ClaimRequest) { r.Key.Step = "shop/none" }, pb.Reason_REASON_UNKNOWN_STEP},
		"no token":       {func(r *pb.ClaimRequest) { r.Token = nil }, pb.Reason_REASON_BAD_REQUEST},
		"bad permit":     {func(r *pb.ClaimRequest) { r.Permit = "junk" }, pb.Reason_REASON_NO_PERMIT},
		"other service":  {func(r *pb.ClaimRequest) { r.Service = "depot" }, pb.Reason_REASON_NOT_A_PARTY},
	} {
		t.Run(name, func(t *testing.T) {
			req := claimRequest("a")
			c.change(req)
			refused(t, errOf(n.Claim(t.Context(), req)), c.want)
			refused(t, rpcerr.FromBatch(n.batch(claimItem(req))[0].GetError()), c.want)
		})
	}
	ctx := t.Context()
	refused(t, errOf(n.Status(ctx, &pb.StatusRequest{Key: keyOf(hook, "a")})), pb.Reason_REASON_UNKNOWN_OPERATION)
	refused(t, errOf(n.Complete(ctx, success(claimRequest("a"), strings.Repeat("x", ident.MaxResult+1)))), pb.Reason_REASON_TOO_LARGE)
	err := errOf(n.Complete(ctx, success(claimRequest("a"), strings.Repeat("x", limits.MessageBytes))))
	equal(t, "an oversized message", status.Code(err), codes.ResourceExhausted)
	var items []*pb.BatchItem
	for i := range limits.BatchItems + 1 {
		items = append(items, claimItem(claimRequest(fmt.Sprint(i))))
	}
	refused(t, errOf(n.Batch(ctx, &pb.BatchRequest{Items: items})), pb.Reason_REASON_TOO_LARGE)
	equal(t, "commits", n.db.commits.Load(), 0)
}

func TestBatchDecidesInOrderInOneCommitAndItemsFailAlone(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n, claim := start(t, db), claimRequest("a")
		results := n.batch(
			claimItem(claim),
			claimItem(claimRequest("a")),
			&pb.BatchItem{},
			completeItem(success(claim, "receipt")),
			statusItem(&pb.StatusRequest{Key: claim.GetKey(), Wait: durationpb.New(time.Second)}),
			claimItem(claimRequest("a")),
			claimItem(claimRequest("b")),
		)
		equal(t, "first claim", results[0].GetClaim().GetAnswer().GetDecision(), pb.Decision_DECISION_GRANTED)
		equal(t, "second claim", results[1].GetClaim().GetAnswer().GetDecision(), pb.Decision_DECISION_IN_PROGRESS)
		equal(t, "empty item", results[2].GetError().GetReason(), pb.Reason_REASON_BAD_REQUEST)
		equal(t, "complete", results[3].GetComplete().GetAnswer().GetDecision(), pb.Decision_DECISION_RECORDED)
		equal(t, "waiting status", results[4].GetError().GetReason(), pb.Reason_REASON_BAD_REQUEST)
		equal(t, "third claim", string(results[5].GetClaim().GetAnswer().GetResult().GetData()), "receipt")
		equal(t, "other operation", results[6].GetClaim().GetAnswer().GetDecision(), pb.Decision_DECISION_GRANTED)
		equal(t, "commits", n.db.commits.Load(), 1)
		equal(t, "stored state", n.stored(claim.GetKey()).GetState(), pb.State_STATE_COMPLETED)
		equal(t, "an empty batch", len(n.batch()), 0)
	})
}

func TestBatchReplyStaysUnderTheLimit(t *testing.T) {
	t.Parallel()
	n, body := start(t, sqliteFile(t)), strings.Repeat("x", ident.MaxResult)
	n.complete(success(n.claimed("big"), body))
	var items []*pb.BatchItem
	for range limits.BatchItems - 1 {
		items = append(items, claimItem(claimRequest("big")))
	}
	results := n.batch(append(items, claimItem(claimRequest("small")))...)
	for i, result := range results[:len(items)] {
		if i < 3 {
			equal(t, "replayed bytes", len(result.GetClaim().GetAnswer().GetResult().GetData()), len(body))
		} else {
			equal(t, "an item with no room", result.GetError().GetReason(), pb.Reason_REASON_ASK_ALONE)
		}
	}
	equal(t, "a small item behind them", results[len(items)].GetClaim().GetAnswer().GetDecision(), pb.Decision_DECISION_GRANTED)
	equal(t, "alone", len(n.claim(items[3].GetClaim(), pb.Decision_DECISION_STORED).GetResult().GetData()), len(body))
}
