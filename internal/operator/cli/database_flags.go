package cli

import (
	"fmt"
	"os"
	"strings"

	"github.com/spf13/pflag"

	"github.com/retryledger/retryledger/internal/protocol/textfile"
	"github.com/retryledger/retryledger/internal/server/store/sqlite"
)

const (
	defaultDatabase       = "retryledger.db"
	databaseVariablesHelp = "With neither flag, RETRYLEDGER_DB or RETRYLEDGER_DB_URL_FILE names the database."
)

// databaseFlags name a database, by itself or through a file that keeps its password.
type databaseFlags struct {
	flags       *pflag.FlagSet
	db, urlFile string
}

func addDatabaseFlags(flags *pflag.FlagSet, fallback string) *databaseFlags {
	f := &databaseFlags{flags: flags}
	flags.StringVar(&f.db, "db", fallback, "the `DATABASE`: a SQLite file, or a postgres:// URL")
	flags.StringVar(&f.urlFile, "db-url-file", "", "read the postgres:// URL from `FILE`")
	return f
}

// given reports whether the command line itself names a database.
func (f *databaseFlags) given() bool { return f.flags.Changed("db") || f.flags.Changed("db-url-file") }

// name is the database from the command line, or else the environment, or else the default.
func (f *databaseFlags) name() (string, error) {
	db, file := f.db, f.urlFile
	switch {
	case !f.given():
		db, file = os.Getenv(flagVariable("db")), os.Getenv(flagVariable("db-url-file"))
	case !f.flags.Changed("db"):
		db = ""
	case !f.flags.Changed("db-url-file"):
		file = ""
	}
	switch {
	case blank(db) && blank(file):
		return defaultDatabase, refuseEmptyDatabaseVariables()
	case blank(db):
		return readDatabaseURL(file)
	case !blank(file):
		return "", wrongCall("give --db or --db-url-file, not both")
	case db == sqlite.Memory:
		return "", wrongCall("a database in memory would forget every operation at exit: give a file's path or a postgres:// URL")
	}
	return db, nil
}

// readDatabaseURL quotes neither the file's text nor its name, which may be a URL given by mistake.
func readDatabaseURL(file string) (string, error) {
	if strings.Contains(file, "://") {
		return "", wrongCall("--db-url-file takes the path of a file; give a URL with --db")
	}
	text, err := textfile.Read(file)
	if err != nil {
		return "", fmt.Errorf("--db-url-file: %w", err)
	}
	url := strings.TrimSpace(text)
	if !strings.Contains(url, "://") || strings.ContainsAny(url, "\r\n") {
		return "", fmt.Errorf("--db-url-file: %s must hold one line, a postgres:// URL", file)
	}
	return url, nil
}

// A missing secret or a misspelt variable in a script leaves a setting empty.
// Taken as unset, one of these would start a second ledger.
var databaseSettings = []string{"db", "db-url-file"}

func refuseEmptyDatabaseFlags(flags *pflag.FlagSet) error {
	for _, name := range databaseSettings {
		if flags.Changed(name) && blank(flags.Lookup(name).Value.String()) {
			return emptyFlag(name)
		}
	}
	return nil
}

func refuseEmptyDatabaseVariables() error {
	for _, name := range databaseSettings {
		if value, set := os.LookupEnv(flagVariable(name)); set && blank(value) {
			return emptyVariable(flagVariable(name))
		}
	}
	return nil
}
