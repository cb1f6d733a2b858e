package server

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
)

func (n *node) auditReport(req *pb.AuditRequest) (*pb.AuditReport, error) {
	stream, err := pb.NewAuditorClient(n.conn).Audit(n.t.Context(), req)
	for progressed := false; err == nil; progressed = true {
		var resp *pb.AuditResponse
		if resp, err = stream.Recv(); resp.GetReport() != nil {
			equal(n.t, "progress before the report", progressed, true)
			return resp.GetReport(), nil
		}
	}
	return nil, err
}

func TestAuditReadsExactlyItsPeriodAndStep(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		n.freeze()
		n.claimed("before, and never finished")
		n.after(time.Hour)
		from := n.db.Now().Truncate(time.Microsecond)
		// More than a page, all of one instant.
		var items []*pb.BatchItem
		for i := range limits.FirstAuditPage + 5 {
			claim := claimRequest(fmt.Sprint("within ", i))
			items = append(items, claimItem(claim), completeItem(success(claim, "ok")))
		}
		n.batch(items...)
		must(n.RecordAttempt(t.Context(), sendRequest("another step")))(t)
		n.after(time.Hour)
		n.claimed("at the end")
		n.after(time.Hour)

		req := &pb.AuditRequest{Start: &pb.AuditRequest_From{From: timestamppb.New(from)}, To: timestamppb.New(from.Add(time.Hour))}
		equal(t, "all steps", must(n.auditReport(req))(t).GetCounts().GetOperations(), limits.FirstAuditPage+6)
		req.Step = hook
		report := must(n.auditReport(req))(t)
		step := report.GetSteps()[0]
		equal(t, "one step", fmt.Sprint(len(report.GetSteps()), step.GetCounts().GetOperations(), step.GetEarlierUnresolved()), fmt.Sprint(1, limits.FirstAuditPage+5, 1))
		equal(t, "oldest", step.GetOldestUncertain().GetId(), "before, and never finished")

		req.Start, req.To = &pb.AuditRequest_From{From: timestamppb.New(time.Time{})}, timestamppb.New(from.AddDate(1, 0, 0))
		report = must(n.auditReport(req))(t)
		equal(t, "from the year 1", fmt.Sprint(report.GetCounts().GetOperations(), report.GetSteps()[0].GetEarlierUnresolved()), fmt.Sprint(limits.FirstAuditPage+7, 0))
		equal(t, "an end in the future", report.GetTo().AsTime().Sub(from), 2*time.Hour)
	})
}

func TestAuditReportsAnUnreadableRowAndReadsOn(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	junk := store.Row{Key: store.Key{0xab}, Version: 1, CreatedAt: n.db.Now().Add(-time.Minute), Record: []byte("junk")}
	must(n.db.Commit(t.Context(), []store.Write{{Row: junk, Step: charge}}))(t)
	n.complete(success(n.claimed("a"), "ok"))
	report := must(n.auditReport(&pb.AuditRequest{}))(t)
	equal(t, "report", fmt.Sprint(report.GetResult(), report.GetUnreadableRows(), report.GetCounts().GetOperations()), "AUDIT_RESULT_BREACHED 1 1")
	equal(t, "the key is logged", strings.Contains(n.log.String(), "key=ab00"), true)
}

func TestAuditReportsARowThatHoldsAnotherOperation(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	claim := n.claimed("a")
	n.complete(success(claim, "ok"))
	op := n.stored(claim.GetKey())
	stray := store.Row{Key: store.Key{0xab}, Version: op.GetVersion(), CreatedAt: op.GetCreatedAt().AsTime(), Record: must(proto.Marshal(op))(t)}
	must(n.db.Commit(t.Context(), []store.Write{{Row: stray, Step: hook}}))(t)

	breaches := must(n.auditReport(&pb.AuditRequest{Step: hook}))(t).GetSteps()[0].GetLogs().GetBreaches()
	equal(t, "breaches", len(breaches), 1)
	equal(t, "the breach", fmt.Sprint(breaches[0].GetKind(), breaches[0].GetOperations()), "AUDIT_KIND_ID_MISMATCH 1")
}

func TestBadAuditRequestsAreRefused(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	for _, req := range []*pb.AuditRequest{
		{Start: &pb.AuditRequest_Since{Since: durationpb.New(-time.Hour)}},
		{Start: &pb.AuditRequest_From{From: timestamppb.New(n.db.Now().Add(time.Hour))}},
		{Start: &pb.AuditRequest_From{From: &timestamppb.Timestamp{Nanos: -1}}},
		{To: &timestamppb.Timestamp{Seconds: 1 << 60}},
		{Step: "charge"},
	} {
		refused(t, errOf(n.auditReport(req)), pb.Reason_REASON_BAD_REQUEST)
	}
	refused(t, errOf(n.auditReport(&pb.AuditRequest{Step: "shop/typo"})), pb.Reason_REASON_UNKNOWN_STEP)
}

func TestAuditsAreFewAndEndWithoutAReportWhenCutShort(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	n.db.journalsDown.Store(true)
	refused(t, errOf(n.auditReport(&pb.AuditRequest{})), pb.Reason_REASON_LEDGER_UNAVAILABLE)
	n.db.journalsDown.Store(false)

	n.db.listsStall.Store(true)
	// An audit that is under way sends its progress first.
	begin := func(ctx context.Context) (pb.Auditor_AuditClient, error) {
		stream := must(pb.NewAuditorClient(n.conn).Audit(ctx, &pb.AuditRequest{}))(t)
		return stream, errOf(stream.Recv())
	}
	ctx, cancel := context.WithCancel(t.Context())
	must(begin(ctx))(t)
	stopped := must(begin(t.Context()))(t)
	refused(t, errOf(begin(t.Context())), pb.Reason_REASON_OVERLOADED)

	cancel()
	eventually(t, "the one that was left ends", func() bool { return errOf(begin(t.Context())) == nil })
	n.stop()
	resp, err := stopped.Recv()
	for resp.GetProgress() != nil {
		resp, err = stopped.Recv()
	}
	refused(t, err, pb.Reason_REASON_LEDGER_UNAVAILABLE)
}
