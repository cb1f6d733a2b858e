package cli

import (
	"os"
	"path/filepath"
	"testing"
)

func TestBackupWritesOnlyANewPrivateCopyOfALedger(t *testing.T) {
	t.Parallel()
	folder := t.TempDir()
	db, target := filepath.Join(folder, "ledger.db"), filepath.Join(folder, "it's a copy?.db")
	run := func(args ...string) printed { return runLine(t.Context(), t, "", args...) }

	run("backup", "--db", db, target).want(exitFailure, "no such file")
	run("backup", "--db", scratchFile(t, "empty.db", ""), target).want(exitFailure, "cannot be read as a ledger")
	run("backup", "--db", "postgres://ledger:hunter2@127.0.0.1/ledger", target).want(exitWrongCall, "pg_dump").without("hunter2")
	run("migrate", "--db", db).want(exitOK)
	run("backup", "--db", db, db).want(exitFailure, "exists already")
	run("backup", "--db", db, filepath.Join(folder, "missing", "copy.db")).want(exitFailure, "no such file")
	run("backup", "--db", db, target).want(exitOK, "Copied")
	run("backup", "--db", db, target).want(exitFailure, "exists already")

	if info, err := os.Stat(target); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the copy is %v (error %v), want it private", info, err)
	}
	if files, err := os.ReadDir(folder); err != nil || len(files) != 2 {
		t.Errorf("the folder holds %v (error %v), want the ledger and its copy", files, err)
	}
	run("migrate", "--db", target).want(exitOK, "up to date")
}
