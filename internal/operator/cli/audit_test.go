package cli

import (
	"testing"
	"time"

	"google.golang.org/grpc"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/duration"
)

func TestAuditGoesFromEmptyToCleanToBreachedToPurged(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.pass(time.Second)
	f.run("audit").want(exitOK, "Empty: the period holds no operation").without("lean")
	f.run("audit", "--strict").want(exitFindings)

	paid := chargeKey("paid")
	f.report(paid, f.begin(paid), pb.Outcome_OUTCOME_COMPLETED)
	f.begin(chargeKey("stuck"))
	f.pass(15 * time.Second)
	f.pass(time.Hour)
	f.run("audit").want(exitOK, "shop/charge: clean (owner: orders)", "0 recovered against 1 unresolved", "Deliveries per operation: 1.000 (2 delivered once)",
		"Oldest uncertain: for 1h.", "lapsed_lease in 1 operation", "shop/order: empty", "Clean: no breach in 2 operations. With no operation: 2 steps.")
	f.run("audit", "--strict").want(exitFindings)
	f.run("audit", "--strict", "--step", "shop/charge", "--from", "2026-03-01", "--to", "2026-03-01").want(exitOK, "Clean")

	f.ask(&pb.RecordAttemptRequest{Key: chargeKey("it's; $(odd)"), Service: "gateway"})
	f.pass(time.Second)
	f.run("audit").want(exitFindings, "BREACHED No overlapping retries passive_retry in 1 operation: gateway retried", `ops show shop/charge 'it'\''s; $(odd)' --server`)
	f.run("audit", "--json").want(exitFindings, `"result": "AUDIT_RESULT_BREACHED"`, `"layer": "gateway"`, `"start": "2026-03-01T00:00:00Z"`)

	f.pass(40 * duration.Day)
	f.run("audit", "--since", "60d").want(exitOK, "Partly purged: operations that began before 2026-03-06", "Partial:").without("lean")
	f.run("audit").want(exitOK, "Still unresolved from before the period: 1", "Empty:")
}

func TestAuditListsASuspectApartFromBreaches(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.begin(chargeKey("stuck"))
	f.pass(time.Minute)
	again := chargeKey("again")
	f.report(again, f.begin(again), pb.Outcome_OUTCOME_COMPLETED)
	f.pass(time.Second)
	f.run("audit").want(exitOK, "Suspects: 1 operation", `"again" may repeat "stuck"`, "Partial:").without("Clean")
	f.run("audit", "--json", "--strict", "--step", "shop/charge").want(exitFindings, `"suspects"`, `"earlier"`, `"id": "again"`)
}

func TestAuditRefusesAnUnclearPeriod(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for want, flags := range map[string][]string{
		"not both":           {"--since", "7d", "--from", "2026-03-01"},
		"has no unit":        {"--since", "30"},
		"is not a duration":  {"--since", ""},
		"above zero":         {"--since", "0d"},
		"--to needs --from":  {"--to", "2026-03-01"},
		"is not before":      {"--from", "2026-03-02", "--to", "2026-03-01"},
		"takes a date":       {"--from", "01/02/2026"},
		"with its zone such": {"--from", "2026-03-01T06:00:00"},
		"workflow/name":      {"--step", ""},
	} {
		f.run(append([]string{"audit"}, flags...)...).want(exitWrongCall, want)
	}
	f.run("audit", "--step", "shop/chrage").want(exitFailure, "is not registered")
}

// stallingAuditor sends some progress, and then nothing more.
type stallingAuditor struct{ pb.UnimplementedAuditorServer }

func (stallingAuditor) Audit(req *pb.AuditRequest, stream pb.Auditor_AuditServer) error {
	if req.GetStep() != "" {
		return stream.Send(&pb.AuditResponse{Content: &pb.AuditResponse_Progress{Progress: &pb.AuditProgress{Operations: 1200}}})
	}
	<-stream.Context().Done()
	return nil
}

func TestAuditWithoutAReportFailsAndKeepsProgressOffStandardOutput(t *testing.T) {
	t.Parallel()
	listener, rpc := loopbackListener(t), grpc.NewServer()
	pb.RegisterAuditorServer(rpc, stallingAuditor{})
	go func() { _ = rpc.Serve(listener) }() // it ends with Stop
	defer rpc.Stop()
	address := listener.Addr().String()
	if p := runLine(t.Context(), t, "", "audit", "--server", address, "--step", "a/b").want(exitFailure, "Read 1,200 operations", "without a report"); p.stdout != "" {
		t.Errorf("standard output has %q", p.stdout)
	}
	runLine(t.Context(), t, "", "audit", "--server", address, "--timeout", "50ms").want(exitFailure, "did not answer within 50ms")
}

func TestEveryKindOfAuditEntryHasItsOwnWords(t *testing.T) {
	said := map[string]bool{}
	for number := range pb.AuditKind_name {
		said[explain.AuditEntry(&pb.AuditEntry{Kind: pb.AuditKind(number)})] = true
	}
	if len(said) != len(pb.AuditKind_name) {
		t.Errorf("%d kinds have %d sentences", len(pb.AuditKind_name), len(said))
	}
}
