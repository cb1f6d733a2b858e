package guard

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// This file is what a handler's transaction, and its verifier, need of the guard.

// The states of a run's transaction, besides none.
const (
	mayHaveCommitted = iota + 1
	rolledBack
)

// clockSlack covers the servers' disagreement on the store's time.
const clockSlack = 5 * time.Second

// Begin notes that the run's one transaction may commit from now on, so that no
// error of the handler's is certain. It reports false if one may already have.
func (r *Run) Begin() bool { return r.transaction.Swap(mayHaveCommitted) != mayHaveCommitted }

// RolledBack notes that the transaction certainly did not commit.
func (r *Run) RolledBack() { r.transaction.Store(rolledBack) }

// Guard is the Guard that the run is under.
func (r *Run) Guard() *Guard { return r.guard }

type observedKey struct{}

func withObserved(ctx context.Context) context.Context {
	return context.WithValue(ctx, observedKey{}, true)
}

// Unclaimed reports whether ctx belongs to observed work that the ledger has no
// claim for. Such work has no [Run] if its request named no operation.
func Unclaimed(ctx context.Context) bool {
	if run := RunFrom(ctx); run != nil {
		return run.Attempt == 0
	}
	return ctx.Value(observedKey{}) != nil
}

// AgreementOf is the agreement that op began under.
func (g *Guard) AgreementOf(ctx context.Context, op *pb.Operation) (*pb.Agreement, error) {
	step, revision := op.GetKey().GetStep(), op.GetRevision()
	if g.Steps().Revision(step, revision) == nil {
		if err := g.Refresh(ctx); err != nil {
			return nil, err
		}
	}
	if a := g.Steps().Revision(step, revision); a != nil {
		return a, nil
	}
	return nil, fmt.Errorf("revision %d of step %s is not known", revision, step)
}

// Encode makes the result that the ledger would store for a reply, or nil if it would store none.
func (g *Guard) Encode(key *pb.OperationKey, a *pb.Agreement, reply *pb.Reply) *pb.Result {
	result, _ := g.encode(key, a, func() *pb.Reply { return reply })
	return result
}

// Decode reads a result from [Guard.Encode].
func (g *Guard) Decode(key *pb.OperationKey, result *pb.Result) (*pb.Reply, error) {
	return g.config.Keys.Decode(key, result)
}

// StandingChild finds an operation that op's handler started and that has
// applied or still may. It returns nil if there is none.
func (g *Guard) StandingChild(ctx context.Context, op *pb.Operation, a *pb.Agreement) (*pb.OperationKey, error) {
	var lastGrant time.Time
	for _, attempt := range op.GetAttempts() {
		if c := attempt.GetClaim(); c != nil {
			lastGrant = c.GetGrantedAt().AsTime()
		}
	}
	if lastGrant.IsZero() {
		return nil, errors.New("the operation has no claim")
	}
	for _, child := range g.Steps().All() {
		if child.GetSender() != g.Service() {
			continue
		}
		req := &pb.ListOperationsRequest{
			Service:       g.Service(),
			Step:          child.GetStep(),
			Parent:        op.GetKey(),
			States:        []pb.State{pb.State_STATE_PENDING, pb.State_STATE_PROCESSING, pb.State_STATE_COMPLETED, pb.State_STATE_UNCERTAIN},
			CreatedFrom:   timestamppb.New(op.GetCreatedAt().AsTime().Add(-clockSlack)),
			CreatedBefore: timestamppb.New(lastGrant.Add(a.GetRunTimeout().AsDuration() + clockSlack)),
			PageSize:      1000,
		}
		for more := true; more; more = req.PageToken != "" {
			page, err := g.link.Ledger.ListOperations(ctx, req)
			if err != nil {
				return nil, err
			}
			if found := page.GetOperations(); len(found) > 0 {
				return found[0].GetKey(), nil
			}
			req.PageToken = page.GetNextPageToken()
		}
	}
	return nil, nil
}
