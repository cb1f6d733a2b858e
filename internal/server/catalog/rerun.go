package catalog

import (
	"context"
	"fmt"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/change"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
)

// revisionSlack covers clocks that differ, and servers that learn of a revision late.
const revisionSlack = time.Minute

// checkReruns notes in each registration how it could run a recorded ID again,
// and unless that is allowed, returns a fault.RerunError.
func (c *Catalog) checkReruns(ctx context.Context, s *Snapshot, registrations []*pb.Registration, allowed bool) error {
	var changed []*pb.Agreement
	byStep := map[string]*pb.Registration{}
	for _, r := range registrations {
		if a := r.GetAgreement(); r.GetChanged() {
			changed, byStep[a.GetStep()] = append(changed, a), r
		}
	}
	// No index is by step alone, so on a large ledger only the time limits a search that finds nothing.
	search, cancel := context.WithTimeout(ctx, c.limits.SearchFor)
	defer cancel()
	var refused fault.RerunError
	for _, risk := range change.Risks(s.Steps, changed) {
		evidence := risk.Revisions[0].GetStep() + " has records"
		if risk.OnlyScoped {
			evidence += " with a scope"
		}
		switch found, err := c.hasRecords(search, s, risk); {
		case err != nil && search.Err() != nil && ctx.Err() == nil:
			evidence = fmt.Sprintf("a search of %s could not rule out that %s", c.limits.SearchFor, evidence)
		case err != nil:
			return err
		case !found:
			continue
		}
		risk.Message += "; " + evidence
		refused = append(refused, risk.Problem)
		byStep[risk.Step].RerunRisks = append(byStep[risk.Step].RerunRisks, risk.Message)
	}
	if allowed || len(refused) == 0 {
		return nil
	}
	return refused
}

// hasRecords reports whether any operation is at risk. It looks only at the time when their revisions were current.
func (c *Catalog) hasRecords(ctx context.Context, s *Snapshot, risk change.Risk) (bool, error) {
	first, last := risk.Revisions[0], risk.Revisions[len(risk.Revisions)-1]
	query := store.Query{Step: first.GetStep(), Scoped: risk.OnlyScoped, From: first.GetCreatedAt().AsTime().Add(-revisionSlack), Limit: limits.DefaultPage}
	if next := s.Revision(last.GetStep(), last.GetRevision()+1); next != nil {
		query.Before = next.GetCreatedAt().AsTime().Add(revisionSlack)
	}
	found, err := c.findsUnder(ctx, query, risk.Revisions)
	if found || err != nil || !risk.OnlyScoped {
		return found, err
	}
	query.Scoped, query.Term = false, new(database.SenderScopeTerm(query.Step))
	return c.findsUnder(ctx, query, risk.Revisions)
}

// findsUnder reports whether a query finds an operation that began under one of the revisions.
func (c *Catalog) findsUnder(ctx context.Context, query store.Query, revisions []*pb.Agreement) (bool, error) {
	for {
		rows, err := c.db.List(ctx, query)
		if err != nil {
			return false, err
		}
		for _, row := range rows {
			record, err := database.Decode(row)
			if err != nil {
				return false, err
			}
			if slices.ContainsFunc(revisions, func(a *pb.Agreement) bool { return a.GetRevision() == record.Operation.GetRevision() }) {
				return true, nil
			}
		}
		if !query.Advance(rows) {
			return false, nil
		}
	}
}
