package integration

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
)

// This test follows examples/grpc/README.md.
func TestGRPCExampleChargesOnce(t *testing.T) {
	t.Parallel()
	file, err := filepath.Abs("../examples/grpc/agreements.yaml")
	harness.Must(t, err)
	ledger := "-ledger=" + harness.Serve(t, harness.SQLite(t), "--agreements="+file).Addr
	payments := harness.Start(t, harness.Program(t, "examples/grpc/payments"), ledger, "-listen="+harness.AnyPort)
	addr := payments.Await(`listening on (\S+)\n`)[1]
	order := func(flags, want string) string {
		t.Helper()
		p := harness.Start(t, harness.Program(t, "examples/grpc/orders"), append(strings.Fields(flags), ledger, "-payments="+addr)...)
		if p.Wait(); !strings.Contains(p.Output(), want) {
			t.Fatalf("orders %s printed %q, want %q", flags, p.Output(), want)
		}
		return p.Output()
	}

	order("-id order-1", order("-id order-1", "paid: charge-"))
	order("-id order-1 -amount 1", "conflict")
	order("-id order-2 -amount 0", "declined")
	if charges := strings.Count(payments.Terminate().Stderr, "charged"); charges != 1 {
		t.Errorf("payments made %d charges, want 1", charges)
	}
}
