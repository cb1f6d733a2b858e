package integration

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/integration/internal/shop"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

func TestAnotherRoleStartsNoSecondLedgerAndTheManualsGrantsLetItIn(t *testing.T) {
	t.Parallel()
	manual, err := os.ReadFile("../docs/storage.md")
	harness.Must(t, err)
	grants := regexp.MustCompile("(?s)```sql\n(GRANT .*?)```").FindSubmatch(manual)[1]

	for name, setup := range map[string]string{
		"a schema for each role": "CREATE SCHEMA AUTHORIZATION ledger",
		"a grant that lacks USAGE": `GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA retryledger TO ledger;
			GRANT CREATE ON SCHEMA public TO ledger; ALTER ROLE ledger SET search_path = retryledger, public`,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			cluster, payments := pgtest.Start(t), new(shop.Payments)
			chargeOnce := func(role string) {
				server := harness.Serve(t, cluster.DSN()+"&user="+role, shop.Agreement(t, `sender: "*"`))
				charge, err := shop.Charge(t.Context(), harness.Conn(t, payments.Serve(t, server.Addr)), "a")
				payments.WantOnce(t, "a", charge, err)
			}
			pgtest.Exec(t, cluster.DSN(), "CREATE ROLE retryledger LOGIN; CREATE SCHEMA AUTHORIZATION retryledger; CREATE ROLE ledger LOGIN")
			chargeOnce("retryledger")

			pgtest.Exec(t, cluster.DSN(), setup)
			for _, command := range [][]string{
				{"migrate"}, {"token", "create", "ada", "--role=operator"}, {"token", "list"}, {"serve", "--listen", harness.AnyPort, "--http=off"},
			} {
				refused := harness.Run(t, append(command, "--db", cluster.DSN()+"&user=ledger")...)
				if refused.Status != 1 || !strings.Contains(refused.Stderr, `schema "retryledger"`) {
					t.Fatalf("%s ended as %+v, want a refusal that names the schema", command, refused)
				}
			}

			pgtest.Exec(t, cluster.DSN(), string(grants))
			chargeOnce("ledger")
		})
	}
}
