package server

import (
	"fmt"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/store"
)

var largeResult = strings.Repeat("receipt ", store.SmallResult)

func TestLargeResultReachesEveryCallerAndSurvivesLaterWrites(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		is := func(what string, result *pb.Result) {
			t.Helper()
			equal(t, what, string(result.GetData()) == largeResult, true)
		}
		claim := n.claimed("a")
		wait := n.waitFor(claim.GetKey())
		is("in the report's own commit", n.batch(completeItem(success(claim, largeResult)), claimItem(claimRequest("a")))[1].GetClaim().GetAnswer().GetResult())
		is("a wait", promptly(t, wait).GetResult())
		is("a claim", n.claim(claimRequest("a"), pb.Decision_DECISION_STORED).GetResult())
		must(n.Attach(t.Context(), &pb.AttachRequest{Key: claim.GetKey(), Service: "payments", References: []*pb.Reference{{Name: "charge", Value: "ch_1"}}}))(t)
		equal(t, "references", len(n.stored(claim.GetKey()).GetReferences()), 1)
		read := &pb.StatusRequest{Key: claim.GetKey(), WithResult: true}
		is("a read", must(n.Status(t.Context(), read))(t).GetResult())
		is("a batch of one", n.batch(statusItem(read))[0].GetStatus().GetResult())
	})
}

func TestResultThatIsErasedBeforeItsTurnIsReportedAsErased(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		eraseMeanwhile := func(id string) *pb.ClaimRequest {
			n.complete(success(n.claimed(id), largeResult))
			n.db.beforeLoad.Store(new(func() {
				if _, err := n.Erase(t.Context(), &pb.EraseRequest{Key: keyOf(hook, id), By: "ana", Why: "asked"}); err != nil {
					t.Error(err)
				}
			}))
			return claimRequest(id)
		}
		answer := n.claim(eraseMeanwhile("alone"), pb.Decision_DECISION_STORED)
		equal(t, "result", answer.GetResult(), nil)
		equal(t, "body", answer.GetBody(), pb.Body_BODY_ERASED)

		results := n.batch(claimItem(eraseMeanwhile("in a batch")), claimItem(claimRequest("other")))
		equal(t, "in a batch", results[0].GetError().GetReason(), pb.Reason_REASON_ASK_ALONE)
		equal(t, "its neighbour", results[1].GetClaim().GetAnswer().GetDecision(), pb.Decision_DECISION_GRANTED)
	})
}

func TestRowsThatExceedOneReadAreNeverTakenForAbsent(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		const half = 300
		n, body := start(t, db), strings.Repeat("x", store.SmallResult-100)
		var (
			keys          []store.Key
			writes, reads []*pb.BatchItem
		)
		for i := range 2 * half {
			claim := claimRequest(fmt.Sprint(i))
			if writes = append(writes, claimItem(claim), completeItem(success(claim, body))); len(writes) == half {
				n.batch(writes...)
				writes = nil
			}
			keys, reads = append(keys, ident.Hash(claim.GetKey())), append(reads, statusItem(&pb.StatusRequest{Key: claim.GetKey()}))
		}
		loaded := n.s.parts.DB.Records(t.Context(), keys)
		equal(t, "some of the rows in one read", len(loaded) > 0 && len(loaded) < len(keys), true)
		for i, result := range n.batch(reads[:512]...) {
			equal(t, "operation", result.GetStatus().GetOperation().GetKey().GetId(), fmt.Sprint(i))
		}
		for i, record := range loaded {
			equal(t, "record", record.Operation.GetKey().GetId(), fmt.Sprint(i))
		}
	})
}
