package pgtx_test

import (
	"testing"

	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk/sdktest"
)

// The example has no output for go test to check, because it needs a database.
// The package's other tests are in internal/client/receipt, where they run on sqltx too.
func TestExampleBooksOnce(t *testing.T) {
	dsn := pgtest.DSN(t)
	pgtest.Exec(t, dsn, `CREATE TABLE bookings (n int)`)
	t.Setenv("DATABASE_URL", dsn)
	t.Setenv("RETRYLEDGER_SERVER", sdktest.New(t, `{workflow: shop, steps: {book: {sender: "*", receiver: payments, function: true}}}`).Addr())
	Example()
	pgtest.Exec(t, dsn, `DO 'BEGIN ASSERT (SELECT count(*) FROM bookings) = 1; END'`)
}
