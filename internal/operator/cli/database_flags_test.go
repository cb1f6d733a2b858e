package cli

import (
	"os"
	"slices"
	"testing"

	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// refusedAsEmpty runs a command that must not start, in a folder that must stay empty.
func refusedAsEmpty(t *testing.T, message string, args ...string) {
	t.Helper()
	t.Chdir(t.TempDir())
	runLine(t.Context(), t, "", args...).want(exitWrongCall, message)
	if left, err := os.ReadDir("."); len(left) > 0 || err != nil {
		t.Errorf("%q left %v, %v", args, left, err)
	}
}

var (
	emptyValues   = []string{"", " \t\n"}
	serveAnywhere = []string{"serve", "--listen=127.0.0.1:0", "--http=off"}
)

func TestEmptyFlagIsRefusedByName(t *testing.T) {
	database := []string{"--db", "--db-url-file"}
	for _, c := range []struct{ command, flags []string }{
		{serveAnywhere, database},
		{[]string{"migrate"}, database},
		{[]string{"backup", "copy.db"}, database},
		{[]string{"token", "create", "ada", "--role=operator"}, database},
		{[]string{"token", "list"}, database},
		{[]string{"token", "revoke", "1"}, database},
	} {
		for _, flag := range c.flags {
			for _, value := range emptyValues {
				refusedAsEmpty(t, flag+" is empty", slices.Concat(c.command, []string{flag, value})...)
			}
		}
	}
}

func TestEmptyVariableIsRefusedByName(t *testing.T) {
	database := [][]string{serveAnywhere, {"migrate"}, {"backup", "copy.db"}}
	for name, commands := range map[string][][]string{
		"RETRYLEDGER_DB":          database,
		"RETRYLEDGER_DB_URL_FILE": database,
	} {
		t.Run(name, func(t *testing.T) {
			for _, value := range emptyValues {
				t.Setenv(name, value)
				for _, command := range commands {
					refusedAsEmpty(t, name+" is set but empty", command...)
				}
			}
		})
	}
}

func TestEmptyVariableIsHarmlessBesideASettingThatNamesTheDatabase(t *testing.T) {
	t.Chdir(t.TempDir())
	t.Setenv("RETRYLEDGER_DB", "")
	t.Setenv("RETRYLEDGER_DB_URL_FILE", "")
	runLine(t.Context(), t, "", "migrate", "--db", "named.db").want(exitOK, "Migrated")
	t.Setenv("RETRYLEDGER_DB", "named.db")
	runLine(t.Context(), t, "", "migrate").want(exitOK, "up to date")
	t.Setenv("RETRYLEDGER_DB", "")
	t.Setenv("RETRYLEDGER_DB_URL_FILE", scratchFile(t, "url", pgtest.DSN(t)))
	runLine(t.Context(), t, "", "migrate").want(exitOK, "Migrated")
	if _, err := os.Stat(defaultDatabase); err == nil {
		t.Errorf("%s was created", defaultDatabase)
	}
}
