package server

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/store"
)

// chain gives an operation two generations of successors, and returns the three keys, oldest first.
func (n *node) chain(id string) []*pb.OperationKey {
	n.t.Helper()
	keys := []*pb.OperationKey{keyOf(charge, id)}
	for range 2 {
		supersede := sendRequest(id)
		supersede.Intent = pb.Intent_INTENT_SUPERSEDE
		for range 10 {
			supersede.Round = must(n.RecordAttempt(n.t.Context(), sendRequest(id)))(n.t).GetAnswer().GetRound()
			n.after(6 * time.Hour)
		}
		id = must(n.RecordAttempt(n.t.Context(), supersede))(n.t).GetAnswer().GetSuccessor()
		keys = append(keys, keyOf(charge, id))
	}
	return keys
}

func TestRepeatedVerdictCompletesTheSuccessorsThatAFailedOneLeft(t *testing.T) {
	for _, lost := range []int{1, 2} {
		t.Run(fmt.Sprint("successor ", lost), func(t *testing.T) {
			onBothStores(t, func(t *testing.T, db string) {
				n := start(t, db)
				keys := n.chain("order-1")
				rule := func() error {
					return errOf(n.Resolve(t.Context(), &pb.ResolveRequest{
						Key: keys[0], Token: token(), Kind: pb.VerdictKind_VERDICT_KIND_COMPLETED, Force: true,
						ExaminedVersion: n.operation(keys[0]).GetVersion(), By: "oncall", Why: "on the statement",
					}))
				}
				n.db.onCommit(func(writes []store.Write, commit func() ([]bool, error)) ([]bool, error) {
					if slices.ContainsFunc(writes, func(w store.Write) bool { return w.Key == ident.Hash(keys[lost]) }) {
						return nil, errors.New("disk full")
					}
					return commit()
				})
				if rule() == nil {
					t.Fatal("the verdict was acknowledged while a successor could still run")
				}
				equal(t, "the state before the lost write", n.operation(keys[lost-1]).GetState(), pb.State_STATE_COMPLETED)

				n.db.onCommit(nil)
				if err := rule(); err != nil {
					t.Fatal(err)
				}
				last := must(n.RecordAttempt(t.Context(), sendRequest(keys[2].GetId())))(t).GetAnswer()
				equal(t, "the last successor", last.GetState(), pb.State_STATE_COMPLETED)
				equal(t, "its permit", last.GetPermit(), "")
			})
		})
	}
}
