package server

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/registry"
)

const agreementsJournal = "agreements"

// catalog is every revision of every step, at one position of the journal. It never changes.
type catalog struct {
	// log is in the journal's order, so its length is the position.
	log []*pb.Agreement
	// histories holds a digest of the log up to each position, from 0.
	histories [][sha256.Size]byte
	// steps holds each step's revisions, oldest first.
	steps map[string][]*pb.Agreement
	// read is when this server read it, which is after its last revision was stored.
	read time.Time
	// outdated is closed once there is a later catalog.
	outdated chan struct{}
}

func newCatalog() *catalog {
	return &catalog{histories: make([][sha256.Size]byte, 1), steps: map[string][]*pb.Agreement{}, outdated: make(chan struct{})}
}

// current is a step's latest revision, or nil.
func (c *catalog) current(step string) *pb.Agreement {
	return c.revision(step, uint32(len(c.steps[step])))
}

func (c *catalog) revision(step string, revision uint32) *pb.Agreement {
	if revisions := c.steps[step]; revision > 0 && revision <= uint32(len(revisions)) {
		return revisions[revision-1]
	}
	return nil
}

// all is the current revision of every step, by name.
func (c *catalog) all() []*pb.Agreement {
	all := make([]*pb.Agreement, 0, len(c.steps))
	for _, step := range slices.Sorted(maps.Keys(c.steps)) {
		all = append(all, c.current(step))
	}
	return all
}

// agreements is the latest catalog that this server has read.
type agreements struct {
	*journal
	latest atomic.Pointer[catalog]
	lost   lostFollowers
}

func newAgreements(db store.Store) *agreements {
	a := &agreements{}
	a.journal = newJournal(db, agreementsJournal, a.extend)
	a.latest.Store(newCatalog())
	return a
}

func (a *agreements) now() *catalog { return a.latest.Load() }

func (a *agreements) extend(entries []store.Entry, anew bool) error {
	if len(entries) == 0 && !anew {
		return nil
	}
	old, next := a.now(), newCatalog()
	if !anew {
		next.log, next.histories, next.steps = old.log, old.histories, maps.Clone(old.steps)
	}
	for _, entry := range entries {
		next.histories = append(next.histories, sha256.Sum256(slices.Concat(next.histories[len(next.log)][:], entry.Data)))
		revision := &pb.Agreement{}
		if err := proto.Unmarshal(entry.Data, revision); err != nil {
			return err
		}
		if statuses := revision.GetNotAppliedOn(); statuses != nil {
			// Clients of release 1 take this list as it is served.
			statuses.Names = protocol.NotAppliedOn(revision)
		}
		step := revision.GetStep()
		next.log, next.steps[step] = append(next.log, revision), append(next.steps[step], revision)
		if entry.Position != uint64(len(next.log)) || int(revision.GetRevision()) != len(next.steps[step]) {
			return fmt.Errorf("an entry before position %d is missing", entry.Position)
		}
	}
	next.read = time.Now()
	a.latest.Store(next)
	close(old.outdated)
	return nil
}

// of is the revision that an operation began under.
func (a *agreements) of(ctx context.Context, op *pb.Operation) (*pb.Agreement, error) {
	step, revision := op.GetKey().GetStep(), op.GetRevision()
	if found := a.now().revision(step, revision); found != nil {
		return found, nil
	}
	if err := a.refresh(ctx); err != nil {
		return nil, err
	}
	if found := a.now().revision(step, revision); found != nil {
		return found, nil
	}
	return nil, fmt.Errorf("%w: an operation names revision %d of step %q, which is not registered", errDamaged, revision, step)
}

// refreshAgreements is a refresh on a caller's behalf. Its error is public.
func (s *Server) refreshAgreements(ctx context.Context) error {
	if s.unfit.Load() {
		return errUnavailable
	}
	if err := s.agreements.refresh(ctx); err != nil {
		return s.failed(ctx, err)
	}
	return nil
}

// revisions reads a step's revisions afresh. Its error is public.
func (s *Server) revisions(ctx context.Context, step string) ([]*pb.Agreement, error) {
	if err := registry.CheckStep(step); err != nil {
		return nil, badRequest("%v", err)
	}
	if err := s.refreshAgreements(ctx); err != nil {
		return nil, err
	}
	revisions := s.agreements.now().steps[step]
	if len(revisions) == 0 {
		return nil, unknownStep(step)
	}
	return revisions, nil
}

func unknownStep(step string) error {
	return rpcerr.New(pb.Reason_REASON_UNKNOWN_STEP, "step %s is not registered: `retryledger steps` lists those that are, and `retryledger apply` adds one", step)
}
