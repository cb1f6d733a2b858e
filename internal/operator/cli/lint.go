package cli

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/operator/lint"
)

func newLintCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "lint FILE|FOLDER...",
		Short: "Find times that do not fit, and layers that retry beside a step's owner",
		Long: "Check agreements together with gRPC service configs, Istio VirtualServices and Gateway API routes,\n" +
			"and report any other manifest that sets retries. Folders are searched to any depth.\n" +
			"It needs no server, and exits with status 3 if it has findings.",
		Example: "  retryledger lint checkout.yaml service-config.json deploy/",
		Args:    filesOrFolders,
	}
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		files, err := lintFiles(cmd, names)
		if err != nil {
			return err
		}
		report, err := lint.Run(files)
		if err != nil {
			return fmt.Errorf("cannot check these files:\n%w", err)
		}
		findings := append([]lint.Finding{}, report.Findings...)
		err = printResult(cmd, *asJSON, map[string][]lint.Finding{"findings": findings}, lintText(report, len(files)))
		if err == nil && len(findings) > 0 {
			return errFindings
		}
		return err
	}
	return cmd
}

func lintText(report lint.Report, files int) string {
	var text strings.Builder
	unread := 0
	for _, f := range report.Findings {
		fmt.Fprintln(&text, safeLines(f.String()))
		if f.Rule == lint.Unread {
			unread++
		}
	}
	fmt.Fprintf(&text, "%s in %s.", explain.Count(len(report.Findings), "finding"), explain.Count(files-report.PassedOver, "file"))
	if unread > 0 {
		fmt.Fprintf(&text, " Unread: %d.", unread)
	}
	if report.PassedOver > 0 {
		fmt.Fprintf(&text, " Passed over %s with no agreement, route or retry setting.", explain.Count(report.PassedOver, "file"))
	}
	return text.String() + "\n"
}
