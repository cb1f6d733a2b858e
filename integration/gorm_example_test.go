package integration

import (
	"path/filepath"
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/stack"
)

func TestGormExampleBooksAndConfirmsOnce(t *testing.T) {
	t.Parallel()
	dsn, binary := stack.MariaDB.DSN(t), harness.ModuleProgram(t, "examples/gorm")
	agreements, err := filepath.Abs("../examples/gorm/agreements.yaml")
	harness.Must(t, err)
	ledger := harness.Serve(t, harness.SQLite(t), "--agreements="+agreements)
	if got := harness.Start(t, binary, "-ledger="+ledger.Addr, "-db="+dsn).Wait(); got.Stdout != "booking 1\nbooking 1\nconfirmed booking 1\n" {
		t.Errorf("the example ended as %+v", got)
	}
	admin := stack.MariaDB.Admin(t, dsn)
	if bookings, left := admin.Count("bookings"), admin.Count("retryledger_outbox"); bookings != 1 || left != 0 {
		t.Errorf("%d bookings and %d messages left, want 1 and 0", bookings, left)
	}
}
