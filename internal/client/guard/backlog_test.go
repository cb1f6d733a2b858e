package guard

import (
	"bytes"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func reportOf(id string, w worth, resultSize int) report {
	req := &pb.CompleteRequest{Key: &pb.OperationKey{Step: "shop/charge", Id: id}, Outcome: pb.Outcome_OUTCOME_COMPLETED}
	if resultSize > 0 {
		req.Result = &pb.Result{Data: make([]byte, resultSize)}
	}
	return report{item: completeItem(req), worth: w}
}

func TestFullBacklogShedsWhatCostsLeast(t *testing.T) {
	var (
		shed []string
		held int
	)
	const room = 5
	b := newBacklog(room*(reportOverhead+50), func(r report) {
		shed = append(shed, fmt.Sprint(r.worth, " ", r.item.GetComplete().GetKey().GetId()))
	}, func(by int) { held += by })
	withResult := reportOf("d", worthResult, reportOverhead)
	for _, r := range []report{reportOf("a", worthRelease, 0), reportOf("b", worthRelease, 0), reportOf("c", worthNote, 0), withResult} {
		b.add(r)
	}
	for _, id := range []string{"e", "f", "g", "h", "i"} {
		if b.add(reportOf(id, worthOutcome, 0)); held > b.limit {
			t.Errorf("after %s the backlog holds %d bytes of %d", id, held, b.limit)
		}
	}
	if want := []string{"note c", "release b", "release a", "result d", "outcome i"}; !slices.Equal(shed, want) {
		t.Errorf("it shed %q, want %q", shed, want)
	}
	var kept []string
	for taken := b.take(1); len(taken) > 0; taken = b.take(1) {
		req := taken[0].item.GetComplete()
		kept = append(kept, fmt.Sprint(req.GetKey().GetId(), len(req.GetResult().GetData())))
		b.done(taken[0])
	}
	if want := []string{"e0", "f0", "g0", "h0", "d0"}; !slices.Equal(kept, want) || held != 0 {
		t.Errorf("it kept %q and still holds %d bytes, want %q and none", kept, held, want)
	}
	if withResult.item.GetComplete().GetResult() == nil {
		t.Error("it changed a request that may be on its way")
	}
}

func TestWhatIsShedOrAbandonedIsCountedAndLogged(t *testing.T) {
	var log bytes.Buffer
	metrics, err := NewMetrics(prometheus.NewRegistry())
	if err != nil {
		t.Fatal(err)
	}
	g := &Guard{config: Config{Service: "payments", Metrics: metrics, Logger: slog.New(slog.NewTextHandler(&log, nil))}}
	g.backlog = newBacklog(reportOverhead+50, g.shed, func(int) {})
	g.backlog.add(reportOf("a", worthResult, 1000))
	g.backlog.add(reportOf("b", worthOutcome, 0))
	g.abandonBacklog()
	for _, kind := range []string{"result", "outcome"} {
		if n := testutil.ToFloat64(metrics.shed.WithLabelValues("payments", kind)); n != 1 {
			t.Errorf("%v of the kind %s are counted, want 1", n, kind)
		}
	}
	for _, want := range []string{"kind=result", `wait for the ledger" step=shop/charge id=b outcome=completed`, `took a report" step=shop/charge id=a outcome=completed`} {
		if !strings.Contains(log.String(), want) {
			t.Errorf("the log lacks %q:\n%s", want, &log)
		}
	}
}
