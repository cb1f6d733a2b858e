package postgres

import (
	"errors"
	"fmt"
	"net/url"
	"strings"
	"sync"
	"testing"

	"github.com/retryledger/retryledger/internal/server/store/schema"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/storetest"
)

func TestSecondLedgerNeedsASearchPathSetForIt(t *testing.T) {
	t.Parallel()
	cluster := pgtest.Start(t, "fsync=off")
	pgtest.Exec(t, cluster.DSN(), "CREATE ROLE first LOGIN; CREATE ROLE second LOGIN")
	const ownSchema = "CREATE SCHEMA AUTHORIZATION second;"
	databases := 0
	for name, c := range map[string]struct {
		setup, path string
		allowed     bool
	}{
		"a schema for each role":    {setup: ownSchema},
		"no schema to create in":    {setup: "DROP SCHEMA public"},
		"a grant that lacks USAGE":  {setup: "GRANT ALL ON ALL TABLES IN SCHEMA first TO second", path: "first,public"},
		"the ledger comes later":    {setup: ownSchema, path: "second,first"},
		"a misspelt schema":         {path: "frist,public"},
		"the default, spelt out":    {setup: ownSchema, path: `"$user",public`},
		"the whole database's path": {setup: ownSchema + "ALTER DATABASE THIS SET search_path = second"},
		"set in the URL":            {setup: ownSchema, path: "Second,public", allowed: true},
		"set to public":             {path: "public", allowed: true},
		"set to an odd name":        {setup: `CREATE SCHEMA "A,""b" AUTHORIZATION second`, path: `"A,""b"`, allowed: true},
		"set for the role":          {setup: ownSchema + "ALTER ROLE second IN DATABASE THIS SET search_path = second", allowed: true},
	} {
		t.Run(name, func(t *testing.T) {
			databases++
			database := fmt.Sprint("db", databases)
			pgtest.Exec(t, cluster.DSN(), "CREATE DATABASE "+database)
			admin := cluster.DSN() + "&dbname=" + database
			pgtest.Exec(t, admin, "CREATE SCHEMA AUTHORIZATION first; GRANT CREATE ON SCHEMA public TO second")
			storetest.Apply(t, openAt(t, admin+"&user=first"), storetest.Insert(1))
			pgtest.Exec(t, admin, strings.ReplaceAll(c.setup, "THIS", database))
			dsn := admin + "&user=second"
			if c.path != "" {
				dsn += "&search_path=" + url.QueryEscape(c.path)
			}
			if c.allowed {
				storetest.Apply(t, openAt(t, dsn), storetest.Insert(1))
				return
			}
			if _, err := Open(t.Context(), dsn, Options{}); !errors.Is(err, errSecondLedger) || !strings.Contains(err.Error(), `schema "first"`) {
				t.Fatalf("Open = %v, want a refusal that names the schema", err)
			}
			// The refusal left nothing behind, and its advice works.
			pgtest.Exec(t, admin, "GRANT USAGE ON SCHEMA first TO second; GRANT SELECT ON ALL TABLES IN SCHEMA first TO second")
			storetest.Stored(t, openAt(t, admin+"&user=second&search_path=second,public,first"), storetest.Insert(1))
		})
	}
}

func TestRolesThatStartTogetherCreateOneLedger(t *testing.T) {
	t.Parallel()
	cluster := pgtest.Start(t)
	errs := make([]error, 4)
	for i := range errs {
		pgtest.Exec(t, cluster.DSN(), fmt.Sprintf("CREATE ROLE r%d LOGIN; CREATE SCHEMA AUTHORIZATION r%[1]d", i))
	}
	var servers sync.WaitGroup
	for i := range errs {
		servers.Go(func() {
			var s *Store
			if s, errs[i] = Open(t.Context(), fmt.Sprint(cluster.DSN(), "&user=r", i), Options{}); s != nil {
				_ = s.Close()
			}
		})
	}
	servers.Wait()
	if refused := strings.Count(fmt.Sprint(errs), errSecondLedger.Error()); refused != len(errs)-1 {
		t.Errorf("%d servers were refused, want all but one: %v", refused, errs)
	}
}

func TestUpgradeStaysInTheLedgersSchema(t *testing.T) {
	t.Parallel()
	cluster := pgtest.Start(t)
	storetest.Apply(t, openAt(t, cluster.DSN()), storetest.Insert(1))
	// The role's new schema comes before public.
	pgtest.Exec(t, cluster.DSN(), "CREATE SCHEMA postgres")
	s := openAt(t, cluster.DSN())
	s.release = append(s.release, schema.Migration{Version: len(s.release) + 1, Oldest: 1, SQL: "CREATE TABLE later ()"})
	must(t, errorOf(s.migrate(t.Context(), false)))
	pgtest.Exec(t, cluster.DSN(), "TABLE public.later; DROP SCHEMA postgres RESTRICT")
	storetest.Stored(t, s, storetest.Insert(1))
}
