// Package catalog keeps the agreements, and the thread in which each workflow discusses them.
package catalog

import (
	"context"
	"crypto/sha256"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/journal"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
	"github.com/retryledger/retryledger/registry"
)

const agreementsJournal = "agreements"

// Catalog is a server's copy of the agreements, and the way to change them and their threads.
type Catalog struct {
	*journal.Copy
	db     *database.DB
	log    *slog.Logger
	limits limits.Set
	latest atomic.Pointer[Snapshot]
}

// New returns a Catalog that is empty until its first Refresh.
func New(db *database.DB, log *slog.Logger, set limits.Set) *Catalog {
	c := &Catalog{db: db, log: log, limits: set}
	c.Copy = journal.New(db, log, agreementsJournal, c.extend)
	c.latest.Store(newSnapshot())
	return c
}

// Latest is the newest snapshot that this server has read.
func (c *Catalog) Latest() *Snapshot { return c.latest.Load() }

func (c *Catalog) extend(entries []store.Entry, anew bool) error {
	old, next := c.Latest(), newSnapshot()
	if !anew {
		next.Log, next.Histories, next.Steps = old.Log, old.Histories, maps.Clone(old.Steps)
	}
	for _, entry := range entries {
		next.Histories = append(next.Histories, sha256.Sum256(slices.Concat(next.Histories[len(next.Log)][:], entry.Data)))
		revision := &pb.Agreement{}
		if err := proto.Unmarshal(entry.Data, revision); err != nil {
			return err
		}
		if statuses := revision.GetNotAppliedOn(); statuses != nil {
			// Clients of release 1 take this list as it is served.
			statuses.Names = protocol.NotAppliedOn(revision)
		}
		step := revision.GetStep()
		next.Log, next.Steps[step] = append(next.Log, revision), append(next.Steps[step], revision)
		if entry.Position != uint64(len(next.Log)) || int(revision.GetRevision()) != len(next.Steps[step]) {
			return fmt.Errorf("an entry before position %d is missing", entry.Position)
		}
	}
	next.readAt = time.Now()
	c.latest.Store(next)
	close(old.Outdated)
	return nil
}

// Of is the revision that an operation began under.
func (c *Catalog) Of(ctx context.Context, op *pb.Operation) (*pb.Agreement, error) {
	step, revision := op.GetKey().GetStep(), op.GetRevision()
	if found := c.Latest().Revision(step, revision); found != nil {
		return found, nil
	}
	if err := c.Refresh(ctx); err != nil {
		return nil, err
	}
	if found := c.Latest().Revision(step, revision); found != nil {
		return found, nil
	}
	return nil, fmt.Errorf("%w: an operation names revision %d of step %q, which is not registered", fault.ErrDamaged, revision, step)
}

// Decode reads a row, and the revision that its operation began under.
func (c *Catalog) Decode(ctx context.Context, row store.Row) (ledger.Record, *pb.Agreement, error) {
	r, err := database.Decode(row)
	if err != nil {
		return r, nil, err
	}
	a, err := c.Of(ctx, r.Operation)
	return r, a, err
}

// Fresh is a snapshot with all that was registered before the call.
func (c *Catalog) Fresh(ctx context.Context) (*Snapshot, error) {
	if err := c.db.Usable(); err != nil {
		return nil, err
	}
	err := c.Refresh(ctx)
	return c.Latest(), err
}

// Revisions reads a step's revisions afresh. The step must be registered.
func (c *Catalog) Revisions(ctx context.Context, step string) ([]*pb.Agreement, error) {
	if err := registry.CheckStep(step); err != nil {
		return nil, fault.BadRequest("%v", err)
	}
	s, err := c.Fresh(ctx)
	if err != nil {
		return nil, err
	}
	return s.Steps[step], s.Require(step)
}
