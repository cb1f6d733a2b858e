package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/registry"
)

func newApplyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "apply FILE|FOLDER...",
		Short: "Register the agreements in files or folders",
		Long: "Show how the agreements in the files (- for standard input) differ from the server's,\n" +
			"and store a new revision of each step that differs: of all of them, or of none.\n" +
			"A folder stands for its .yaml, .yml and .json files, at any depth, but no hidden ones.\n" +
			"Operations under way keep the revision that they began under. A change that\n" +
			"could run a recorded ID again is refused, unless --allow-rerun is given.\n\n" +
			"Steps that no file names are left alone, and --check only warns of them. Naming a\n" +
			"retired step brings it back. A pause is no difference, and stays.",
		Example: "  retryledger apply checkout.yaml --dry-run\n  retryledger apply agreements/ --check",
		Args:    filesOrFolders,
	}
	check := cmd.Flags().Bool("check", false, "show the differences, store nothing, and exit with status 3 if there are any; needs no token")
	dryRun := cmd.Flags().Bool("dry-run", false, "show the differences, ask whether the server would accept them, and store nothing")
	allowRerun := cmd.Flags().Bool("allow-rerun", false, "store a change even if it could run a recorded ID again")
	by, asJSON := addByFlag(cmd), addJSONFlag(cmd)
	cmd.RunE = addClientFlags(cmd).connected(func(cmd *cobra.Command, c *client, args []string) error {
		files, err := readAgreements(args, func(name string) ([]byte, error) { return readInput(cmd, name) })
		if err := errors.Join(err, files.conflicts()); err != nil {
			return fmt.Errorf("nothing was stored, as the input has mistakes:\n%w", err)
		}
		if *check {
			return checkDrift(cmd, c, files.agreements, *asJSON)
		}
		req := &pb.RegisterStepsRequest{Author: by(), DryRun: true, AllowRerun: *allowRerun}
		for _, a := range files.agreements {
			req.Proposals = append(req.Proposals, &pb.Proposal{Agreement: a})
		}
		resp, err := c.registry.RegisterSteps(cmd.Context(), req)
		if err != nil {
			return explainRefusedApply(err)
		}
		if !*asJSON {
			printPlan(cmd.OutOrStdout(), resp.GetRegistrations())
		}
		changes := countChanged(resp)
		summary := "Nothing to change."
		switch {
		case changes > 0 && *dryRun:
			summary = fmt.Sprintf("Dry run: %s would be stored.", explain.Count(changes, "revision"))
		case changes > 0:
			// What is stored must be what was shown.
			req.DryRun = false
			for i, r := range resp.GetRegistrations() {
				req.Proposals[i].ExpectedRevision = proto.Uint32(r.GetPrevious().GetRevision())
			}
			if resp, err = c.registry.RegisterSteps(cmd.Context(), req); err != nil {
				return explainRefusedApply(err)
			}
			summary = fmt.Sprintf("Stored %s.", explain.Count(changes, "revision"))
		}
		return printResult(cmd, *asJSON, resp, "\n"+summary+"\n")
	})
	return cmd
}

func explainRefusedApply(err error) error {
	switch rpcerr.Reason(err) {
	case pb.Reason_REASON_OUTDATED:
		return fmt.Errorf("nothing was stored, as somebody changed a step meanwhile: %w\nRun apply again to see the new differences", err)
	case pb.Reason_REASON_RERUN_POSSIBLE:
		return refusedRerun(err, "--allow-rerun")
	}
	return err
}

// refusedRerun adds to the ledger's reasons the flag that overrides them.
func refusedRerun(err error, flag string) error {
	return fmt.Errorf("nothing was stored, as the change could run a recorded ID again:\n%w\n"+
		"If none of those IDs can come again, or running them twice is harmless, give %s", err, flag)
}

func printPlan(w io.Writer, registrations []*pb.Registration) {
	for _, r := range registrations {
		step, previous := safe(r.GetAgreement().GetStep()), r.GetPrevious()
		switch {
		case !r.GetChanged():
			fmt.Fprintf(w, "= %s: unchanged at revision %d\n", step, r.GetAgreement().GetRevision())
			continue
		case previous == nil:
			fmt.Fprintf(w, "+ %s: new\n", step)
		default:
			fmt.Fprintf(w, "~ %s: revision %d -> %d\n", step, previous.GetRevision(), r.GetAgreement().GetRevision())
		}
		printChanges(w, previous, r.GetAgreement())
		for _, risk := range r.GetRerunRisks() {
			fmt.Fprintf(w, "  ! recorded IDs could run again: %s\n", safe(risk))
		}
	}
}

// printChanges lists what differs between two revisions, or every field of a first one.
func printChanges(w io.Writer, previous, next *pb.Agreement) {
	for _, change := range registry.Diff(previous, next) {
		value := change.To
		if previous != nil {
			value = cmp.Or(change.From, "(not set)") + " -> " + cmp.Or(change.To, "(not set)")
		}
		fmt.Fprintf(w, "    %s: %s\n", change.Field, safe(value))
	}
}
