package explain

import (
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func TestDeliveriesAreSpeltOutAndCannotPassForARatio(t *testing.T) {
	got := AuditDeliveries(&pb.StepAudit{ByDeliveries: []uint64{1, 9000, 2, 0, 1, 3}})
	want := "1 never delivered; 9,000 delivered once; 2 delivered twice; " +
		"1 delivered 4 times; 3 delivered 5 times or more"
	if got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
