package server

import (
	"strings"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/store"
)

func observeHook(s *setup) {
	a := agreement(hook, "*", "payments")
	a.Mode = pb.Mode_MODE_OBSERVE
	s.Agreements = []*pb.Agreement{a}
}

func (n *node) listed(req *pb.ListOperationsRequest) string {
	var ids []string
	for _, op := range must(n.ListOperations(n.t.Context(), req))(n.t).GetOperations() {
		ids = append(ids, op.GetKey().GetId())
	}
	return strings.Join(ids, " ")
}

func TestObservedDoubtWaitsForNobodyAndAgesOut(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db, observeHook)
		n.complete(report(n.claimed("observed"), pb.Outcome_OUTCOME_UNCERTAIN))
		metrics, log := n.signals()
		holdsLines(t, metrics, `retryledger_uncertain_operations{step="shop/hook"} 0`, `retryledger_uncertain_oldest_age_seconds{step="shop/hook"} 0`)
		equal(t, "warnings", log, "")

		enforce := &pb.RegisterStepsRequest{Author: "test", Proposals: []*pb.Proposal{{Agreement: agreement(hook, "*", "payments")}}}
		must(n.RegisterSteps(t.Context(), enforce))(t)
		enforced := claimRequest("enforced")
		enforced.Revision = 2
		n.claim(enforced, pb.Decision_DECISION_GRANTED)
		n.after(time.Hour)
		metrics, _ = n.signals()
		holdsLines(t, metrics, `retryledger_uncertain_operations{step="shop/hook"} 1`)
		uncertain := []pb.State{pb.State_STATE_UNCERTAIN}
		equal(t, "the queue's first page", n.listed(&pb.ListOperationsRequest{States: uncertain, SkipObservedDoubt: true, PageSize: 1}), "enforced")
		equal(t, "for verifiers", n.listed(&pb.ListOperationsRequest{Inspectable: true}), "observed enforced")

		n.after(36 * day)
		equal(t, "after keep_log", n.listed(&pb.ListOperationsRequest{States: uncertain}), "enforced")
	})
}

func TestObservedDoubtThatRelease1StoredAgesOutToo(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db, observeHook)
		key := n.claimed("old").GetKey()
		n.after(time.Hour)
		row := must(n.db.Load(t.Context(), []store.Key{ident.Hash(key)}))(t)[0]
		record := must(database.Decode(row))(t)
		old := must(database.Encode(row.Key, record, record, n.s.parts.Catalog.Latest().Current(hook)))(t)
		old.DueAt, old.Findings = time.Time{}, 0
		must(n.db.Commit(t.Context(), []store.Write{old}))(t)
		metrics, _ := n.signals()
		holdsLines(t, metrics, `retryledger_uncertain_operations{step="shop/hook"} 1`)

		n = start(t, db, observeHook)
		n.after(time.Hour)
		metrics, _ = n.signals()
		holdsLines(t, metrics, `retryledger_uncertain_operations{step="shop/hook"} 0`)
		equal(t, "its version", n.stored(key).GetVersion(), row.Version)
		n.after(36 * day)
		equal(t, "after keep_log", n.stored(key), nil)
	})
}
