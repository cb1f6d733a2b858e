package commit

import (
	"context"
	"maps"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

const (
	// screeningPause is how long a job waits for a twin that is ahead, before it looks again.
	screeningPause = 10 * time.Millisecond
	twinsPage      = 64
)

// runScreened is runWithinRatios, with the search for duplicates that some steps ask for.
// The ledger package says why this order of reads and writes is enough.
func (c *Committer) runScreened(ctx context.Context, jobs []Job) error {
	for i := range jobs {
		c.screenObserved(ctx, &jobs[i])
	}
	err := c.runWithinRatios(ctx, jobs)
	for err == nil {
		var (
			screened []*Job
			again    []Job
			waits    bool
		)
		for i := range jobs {
			if j := &jobs[i]; j.Err == nil && ledger.AwaitsScreening(j.Result) {
				if c.screen(ctx, j) {
					screened, again = append(screened, j), append(again, *j)
				} else {
					waits = true
				}
			}
		}
		switch {
		case len(again) > 0:
			if err = c.runWithinRatios(ctx, again); err == nil {
				for i, j := range screened {
					*j = again[i]
				}
			}
		case !waits:
			return nil
		default:
			select {
			case <-time.After(screeningPause):
			case <-ctx.Done():
				err = ctx.Err()
			}
		}
	}
	return err
}

// screenObserved only looks, so that a duplicate is logged. If the search fails, the job goes on without.
func (c *Committer) screenObserved(ctx context.Context, j *Job) {
	if j.Err != nil || j.sweeps() || !j.Command.Opens() {
		return
	}
	if a := c.catalog.Latest().Current(j.Command.Key().GetStep()); a.GetRefuseDuplicates() && protocol.Observed(a) {
		if found, err := c.twins(ctx, j.Command, nil); err == nil {
			j.Command = j.Command.Screened(nil, found.refusing)
		}
	}
}

// screen reports whether a job whose screening is committed can be decided again. It may instead fail the job.
func (c *Committer) screen(ctx context.Context, j *Job) bool {
	found, err := c.formerTwin(ctx, j.operation)
	if err == nil && found.refusing == "" {
		found, err = c.twins(ctx, j.Command, j.operation)
	}
	ready := found.refusing != ""
	if err == nil && !ready && !found.ahead {
		ready, err = c.withdraw(ctx, found.behind)
	}
	if err != nil {
		j.Result, j.Err = nil, err
		return false
	}
	j.Command = j.Command.Screened(j.operation.GetScreening(), found.refusing)
	return ready
}

// twins is what stands between an operation and its start.
type twins struct {
	// refusing is the ID of the twin that it repeats.
	refusing string
	// ahead means that the screening of a twin must be waited for.
	ahead bool
	// behind has the write that withdraws each screening.
	behind map[store.Key]store.Write
}

// formerTwin finds the twin that refused op before, if it still does. One that was answered is in no index.
func (c *Committer) formerTwin(ctx context.Context, op *pb.Operation) (twins, error) {
	if op.GetDuplicateOf() == "" {
		return twins{}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	key := protocol.TwinKey(op)
	read, err := c.db.Operations(ctx, []store.Key{ident.Hash(key)})
	// A record that is gone proves nothing.
	if err != nil || len(read) > 0 && !protocol.MayHaveEffect(read[0]) {
		return twins{}, err
	}
	return twins{refusing: key.Id}, nil
}

// twins searches by each of the command's request hashes, and stops at a twin that refuses it.
func (c *Committer) twins(ctx context.Context, command ledger.Command, own *pb.Operation) (twins, error) {
	ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	found := twins{behind: map[store.Key]store.Write{}}
	for _, hash := range command.RequestHashes() {
		query := store.Query{Term: new(database.RequestTerm(hash)), Descending: true, Limit: twinsPage}
		for more := true; more; {
			rows, err := c.db.List(ctx, query)
			if err != nil {
				return found, err
			}
			for _, row := range rows {
				if err := c.noteTwin(ctx, &found, row, command, own); err != nil || found.refusing != "" {
					return found, err
				}
			}
			more = query.Advance(rows)
		}
	}
	return found, nil
}

// noteTwin adds to found what a row means for the command.
func (c *Committer) noteTwin(ctx context.Context, found *twins, row store.Row, command ledger.Command, own *pb.Operation) error {
	r, a, err := c.catalog.Decode(ctx, row)
	if err != nil {
		return err
	}
	switch now := c.db.Now(); command.StandingOf(r.Operation, a, own, now) {
	case ledger.Unanswered:
		found.refusing = r.Operation.GetKey().GetId()
	case ledger.Ahead:
		found.ahead = true
	case ledger.Behind:
		withdrawn, err := ledger.Withdraw(r, a, now)
		if err == nil {
			found.behind[row.Key], err = database.Encode(row.Key, r, withdrawn, a)
		}
		return err
	}
	return nil
}

// withdraw reports whether every write applied. A record that has changed may have started.
func (c *Committer) withdraw(ctx context.Context, writes map[store.Key]store.Write) (bool, error) {
	if len(writes) == 0 {
		return true, nil
	}
	ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	applied, err := c.db.Commit(ctx, slices.Collect(maps.Values(writes)))
	return !slices.Contains(applied, false), err
}
