package api

import (
	"context"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/inprocess"
	"github.com/retryledger/retryledger/internal/server/commit"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/memory"
)

// BatchInProcess is [inprocess.Server.Batch]. It waits for a large result only if the client
// is fetching one in its turn. Any other caller would take the wait for an outage.
func (a *API) BatchInProcess(ctx context.Context, req *pb.BatchRequest) (*pb.BatchResponse, error) {
	return a.ledger.batch(ctx, req, len(req.GetItems()) == 1 && inprocess.IsInTurn(ctx))
}

// awaitResult gives a job the large result that its answer lacks, in its turn.
func (s *ledgerService) awaitResult(ctx context.Context, j *commit.Job, item *pb.BatchItem) error {
	if j.Unread() == 0 {
		return nil
	}
	hold, done := s.memory.HoldOf(ctx)
	defer done()
	for j.Unread() > 0 {
		// Over the limit, only a damaged row would wait for ever.
		if err := hold.Await(ctx, memory.Replies, min(j.Unread(), limits.MessageBytes)); err != nil {
			return err
		}
		if err := s.committer.ReadResults(ctx, j); err != nil || j.Unread() == 0 {
			return err
		}
		again := s.committer.Prepare(ctx, nil, item)
		if err := s.committer.Run(ctx, again); err != nil {
			return err
		}
		*j = again[0]
	}
	return nil
}

// offerResults gives a batch's jobs the large results for which there is room at once.
// Waiting for more would hold up the other jobs.
func (s *ledgerService) offerResults(ctx context.Context, jobs []commit.Job, room int) {
	if !slices.ContainsFunc(jobs, func(j commit.Job) bool { return j.Unread() > 0 }) {
		return
	}
	hold, done := s.memory.HoldOf(ctx)
	defer done()
	var offered []*commit.Job
	for i := range jobs {
		if j := &jobs[i]; j.Unread() > 0 && j.Unread() <= room && hold.Try(memory.Replies, j.Unread()) {
			room, offered = room-j.Unread(), append(offered, j)
		}
	}
	if len(offered) == 0 {
		return
	}
	if err := s.committer.ReadResults(ctx, offered...); err != nil {
		for _, j := range offered {
			j.Err = err
		}
	}
}
