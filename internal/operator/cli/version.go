package cli

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"
)

// releaseVersion is set by a release build, with -ldflags -X.
var releaseVersion string

// version names this build: the release, or else what the Go tool recorded.
func version() string {
	var recorded string
	if info, ok := debug.ReadBuildInfo(); ok {
		recorded = info.Main.Version
	}
	return cmp.Or(releaseVersion, recorded, "(devel)")
}

func newVersionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "version",
		Short: "Print the version of this program",
		Args:  arguments(),
	}
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		platform := runtime.GOOS + "/" + runtime.GOARCH
		return printResult(cmd, *asJSON, map[string]string{"version": version(), "go": runtime.Version(), "platform": platform},
			fmt.Sprintf("retryledger %s (%s, %s)\n", version(), runtime.Version(), platform))
	}
	return cmd
}
