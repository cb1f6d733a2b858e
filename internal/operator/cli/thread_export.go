package cli

import (
	"cmp"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/operator/threadexport"
)

func newThreadExportCommand(server *clientFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "export WORKFLOW",
		Short: "Write a thread as Markdown, JSON or one HTML file",
		Example: "  retryledger thread export checkout -o checkout.html\n" +
			"  retryledger thread export checkout --format json",
		Args: arguments("WORKFLOW"),
	}
	name := cmd.Flags().String("format", "", "the `FORMAT`: markdown, json or html (default: by the file's extension, or markdown)")
	file := cmd.Flags().StringP("output", "o", "-", "write to `FILE`; - is standard output")
	asJSON := addJSONFlag(cmd)
	cmd.RunE = server.connected(func(cmd *cobra.Command, c *client, args []string) error {
		format, err := exportFormat(*name, *file, *asJSON)
		if err != nil {
			return err
		}
		posts, err := c.thread(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		export, err := threadexport.Marshal(format, posts)
		if err != nil {
			return err
		}
		if *file == "-" {
			_, err = cmd.OutOrStdout().Write(export)
		} else if err = os.WriteFile(*file, export, 0o666); err == nil {
			cmd.PrintErrf("Exported %s to %s.\n", explain.Count(len(posts), "post"), safe(*file))
		}
		return cmp.Or(err, verifyServerThread(posts))
	})
	return cmd
}

func exportFormat(name, file string, asJSON bool) (threadexport.Format, error) {
	switch {
	case file == "":
		return "", wrongCall("--output is empty")
	case asJSON && name != "":
		return "", wrongCall("give --json or --format, not both")
	case asJSON:
		return threadexport.JSON, nil
	case name != "":
		format, err := threadexport.ParseFormat(name)
		if err != nil {
			return "", wrongCall("--format: %w", err)
		}
		return format, nil
	}
	format, err := threadexport.ParseFormat(cmp.Or(filepath.Ext(file), string(threadexport.Markdown)))
	if err != nil {
		return "", wrongCall("the name %s tells no format: add --format markdown, json or html", file)
	}
	return format, nil
}
