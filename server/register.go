package server

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/change"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/registry"
)

// seedAuthor is the author of the revisions that come from Config.Agreements.
const seedAuthor = "serve"

// maxProblemBytes keeps a refusal within the 8 KiB that many clients allow for metadata.
const maxProblemBytes = 2000

// seed registers the agreements whose steps are missing, but none that could run a recorded ID again.
func (s *Server) seed(ctx context.Context, given []*pb.Agreement) error {
	if len(given) == 0 {
		return nil
	}
	given, err := normalize(given)
	if err != nil {
		return err
	}
	missing := func(c *catalog) ([]*pb.Agreement, error) {
		return slices.DeleteFunc(slices.Clone(given), func(a *pb.Agreement) bool { return c.current(a.GetStep()) != nil }), nil
	}
	for {
		_, err := s.register(ctx, registerOptions{author: seedAuthor}, missing)
		if err == nil {
			break
		}
		refused, ok := errors.AsType[rerunError](err)
		if !ok {
			return err
		}
		for _, p := range refused {
			s.log.Warn("the step is skipped, as it could run a recorded ID again; `retryledger apply --allow-rerun` registers it", "step", p.Step, "why", p.Message)
			given = slices.DeleteFunc(given, func(a *pb.Agreement) bool { return a.GetStep() == p.Step })
		}
	}
	for _, a := range given {
		if current := s.agreements.now().current(a.GetStep()); len(registry.Diff(current, a)) > 0 {
			s.log.Warn("the step is registered with other rules, which stand until `retryledger apply` changes them",
				"step", a.GetStep(), "revision", current.GetRevision())
		}
	}
	return nil
}

// normalize fills in the agreements, or returns the problems of all of them.
func normalize(given []*pb.Agreement) ([]*pb.Agreement, error) {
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

type registerOptions struct {
	author             string
	dryRun, allowRerun bool
}

// register stores a revision for each agreement from propose that differs from
// its step's current one. If another writer gets in first, it starts again.
func (s *Server) register(ctx context.Context, opts registerOptions, propose func(*catalog) ([]*pb.Agreement, error)) ([]*pb.Registration, error) {
	if err := ident.CheckText("author", opts.author); err != nil {
		return nil, badRequest("%v", err)
	}
	for {
		if err := s.agreements.refresh(ctx); err != nil {
			return nil, err
		}
		c := s.agreements.now()
		proposed, err := propose(c)
		if err != nil {
			return nil, err
		}
		registrations, err := revise(c, proposed, opts.author, timestamppb.New(s.store.Now()))
		if err == nil {
			err = s.checkReruns(ctx, c, registrations, opts.allowRerun)
		}
		if err != nil || opts.dryRun {
			return registrations, err
		}
		entries, err := registrationEntries(c, registrations)
		if err != nil || len(entries) == 0 {
			return registrations, err
		}
		err = s.write(ctx, s.agreements.journal, func(ctx context.Context) error { return s.appendAnnounced(ctx, entries, registrations) })
		if !errors.Is(err, store.ErrTaken) {
			return registrations, err
		}
	}
}

// publish is register on a caller's behalf. It returns once the other servers and their
// clients have had the time to learn of the result. Its error is public.
func (s *Server) publish(ctx context.Context, opts registerOptions, propose func(*catalog) ([]*pb.Agreement, error)) ([]*pb.Registration, error) {
	registrations, err := s.register(ctx, opts, propose)
	if err != nil {
		return nil, s.failed(ctx, err)
	}
	// With nothing to change, somebody else may have stored the same a moment ago.
	stored := s.agreements.now().read
	if slices.ContainsFunc(registrations, (*pb.Registration).GetChanged) {
		if opts.dryRun {
			return registrations, nil
		}
		stored = time.Now()
	}
	for _, r := range registrations {
		for _, risk := range r.GetRerunRisks() {
			s.log.Warn("a change was allowed to run recorded IDs again", "step", r.GetAgreement().GetStep(), "author", opts.author, "why", risk)
		}
	}
	select {
	case <-time.After(time.Until(stored.Add(s.limits.spreadFor))):
		return registrations, nil
	case <-ctx.Done():
		return nil, gone(ctx)
	}
}

// revise numbers the proposals that change something, and checks them against the other steps.
func revise(c *catalog, proposed []*pb.Agreement, author string, now *timestamppb.Timestamp) ([]*pb.Registration, error) {
	registrations := make([]*pb.Registration, len(proposed))
	var changed []*pb.Agreement
	var problems registry.Problems
	replaced := map[string]bool{}
	for i, a := range proposed {
		previous := c.current(a.GetStep())
		registrations[i] = &pb.Registration{Agreement: previous, Previous: previous}
		if previous != nil && len(registry.Diff(previous, a)) == 0 {
			continue
		}
		problems = append(problems, change.Check(previous, a)...)
		a = proto.CloneOf(a)
		a.Revision, a.Author, a.CreatedAt = previous.GetRevision()+1, author, now
		registrations[i].Agreement, registrations[i].Changed = a, true
		changed, replaced[a.GetStep()] = append(changed, a), true
	}
	if len(problems) > 0 {
		return nil, problems
	}
	kept := slices.DeleteFunc(c.all(), func(a *pb.Agreement) bool { return replaced[a.GetStep()] })
	return registrations, registry.Conflicts(append(kept, changed...))
}

// registrationEntries is all that one registration appends, together or not at all.
func registrationEntries(c *catalog, registrations []*pb.Registration) ([]store.Entry, error) {
	var entries []store.Entry
	position := uint64(len(c.log))
	for _, r := range registrations {
		if !r.GetChanged() {
			continue
		}
		data, err := proto.Marshal(r.GetAgreement())
		if err != nil {
			return nil, err
		}
		position++
		entries = append(entries, store.Entry{Journal: agreementsJournal, Position: position, Data: data})
	}
	return entries, nil
}

// refusal is the status for agreements that are not stored.
func refusal(reason pb.Reason, problems registry.Problems) error {
	detail := &errdetails.BadRequest{}
	shown := 0
	for bytes := 0; shown < len(problems); shown++ {
		p := problems[shown]
		if bytes += len(p.String()); shown > 0 && bytes > maxProblemBytes {
			break
		}
		detail.FieldViolations = append(detail.FieldViolations, &errdetails.BadRequest_FieldViolation{Field: p.Field, Description: p.String()})
	}
	message := problems[:shown].Error()
	if shown < len(problems) {
		message += fmt.Sprintf("\nand %d more", len(problems)-shown)
	}
	st := rpcerr.New(reason, "%s", message).GRPCStatus()
	if detailed, err := st.WithDetails(detail); err == nil {
		st = detailed
	}
	return st.Err()
}
