package guard

import (
	"cmp"
	"context"
	"iter"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// keyOf checks the name that an application gives of an operation.
func (g *Guard) keyOf(ctx context.Context, step, id string, scope *string) (key *pb.OperationKey, err error) {
	if err := ident.CheckID(id); err != nil {
		return nil, Refusal(pb.Reason_REASON_BAD_ID, "%v", err).Err()
	}
	if err := ident.CheckStep(step); err != nil {
		return nil, Refusal(pb.Reason_REASON_BAD_REQUEST, "%v", err).Err()
	}
	key = &pb.OperationKey{Step: step, Id: id}
	key.Scope, err = g.Scope(ctx, scope)
	return key, err
}

// Status reads an operation. The function that it returns gives the stored reply.
func (g *Guard) Status(ctx context.Context, step, id string, scope *string) (*pb.Operation, func() (*pb.Reply, error), error) {
	key, err := g.keyOf(ctx, step, id, scope)
	if err != nil {
		return nil, nil, err
	}
	result, err := g.status(ctx, &pb.StatusRequest{Key: key, WithResult: true})
	if err != nil {
		return nil, nil, failure(key, err).Err()
	}
	op := result.GetOperation()
	return op, func() (*pb.Reply, error) {
		reply, err := g.decode(key, op.GetBody(), result.GetResult())
		if err != nil {
			c := failure(key, err)
			c.Outcome = OutcomeOfRecord(op)
			return nil, c.Err()
		}
		return reply, nil
	}, nil
}

func (g *Guard) status(ctx context.Context, req *pb.StatusRequest) (*pb.StatusResponse, error) {
	req.Service, req.ReadsSuccessor = g.Service(), true
	result, err := g.link.DoBy(ctx, ledgerDeadline(ctx), &pb.BatchItem{Request: &pb.BatchItem_Status{Status: req}})
	return result.GetStatus(), err
}

// Erased reads a page of the step's erased operations. next is empty after the last page.
func (g *Guard) Erased(ctx context.Context, step, page string) (keys []*pb.OperationKey, next string, err error) {
	ctx, cancel := context.WithTimeout(ctx, link.MaxWait)
	defer cancel()
	resp, err := g.link.Ledger.ListOperations(ctx, &pb.ListOperationsRequest{
		Service: g.Service(), Step: step, Erased: true, PageSize: 1000, PageToken: page,
	})
	if err != nil {
		return nil, "", failure(nil, err).Err()
	}
	for _, op := range resp.GetOperations() {
		// A server that does not know the filter lists them all.
		if op.GetErasure() != nil {
			keys = append(keys, op.GetKey())
		}
	}
	return keys, resp.GetNextPageToken(), nil
}

// Settlements follows a step's feed from a position, through outages of the
// ledger, and from its start again after a restore. It ends with one error: the
// context's, or one that waiting cannot cure.
func (g *Guard) Settlements(ctx context.Context, step string, after uint64) iter.Seq2[*pb.Settlement, error] {
	return func(yield func(*pb.Settlement, error) bool) {
		// The first read does not wait, so that the reader soon has its position's digest.
		req := &pb.ListSettlementsRequest{Service: g.Service(), Step: step, After: after, ReadsSuccessor: true}
		for {
			call, cancel := context.WithTimeout(ctx, link.MaxWait+claimWait)
			page, err := g.link.Ledger.ListSettlements(call, req)
			cancel()
			if err != nil {
				if link.Transient(err) && link.Pause(ctx) {
					continue
				}
				yield(nil, cmp.Or(ctx.Err(), failure(nil, err).Err()))
				return
			}
			if page.GetRestarted() {
				g.config.Logger.Warn("the ledger was restored, so its settlements are read from the start", "step", step, "position", req.After)
				req.After = 0
			}
			req.AfterDigest, req.Wait = page.GetLastDigest(), durationpb.New(link.MaxWait)
			for _, s := range page.GetSettlements() {
				if req.After = s.GetPosition(); !yield(s, nil) {
					return
				}
			}
		}
	}
}
