package commit

import (
	"context"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

// A commit decides without large results, so that its memory does not depend on them.
// Each caller then reads the one that its answer lacks, once it has room for it.

// resultIn is the place of the stored result in an answer, or nil.
func resultIn(r *pb.BatchResult) **pb.Result {
	if status := r.GetStatus(); status != nil {
		return &status.Result
	}
	for _, answer := range [...]*pb.Answer{
		r.GetRecordAttempt().GetAnswer(), r.GetClaim().GetAnswer(), r.GetRenew().GetAnswer(), r.GetComplete().GetAnswer(),
		r.GetResolve().GetAnswer(), r.GetInspect().GetAnswer(), r.GetAttach().GetAnswer(), r.GetErase().GetAnswer(),
	} {
		if answer != nil {
			return &answer.Result
		}
	}
	return nil
}

// Answer gives a job its answer about op. unread is the length of a result that was not read with op.
func (j *Job) Answer(answer *pb.BatchResult, op *pb.Operation, unread int) {
	j.Result, j.operation, j.unread = answer, op, 0
	switch result := resultIn(answer); {
	case result == nil:
	case *result == database.Unread:
		j.unread = unread
	case len((*result).GetData()) > store.SmallResult:
		// It came with a report in the same commit, and any number of answers may share it.
		j.unread, *result = proto.Size(*result), database.Unread
	}
}

// Unread is the length of the result that the job's answer lacks, or 0.
// Such an answer is for nobody until ReadResults has filled it in.
func (j *Job) Unread() int {
	if j.Err != nil {
		return 0
	}
	return j.unread
}

// ReadResults fills in the jobs' results. One that was dropped meanwhile stays unread, and its job must be run again.
func (c *Committer) ReadResults(ctx context.Context, jobs ...*Job) error {
	if err := c.resultReads.Acquire(ctx, 1); err != nil {
		return err
	}
	defer c.resultReads.Release(1)
	ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	keys := make([]store.Key, len(jobs))
	for i, j := range jobs {
		keys[i] = j.Key
	}
	rows, err := c.db.Load(ctx, keys)
	if err != nil {
		return err
	}
	records := make(map[store.Key]ledger.Record, len(rows))
	for _, row := range rows {
		if records[row.Key], err = database.Decode(row); err != nil {
			return err
		}
	}
	for _, j := range jobs {
		// The ID may also have been purged and used again.
		if r := records[j.Key]; r.Result != nil && sameOutcome(r.Operation, j.operation) {
			*resultIn(j.Result), j.unread = r.Result, 0
		}
	}
	return nil
}

func sameOutcome(a, b *pb.Operation) bool {
	return a.GetState() == b.GetState() && proto.Equal(a.GetCreatedAt(), b.GetCreatedAt()) && proto.Equal(a.GetStateSince(), b.GetStateSince())
}
