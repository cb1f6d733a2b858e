package cli

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/retryledger/retryledger/internal/operator/demo"
)

type demoFlags struct {
	serve        bool
	listen, http string
	asJSON       *bool
}

func newDemoCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "demo",
		Short: "Watch lost replies, a wrong retry and a crash do no harm",
		Long: "Start a server and a small shop, and break things between its services. It needs\n" +
			"nothing installed, writes only to a temporary folder, and fails if a guarantee does not hold.",
		Args: arguments(),
	}
	f := &demoFlags{asJSON: addJSONFlag(cmd)}
	flags := cmd.Flags()
	flags.BoolVar(&f.serve, "serve", false, "then keep the server and its pages up, until SIGINT or SIGTERM")
	flags.StringVar(&f.listen, "listen", demo.AnyPort, "with --serve: serve gRPC at `HOST:PORT`")
	flags.StringVar(&f.http, "http", demo.AnyPort, "with --serve: serve the pages at `HOST:PORT`")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if !f.serve && (flags.Changed("listen") || flags.Changed("http")) {
			return wrongCall("--listen and --http need --serve")
		}
		err := f.run(cmd)
		if err != nil && cmd.Context().Err() != nil {
			return errors.New("the demo was interrupted")
		}
		return err
	}
	cmd.AddCommand(&cobra.Command{
		Use:    "payments LEDGER JOURNAL",
		Short:  "Be the process that the demo kills",
		Hidden: true,
		Args:   arguments("LEDGER", "JOURNAL"),
		RunE: func(cmd *cobra.Command, args []string) error {
			return demo.ServePayments(cmd.Context(), args[0], args[1], cmd.InOrStdin(), cmd.OutOrStdout())
		},
	})
	return cmd
}

func (f *demoFlags) run(cmd *cobra.Command) (err error) {
	self, err := os.Executable()
	if err != nil {
		return fmt.Errorf("find this program, to run it as the payments service: %w", err)
	}
	config := demo.Config{Payments: []string{self, "demo", "payments"}}
	if config.GRPC, err = listenAt("--listen", f.listen); err != nil {
		return err
	}
	defer config.GRPC.Close()
	var result demoResult
	if f.serve {
		if config.HTTP, err = listenAt("--http", f.http); err != nil {
			return err
		}
		defer config.HTTP.Close()
		result.Server, result.Pages = config.GRPC.Addr().String(), "http://"+config.HTTP.Addr().String()+"/"
	}
	d, err := demo.Start(cmd.Context(), config)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, d.Close()) }()

	story := cmd.OutOrStdout()
	if *f.asJSON {
		story = io.Discard
	}
	if result.Report, err = d.Play(cmd.Context(), story); err != nil {
		return err
	}
	if err := f.conclude(cmd, result, config.GRPC.Addr().String()); err != nil {
		return err
	}
	if !result.Held {
		return fmt.Errorf("a guarantee did not hold: %s", strings.Join(result.Broken, "; "))
	}
	if f.serve {
		<-cmd.Context().Done()
	}
	return nil
}

type demoResult struct {
	demo.Report
	// Escalated is what `ops show --json` prints.
	Escalated json.RawMessage `json:"escalated"`
	Server    string          `json:"server,omitempty"`
	Pages     string          `json:"pages,omitempty"`
}

// conclude shows the escalated operation, with the command that an operator would use.
func (f *demoFlags) conclude(cmd *cobra.Command, result demoResult, server string) error {
	show := []string{"ops", "show", result.Crash.Step, result.Crash.ID, "--server", server}
	if *f.asJSON {
		show = append(show, "--json")
	}
	// The demo's server has no tokens, and would refuse one that is meant for another.
	if err := os.Unsetenv("RETRYLEDGER_TOKEN"); err != nil {
		return err
	}
	var shown, complaint bytes.Buffer
	if Run(cmd.Context(), show, cmd.InOrStdin(), &shown, &complaint) != exitOK {
		return fmt.Errorf("ops show: %s", bytes.TrimSpace(complaint.Bytes()))
	}
	w := cmd.OutOrStdout()
	if *f.asJSON {
		result.Escalated = shown.Bytes()
		return printJSON(w, result)
	}
	_, err := fmt.Fprintf(w, "\nThe ledger cannot know whether that charge was made, so it asks a person:\n\n$ retryledger %s\n%s", strings.Join(show, " "), &shown)
	if err == nil && f.serve && result.Held {
		_, err = fmt.Fprintf(w, "\nThe server stays up until Ctrl-C, and then forgets everything.\n  Pages:     %s\n  Commands:  export RETRYLEDGER_SERVER=%s\n", result.Pages, result.Server)
	}
	return err
}
