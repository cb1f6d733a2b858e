package cli

import (
	"path/filepath"
	"testing"
)

func TestMigrateSaysWhatItDid(t *testing.T) {
	t.Parallel()
	db := filepath.Join(t.TempDir(), "ledger.db")
	runLine(t.Context(), t, "", "migrate", "--db", db).want(exitOK, "Migrated the database from schema 0 to")
	runLine(t.Context(), t, "", "migrate", "--db", db).want(exitOK, "up to date")
	runLine(t.Context(), t, "", "migrate", "--db", db+"2", "--json").want(exitOK, `"before": 0`)
	runLine(t.Context(), t, "", "migrate", "--db", "host=db password=hunter2").want(exitFailure, "neither").without("hunter2")
}
