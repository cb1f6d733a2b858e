package explain

import (
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func TestDeliveriesAreSpeltOutAndCannotPassForARatio(t *testing.T) {
	got := AuditDeliveries(&pb.StepAudit{ByDeliveries: []uint64{1, 9000, 2, 0, 1, 3}})
	want := "never in 1 operation; once in 9,000 operations; twice in 2 operations; " +
		"4 times in 1 operation; 5 times or more in 3 operations"
	if got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
