package cli

import (
	"errors"
	"os"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

const variablesHelp = "Each flag can be given as a variable instead: --log-level as RETRYLEDGER_LOG_LEVEL.\n" +
	"A flag beats its variable, and a list takes commas."

// emptyRule says what to make of a variable that is set but empty, as a missing secret leaves it.
type emptyRule bool

const (
	emptyIsRefused emptyRule = false
	// emptyIsUnset is for serve, whose existing deployments may set empty variables.
	emptyIsUnset emptyRule = true
)

// readElsewhere are the flags whose variables every command reads, by rules of their own.
var readElsewhere = []string{"db", "db-url-file", "server", "token"}

func flagVariable(flag string) string {
	return "RETRYLEDGER_" + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// flagsFromEnvironment fills each flag that was not given from its variable. It ignores
// other variables, as Kubernetes sets RETRYLEDGER_PORT and the like for a service of that name.
func flagsFromEnvironment(flags *pflag.FlagSet, empty emptyRule, except ...string) error {
	var errs []error
	flags.VisitAll(func(flag *pflag.Flag) {
		name := flagVariable(flag.Name)
		value, set := os.LookupEnv(name)
		token := flag.Name == "token-file"
		switch {
		case !set, flag.Changed, token && flags.Changed("token"), slices.Contains(readElsewhere, flag.Name), slices.Contains(except, flag.Name):
		case value == "" && empty == emptyIsUnset:
		case blank(value):
			errs = append(errs, emptyVariable(name))
		case token && !blank(os.Getenv(flagVariable("token"))):
			errs = append(errs, wrongCall("set %s or %s, not both", flagVariable("token"), name))
		case flag.Value.Set(strings.TrimSpace(value)) != nil:
			errs = append(errs, wrongCall("%s is not a valid %s for --%s", name, flag.Value.Type(), flag.Name))
		}
	})
	return errors.Join(errs...)
}

// leftToServer lists the proxy's flags whose variables are set but must be ignored. A proxy that has all four
// required flags on its command line may share a server's environment, and these variables are then the server's.
func leftToServer(flags *pflag.FlagSet) []string {
	if !flags.Changed("listen") || !flags.Changed("upstream") || !flags.Changed("as") || !flags.Changed("scope-header") {
		return nil
	}
	return slices.DeleteFunc([]string{"agreements", "insecure", "log-format", "log-level", "tls-cert", "tls-key"}, func(flag string) bool {
		_, set := os.LookupEnv(flagVariable(flag))
		return !set || flags.Changed(flag)
	})
}

func emptyVariable(name string) error {
	return wrongCall("%s is set but empty: give it a value, or unset it", name)
}

func blank(value string) bool { return strings.TrimSpace(value) == "" }

func emptyFlag(name string) error {
	return wrongCall("--%s is empty: give it a value, or leave it out", name)
}
