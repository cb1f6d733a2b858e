package faultrun

import (
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/faultrun/internal/history"
	"github.com/retryledger/retryledger/integration/faultrun/internal/workload"
	"github.com/retryledger/retryledger/integration/internal/harness"
)

const (
	checkerTimeout = 30 * time.Second
	// shownViolations is how many operations a failure prints whole, for each kind.
	shownViolations = 2
)

// finish stops the traffic, waits until every operation is settled or
// escalated, and completes the history.
func (w *world) finish() {
	t, ledger := w.t, pb.NewLedgerClient(harness.Conn(w.t, w.servers[0].Addr))
	stop := func(members []*member) {
		for _, m := range members {
			if result := m.Terminate(); result.Status != 0 {
				t.Fatalf("a %s ended with status %d", m.role, result.Status)
			}
		}
	}
	stop(w.senders)
	harness.Eventually(t, func() error {
		open, err := list(t.Context(), ledger, pb.State_STATE_PENDING, pb.State_STATE_PROCESSING, pb.State_STATE_UNCERTAIN)
		if i := slices.IndexFunc(open, unfinished); i >= 0 {
			return fmt.Errorf("an operation is neither settled nor escalated: %v", open[i])
		}
		return err
	})
	stop(w.receivers)

	w.readLogs()
	effects, err := w.config.Bank.Effects()
	harness.Must(t, err)
	for _, effect := range effects {
		op := w.history.Of(effect.ID)
		op.Effects = append(op.Effects, effect)
	}
	records, err := list(t.Context(), ledger)
	harness.Must(t, err)
	for _, record := range records {
		w.history.Of(record.GetKey().GetId()).Record = record
	}
}

func unfinished(op *pb.Operation) bool {
	switch op.GetState() {
	case pb.State_STATE_PENDING:
		// With no permits there is nothing to seal.
		return op.GetKey().GetStep() != workload.Open
	case pb.State_STATE_UNCERTAIN:
		return op.GetKey().GetStep() == workload.Verified
	default:
		return true
	}
}

func list(ctx context.Context, ledger pb.LedgerClient, states ...pb.State) ([]*pb.Operation, error) {
	var all []*pb.Operation
	for req := (&pb.ListOperationsRequest{States: states, PageSize: 1000}); ; {
		page, err := ledger.ListOperations(ctx, req, grpc.WaitForReady(true))
		all = append(all, page.GetOperations()...)
		if req.PageToken = page.GetNextPageToken(); req.PageToken == "" {
			return all, err
		}
	}
}

// judge checks every operation, and then the ledger as a whole.
func (w *world) judge(injected map[string]int) *figures {
	f := newFigures(injected, w.unserved)
	for id, op := range w.history {
		f.count(op)
		for _, violation := range op.Check(checkerTimeout) {
			if f.violations[violation]++; f.violations[violation] <= shownViolations {
				w.t.Errorf("%s in %s\ncalls: %+v\neffects: %+v\nacknowledged: %+v\nrecord: %v", violation, id, op.Calls, op.Effects, op.Acks, op.Record)
			}
		}
	}
	w.audit(f)
	return f
}

// tolerable reports whether the faults alone explain what the audit noted on a
// step. The parties keep to their agreements, so nothing else may appear.
func tolerable(step string, kind pb.AuditKind) bool {
	switch kind {
	case pb.AuditKind_AUDIT_KIND_LAPSED_LEASE:
		// A claimant died, was paused or could not reach the ledger.
		return true
	case pb.AuditKind_AUDIT_KIND_UNWITNESSED_END, pb.AuditKind_AUDIT_KIND_LATE_ARRIVAL:
		// The same befell a sender, or its request was held up. Both need a permit.
		return step != workload.Open
	case pb.AuditKind_AUDIT_KIND_REPEATED_EFFECT:
		return step == workload.Repeatable
	default:
		return false
	}
}

func (w *world) audit(f *figures) {
	t := w.t
	result := w.servers[0].Run("audit", "--strict", "--json")
	var report pb.AuditReport
	if err := protojson.Unmarshal([]byte(result.Stdout), &report); err != nil {
		t.Fatalf("audit ended with status %d: %v\n%s", result.Status, err, result.Stderr)
	}
	f.audit = word(report.GetResult(), "AUDIT_RESULT_")
	if result.Status != 0 || len(report.GetSteps()) != len(workload.Steps) || report.GetCounts().GetOperations() != uint64(f.operations) {
		t.Errorf("audit ended with status %d, and saw %d of %d operations", result.Status, report.GetCounts().GetOperations(), f.operations)
	}
	for _, step := range report.GetSteps() {
		for _, entry := range slices.Concat(step.GetRetries().GetBreaches(), step.GetLogs().GetBreaches(), step.GetThread().GetBreaches(), step.GetTolerated()) {
			f.noted[word(entry.GetKind(), "AUDIT_KIND_")] += int(entry.GetOperations())
			if tolerable(step.GetStep(), entry.GetKind()) {
				continue
			}
			var example history.Operation
			if examples := entry.GetExamples(); len(examples) > 0 {
				example = *w.history.Of(examples[0].GetId())
			}
			t.Errorf("audit found on %s: %v\ncalls: %+v\nrecord: %v", step.GetStep(), entry, example.Calls, example.Record)
		}
	}
}
