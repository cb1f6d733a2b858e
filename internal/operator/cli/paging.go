package cli

import (
	"context"
	"iter"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// paged yields the items of every page in turn, and ends after an error.
func paged[T any](read func(token string) (items []*T, next string, err error)) iter.Seq2[*T, error] {
	return func(yield func(*T, error) bool) {
		for token := ""; ; {
			items, next, err := read(token)
			if err != nil {
				yield(nil, err)
				return
			}
			for _, item := range items {
				if !yield(item, nil) {
					return
				}
			}
			if token = next; token == "" {
				return
			}
		}
	}
}

func collect[T any](items iter.Seq2[*T, error]) ([]*T, error) {
	var all []*T
	for item, err := range items {
		if err != nil {
			return nil, err
		}
		all = append(all, item)
	}
	return all, nil
}

// operations yields every operation that matches, holding one page at a time.
func (c *client) operations(ctx context.Context, filter *pb.ListOperationsRequest) operationSeq {
	return paged(func(token string) ([]*pb.Operation, string, error) {
		req := proto.CloneOf(filter)
		req.PageToken = token
		resp, err := c.ledger.ListOperations(ctx, req)
		return resp.GetOperations(), resp.GetNextPageToken(), err
	})
}

// steps reads the current revision of each step of a workflow, or of all for "".
func (c *client) steps(ctx context.Context, workflow string) ([]*pb.Agreement, error) {
	return collect(paged(func(token string) ([]*pb.Agreement, string, error) {
		resp, err := c.registry.ListSteps(ctx, &pb.ListStepsRequest{Workflow: workflow, PageToken: token})
		return resp.GetAgreements(), resp.GetNextPageToken(), err
	}))
}

// agreement reads one revision of a step, or the current one for 0.
func (c *client) agreement(ctx context.Context, step string, revision uint32) (*pb.Agreement, error) {
	resp, err := c.registry.GetStep(ctx, &pb.GetStepRequest{Step: step, Revision: revision})
	return resp.GetAgreement(), err
}

// now reads the store's time, which is the one that ages and deadlines count on.
func (c *client) now(ctx context.Context, step string) (time.Time, error) {
	resp, err := c.ledger.ListOperations(ctx, &pb.ListOperationsRequest{Step: step, PageSize: 1})
	return resp.GetNow().AsTime(), err
}

type operationSeq = iter.Seq2[*pb.Operation, error]
