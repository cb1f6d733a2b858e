// Package cli is the retryledger command line. Results go to standard output;
// progress, hints and errors go to standard error.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"

	"github.com/spf13/cobra"
)

// Exit statuses. Scripts rely on them.
const (
	exitOK        = 0
	exitFailure   = 1
	exitWrongCall = 2
	exitFindings  = 3
)

// Main runs the process's command line and returns its exit status. The first
// SIGINT or SIGTERM cancels the command's context; a second ends the process.
func Main() int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	context.AfterFunc(ctx, stop)
	return Run(ctx, os.Args[1:], os.Stdin, os.Stdout, os.Stderr)
}

// Run runs one command line and returns its exit status.
func Run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	root := &cobra.Command{
		Use:   "retryledger",
		Short: "Decide who may retry, and record what happened to every operation",
		Long: "retryledger stores which one side owns the retries of each step between two\n" +
			"services, and keeps a ledger of every operation and attempt.\n\n" +
			"Exit status: 0 success, 1 failure, 2 wrong call, 3 findings (lint, audit, apply --check).",
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.AddCommand(
		newServeCommand(),
		newMigrateCommand(),
		newBackupCommand(),
		newDemoCommand(),
		newProxyCommand(),
		newApplyCommand(),
		newLintCommand(),
		newStepsCommand(),
		newOpsCommand(),
		newOutboxCommand(),
		newTokenCommand(),
		newThreadCommand(),
		newAuditCommand(),
		newVersionCommand(),
	)
	// Cobra falls back on os.Args when given nil.
	root.SetArgs(append([]string{}, args...))
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)
	root.InitDefaultCompletionCmd()
	started := false
	prepare(root, &started)

	cmd, err := root.ExecuteContextC(ctx)
	switch {
	case err == nil:
		return exitOK
	case errors.Is(err, errFindings):
		return exitFindings
	case !started || errors.As(err, new(wrongCallError)):
		fmt.Fprintf(stderr, "retryledger: %s\nRun '%s --help' for usage.\n", safeLines(strings.TrimSpace(err.Error())), cmd.CommandPath())
		return exitWrongCall
	default:
		fmt.Fprintf(stderr, "retryledger: %s\n", safeLines(err.Error()))
		return exitFailure
	}
}

// prepare makes every command note that it started, so that whatever cobra
// refuses before then counts as a wrong call. It also refuses empty flags, and a
// group's unknown subcommand, where cobra would print help and succeed.
func prepare(cmd *cobra.Command, started *bool) {
	if run := cmd.RunE; run != nil {
		cmd.RunE = func(cmd *cobra.Command, args []string) error {
			if err := refuseEmptyDatabaseFlags(cmd.Flags()); err != nil {
				return err
			}
			*started = true
			return run(cmd, args)
		}
	} else if cmd.HasParent() && cmd.HasSubCommands() {
		cmd.Args = cobra.ArbitraryArgs
		cmd.RunE = runGroup
	}
	for _, sub := range cmd.Commands() {
		prepare(sub, started)
	}
}

func runGroup(cmd *cobra.Command, args []string) error {
	if len(args) == 0 {
		return cmd.Help()
	}
	var names []string
	for _, sub := range cmd.Commands() {
		names = append(names, sub.Name())
	}
	return wrongCall("%s has no command %q; it has %s", cmd.Name(), args[0], strings.Join(names, ", "))
}

// errFindings ends a command that has printed its findings with status 3.
var errFindings = errors.New("there are findings")

type wrongCallError struct{ error }

// wrongCall is the error for a mistake in the command line itself: status 2.
func wrongCall(format string, args ...any) error {
	return wrongCallError{fmt.Errorf(format, args...)}
}

// arguments accepts exactly the named arguments, and names what is missing.
func arguments(names ...string) cobra.PositionalArgs {
	return func(_ *cobra.Command, args []string) error {
		switch {
		case len(args) < len(names):
			return wrongCall("missing %s", strings.Join(names[len(args):], " and "))
		case len(args) > len(names):
			return wrongCall("unexpected argument %q", args[len(names)])
		}
		return nil
	}
}

// filesOrFolders accepts one argument or more.
func filesOrFolders(_ *cobra.Command, names []string) error {
	if len(names) == 0 {
		return wrongCall("missing FILE or FOLDER")
	}
	return nil
}
