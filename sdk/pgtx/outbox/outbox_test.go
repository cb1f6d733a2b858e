package outbox_test

import (
	"testing"

	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// The examples have no output for go test to check, because they need a database.
// The package's other tests are in internal/client/outbox, where they run on sqltx too.
func TestExamplesFinishTheirMessages(t *testing.T) {
	dsn := pgtest.DSN(t)
	t.Setenv("DATABASE_URL", dsn)
	Example()
	ExampleOrderingKey()
	ExampleThen()
	ExampleRelayFor()
	pgtest.Exec(t, dsn, `DO 'BEGIN ASSERT NOT EXISTS (SELECT FROM retryledger_outbox); ASSERT (SELECT charge FROM orders) = ''charge-1''; END'`)
}
