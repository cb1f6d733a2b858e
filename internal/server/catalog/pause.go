package catalog

import (
	"context"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// SetPaused pauses or resumes a step, and returns once every server acts on that.
func (c *Catalog) SetPaused(ctx context.Context, step, author string, paused bool) (*pb.Registration, error) {
	if _, err := c.Revisions(ctx, step); err != nil {
		return nil, err
	}
	registrations, err := c.Publish(ctx, Options{Author: author, setsPause: true}, func(s *Snapshot) ([]*pb.Agreement, error) {
		a := proto.CloneOf(s.Current(step))
		switch {
		case paused && a.GetUnguarded():
			return nil, rpcerr.New(pb.Reason_REASON_WRONG_STATE, "step %s is unguarded, so its calls do not ask the ledger and a pause would stop none", step)
		case paused && protocol.Observed(a):
			return nil, rpcerr.New(pb.Reason_REASON_WRONG_STATE, "step %s is only observed, so a pause would stop none of its calls: enforce it first", step)
		}
		a.Paused = paused
		return []*pb.Agreement{a}, nil
	})
	if err != nil {
		return nil, err
	}
	return registrations[0], nil
}
