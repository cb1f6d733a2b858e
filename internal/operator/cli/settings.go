package cli

import (
	"os"
	"strings"

	"github.com/spf13/pflag"
)

// A missing secret or a misspelt variable in a script leaves a setting empty.
// Taken as unset, one of these would start a second ledger.
var databaseSettings = []string{"db", "db-url-file"}

func blank(value string) bool { return strings.TrimSpace(value) == "" }

func refuseEmptyDatabaseFlags(flags *pflag.FlagSet) error {
	for _, name := range databaseSettings {
		if flags.Changed(name) && blank(flags.Lookup(name).Value.String()) {
			return wrongCall("--%s is empty: give it a value, or leave it out", name)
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
