package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/operator/lint"
)

func newLintCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "lint FILE...",
		Short: "Find times that do not fit, and layers that retry beside a step's owner",
		Long: "Check agreements together with gRPC service configs and Istio VirtualServices.\n" +
			"It needs no server, and exits with status 3 if it has findings.",
		Example: "  retryledger lint checkout.yaml service-config.json mesh.yaml",
	}
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, names []string) error {
		if len(names) == 0 {
			return wrongCall("missing FILE")
		}
		files, errs := make([]lint.File, len(names)), make([]error, len(names))
		for i, name := range names {
			files[i].Name = inputName(name)
			files[i].Data, errs[i] = readInput(cmd, name)
		}
		if err := errors.Join(errs...); err != nil {
			return err
		}
		findings, err := lint.Run(files)
		if err != nil {
			return fmt.Errorf("cannot check these files:\n%w", err)
		}
		var text strings.Builder
		for _, f := range findings {
			fmt.Fprintln(&text, safeLines(f.String()))
		}
		fmt.Fprintf(&text, "%s in %s.\n", explain.Count(len(findings), "finding"), explain.Count(len(files), "file"))
		err = printResult(cmd, *asJSON, map[string][]lint.Finding{"findings": append([]lint.Finding{}, findings...)}, text.String())
		if err == nil && len(findings) > 0 {
			return errFindings
		}
		return err
	}
	return cmd
}
