package catalog

import (
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/change"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/registry"
)

// seedAuthor is the author of the revisions that a server is started with.
const seedAuthor = "serve"

// Seed registers the agreements whose steps are missing, but none that could run a recorded ID again.
func (c *Catalog) Seed(ctx context.Context, given []*pb.Agreement) error {
	if len(given) == 0 {
		return nil
	}
	given, err := Normalize(given)
	if err != nil {
		return err
	}
	missing := func(s *Snapshot) ([]*pb.Agreement, error) {
		return slices.DeleteFunc(slices.Clone(given), func(a *pb.Agreement) bool { return s.Current(a.GetStep()) != nil }), nil
	}
	for {
		_, err := c.register(ctx, Options{Author: seedAuthor}, missing)
		if err == nil {
			break
		}
		refused, ok := errors.AsType[fault.RerunError](err)
		if !ok {
			return err
		}
		for _, p := range refused {
			c.log.Warn("the step is skipped, as it could run a recorded ID again; `retryledger apply --allow-rerun` registers it", "step", p.Step, "why", p.Message)
			given = slices.DeleteFunc(given, func(a *pb.Agreement) bool { return a.GetStep() == p.Step })
		}
	}
	for _, a := range given {
		current := c.Latest().Current(a.GetStep())
		if a.Paused = current.GetPaused(); len(registry.Diff(current, a)) > 0 {
			c.log.Warn("the step is registered with other rules, which stand until `retryledger apply` changes them",
				"step", a.GetStep(), "revision", current.GetRevision())
		}
	}
	return nil
}

// Normalize fills in the agreements, or returns the problems of all of them.
func Normalize(given []*pb.Agreement) ([]*pb.Agreement, error) {
	var problems registry.Problems
	normal := make([]*pb.Agreement, len(given))
	seen := map[string]bool{}
	for i, a := range given {
		var err error
		normal[i], err = registry.Normalize(a)
		if found, ok := errors.AsType[registry.Problems](err); ok {
			problems = append(problems, found...)
		} else if err != nil {
			return nil, err
		} else if seen[a.GetStep()] {
			problems = append(problems, registry.Problem{Step: a.GetStep(), Field: "step", Message: "the step is given twice"})
		}
		seen[a.GetStep()] = true
	}
	if len(problems) > 0 {
		return nil, problems
	}
	return normal, nil
}

// Options say who registers, and how.
type Options struct {
	Author             string
	DryRun, AllowRerun bool
	// setsPause takes paused from the proposals. Otherwise each step keeps its own.
	setsPause bool
}

// register stores a revision for each agreement from propose that differs from
// its step's current one. If another writer gets in first, it starts again.
func (c *Catalog) register(ctx context.Context, opts Options, propose func(*Snapshot) ([]*pb.Agreement, error)) ([]*pb.Registration, error) {
	if err := ident.CheckText("author", opts.Author); err != nil {
		return nil, fault.BadRequest("%v", err)
	}
	for {
		if err := c.Refresh(ctx); err != nil {
			return nil, err
		}
		s := c.Latest()
		proposed, err := propose(s)
		if err != nil {
			return nil, err
		}
		registrations, err := revise(s, proposed, opts, timestamppb.New(c.db.Now()))
		if err == nil {
			err = c.checkReruns(ctx, s, registrations, opts.AllowRerun)
		}
		if err != nil || opts.DryRun || !slices.ContainsFunc(registrations, (*pb.Registration).GetChanged) {
			return registrations, err
		}
		err = c.Write(ctx, func(ctx context.Context) error { return c.appendRevisions(ctx, uint64(len(s.Log)), registrations) })
		if !errors.Is(err, store.ErrTaken) {
			return registrations, err
		}
	}
}

// Publish registers what propose returns. It returns once the other servers and their
// clients have had the time to learn of the result.
func (c *Catalog) Publish(ctx context.Context, opts Options, propose func(*Snapshot) ([]*pb.Agreement, error)) ([]*pb.Registration, error) {
	registrations, err := c.register(ctx, opts, propose)
	if err != nil {
		return nil, err
	}
	// With nothing to change, somebody else may have stored the same a moment ago.
	stored := c.Latest().readAt
	if slices.ContainsFunc(registrations, (*pb.Registration).GetChanged) {
		if opts.DryRun {
			return registrations, nil
		}
		stored = time.Now()
	}
	for _, r := range registrations {
		for _, risk := range r.GetRerunRisks() {
			c.log.Warn("a change was allowed to run recorded IDs again", "step", r.GetAgreement().GetStep(), "author", opts.Author, "why", risk)
		}
	}
	select {
	case <-time.After(time.Until(stored.Add(c.limits.SpreadFor))):
		return registrations, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// revise numbers the proposals that change something, and checks them against the other steps.
func revise(s *Snapshot, proposed []*pb.Agreement, opts Options, now *timestamppb.Timestamp) ([]*pb.Registration, error) {
	registrations := make([]*pb.Registration, len(proposed))
	var changed []*pb.Agreement
	var problems registry.Problems
	replaced := map[string]bool{}
	for i, a := range proposed {
		previous := s.Current(a.GetStep())
		registrations[i] = &pb.Registration{Agreement: previous, Previous: previous}
		if a = proto.CloneOf(a); !opts.setsPause {
			a.Paused = previous.GetPaused()
		}
		if previous != nil && len(registry.Diff(previous, a)) == 0 {
			continue
		}
		problems = append(problems, change.Check(previous, a)...)
		a.Revision, a.Author, a.CreatedAt = previous.GetRevision()+1, opts.Author, now
		registrations[i].Agreement, registrations[i].Changed = a, true
		changed, replaced[a.GetStep()] = append(changed, a), true
	}
	if len(problems) > 0 {
		return nil, problems
	}
	kept := slices.DeleteFunc(s.All(), func(a *pb.Agreement) bool { return replaced[a.GetStep()] })
	return registrations, registry.Conflicts(append(kept, changed...))
}

// appendRevisions appends the new revisions after a position, together with the
// post of each, so that neither can exist without the other.
func (c *Catalog) appendRevisions(ctx context.Context, position uint64, registrations []*pb.Registration) error {
	var entries []store.Entry
	heads := map[string]*pb.Post{}
	for _, r := range registrations {
		if !r.GetChanged() {
			continue
		}
		workflow := registry.Workflow(r.GetAgreement().GetStep())
		if heads[workflow] == nil {
			head, err := c.lastPost(ctx, workflow)
			if err != nil {
				return err
			}
			heads[workflow] = head
		}
		heads[workflow] = registry.RevisionPost(heads[workflow], r.GetPrevious(), r.GetAgreement())
		entry, err := postEntry(heads[workflow])
		if err != nil {
			return err
		}
		data, err := proto.Marshal(r.GetAgreement())
		if err != nil {
			return err
		}
		position++
		entries = append(entries, store.Entry{Journal: agreementsJournal, Position: position, Data: data}, entry)
	}
	return c.db.Append(ctx, entries)
}
