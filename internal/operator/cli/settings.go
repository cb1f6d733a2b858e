package cli

import (
	"errors"
	"os"
	"strings"

	"github.com/spf13/pflag"
)

// A missing secret or a misspelt variable in a script leaves a setting empty.
// Taken as unset, these would mean another ledger, or less protection.
var neverEmpty = []string{"db", "db-url-file", "server", "key-ring", "token-file", "tls-ca", "tls-cert", "tls-key", "tls-client-ca"}

func blank(value string) bool { return strings.TrimSpace(value) == "" }

func refuseEmptyFlags(flags *pflag.FlagSet) error {
	for _, name := range neverEmpty {
		if flags.Changed(name) && blank(flags.Lookup(name).Value.String()) {
			return wrongCall("--%s is empty: give it a value, or leave it out", name)
		}
	}
	return nil
}

// refuseEmptyVariables checks the variables of these flags, but for those that the command line gives.
func refuseEmptyVariables(flags *pflag.FlagSet, names ...string) error {
	var errs []error
	for _, name := range names {
		if !flags.Changed(name) {
			errs = append(errs, refuseEmptyVariable(name))
		}
	}
	return errors.Join(errs...)
}

func refuseEmptyVariable(flag string) error {
	if value, set := os.LookupEnv(flagVariable(flag)); set && blank(value) {
		return wrongCall("%s is set but empty: give it a value, or unset it", flagVariable(flag))
	}
	return nil
}
