package cli

import (
	"cmp"
	"io"
	"os"
	"os/user"

	"github.com/spf13/cobra"
)

// readInput reads the named file, or standard input for "-".
func readInput(cmd *cobra.Command, name string) ([]byte, error) {
	if name == "-" {
		return io.ReadAll(cmd.InOrStdin())
	}
	return os.ReadFile(name)
}

// inputName is what messages call an input.
func inputName(name string) string {
	if name == "-" {
		return "stdin"
	}
	return name
}

// addByFlag gives cmd the --by flag, and returns the function that reads it.
func addByFlag(cmd *cobra.Command) func() string {
	by := cmd.Flags().String("by", "", "the `NAME` to log (default: your login name; a token's name overrides it)")
	return func() string {
		var login string
		if u, err := user.Current(); err == nil {
			login = u.Username
		}
		return cmp.Or(*by, login, os.Getenv("USER"), "operator")
	}
}
