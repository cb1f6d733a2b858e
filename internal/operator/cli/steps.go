package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/registry"
)

func newStepsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "steps [STEP]",
		Short: "List the steps, or show one with its revisions",
		Long: "List the steps. With STEP, print its current agreement as a file that `apply` takes,\n" +
			"with each revision's author, time and changes in comments.",
		Example: "  retryledger steps\n  retryledger steps checkout/charge",
		Args:    cobra.MaximumNArgs(1),
	}
	workflow := cmd.Flags().String("workflow", "", "list only the steps of this `WORKFLOW`")
	asJSON, server := addJSONFlag(cmd), addClientFlags(cmd)
	cmd.RunE = server.connected(func(cmd *cobra.Command, c *client, args []string) error {
		switch {
		case len(args) == 0:
			return listSteps(cmd, c, *workflow, *asJSON)
		case *workflow != "":
			return wrongCall("give STEP or --workflow, not both")
		}
		return showStep(cmd, c, args[0], *asJSON)
	})
	cmd.AddCommand(newRetireCommand(server), newPauseCommand(server), newResumeCommand(server))
	return cmd
}

func checkStep(step string) error {
	if err := registry.CheckStep(step); err != nil {
		return wrongCall("%w", err)
	}
	return nil
}

// checkRegistered keeps a misspelt step from looking like one with no operations.
func (c *client) checkRegistered(ctx context.Context, step string) error {
	if err := checkStep(step); err != nil {
		return err
	}
	_, err := c.agreement(ctx, step, 0)
	return err
}

type agreementsJSON struct {
	Agreements []asProtoJSON `json:"agreements"`
}

func listSteps(cmd *cobra.Command, c *client, workflow string, asJSON bool) error {
	steps, err := c.steps(cmd.Context(), workflow)
	switch {
	case err != nil:
		return err
	case asJSON:
		return printJSON(cmd.OutOrStdout(), agreementsJSON{asJSONList(steps)})
	case len(steps) == 0:
		cmd.PrintErrln("No steps. Register some with `retryledger apply FILE`.")
		return nil
	}
	t := newTable(cmd.OutOrStdout(), "STEP", "REVISION", "SENDER", "RECEIVER", "OWNER", "MODE", "CALL")
	for _, a := range steps {
		mode := enum.Word(a.GetMode())
		if a.GetRetired() {
			mode = "retired"
		}
		if a.GetUnguarded() {
			mode = "unguarded"
		}
		if a.GetPaused() {
			mode = "paused"
		}
		owner := enum.Word(a.GetOwner())
		t.row(a.GetStep(), fmt.Sprint(a.GetRevision()), a.GetSender(), a.GetReceiver(), owner, mode, cmp.Or(a.GetGrpc(), a.GetHttp(), "function"))
	}
	return t.Flush()
}

func showStep(cmd *cobra.Command, c *client, step string, asJSON bool) error {
	if err := checkStep(step); err != nil {
		return err
	}
	revisions, err := collect(paged(func(token string) ([]*pb.Agreement, string, error) {
		resp, err := c.registry.ListRevisions(cmd.Context(), &pb.ListRevisionsRequest{Step: step, PageToken: token})
		return resp.GetAgreements(), resp.GetNextPageToken(), err
	}))
	w := cmd.OutOrStdout()
	switch {
	case err != nil:
		return err
	case len(revisions) == 0:
		return fmt.Errorf("step %s is not registered", step)
	case asJSON:
		return printJSON(w, agreementsJSON{asJSONList(revisions)})
	}
	fmt.Fprintln(w, safeLines(string(registry.Format(revisions[len(revisions)-1]))))
	// The history is in comments, so the whole output is a file that apply takes.
	var history strings.Builder
	for i, a := range slices.Backward(revisions) {
		fmt.Fprintf(&history, "Revision %d, by %s at %s\n", a.GetRevision(), safe(cmp.Or(a.GetAuthor(), "somebody unnamed")), explain.Time(a.GetCreatedAt().AsTime()))
		if i > 0 {
			printChanges(&history, revisions[i-1], a)
		}
	}
	for line := range strings.Lines(history.String()) {
		fmt.Fprint(w, "# ", line)
	}
	return nil
}

func newRetireCommand(server *clientFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "retire STEP",
		Short: "Stop a step from taking new operations",
		Long: "Store a revision of STEP that takes no new operations. Those under way finish,\n" +
			"and their IDs still refuse to run again. Its calls stay guarded, and so a new\n" +
			"ID is refused, until --unguard lets them go.",
		Args: arguments("STEP"),
	}
	unguard := cmd.Flags().Bool("unguard", false, "stop guarding the step's calls, so that any ID runs, a recorded one too")
	by, asJSON := addByFlag(cmd), addJSONFlag(cmd)
	cmd.RunE = server.connected(func(cmd *cobra.Command, c *client, args []string) error {
		if err := checkStep(args[0]); err != nil {
			return err
		}
		resp, err := c.registry.RetireStep(cmd.Context(), &pb.RetireStepRequest{Step: args[0], Author: by(), Unguard: *unguard})
		if rpcerr.Reason(err) == pb.Reason_REASON_RERUN_POSSIBLE {
			return refusedRerun(err, "--unguard")
		} else if err != nil {
			return err
		}
		calls := "Its calls stay guarded."
		if resp.GetAgreement().GetUnguarded() {
			calls = "Its calls are no longer guarded."
		}
		return printResult(cmd, *asJSON, resp,
			fmt.Sprintf("%s is retired, at revision %d. It takes no new operations. %s\n", args[0], resp.GetAgreement().GetRevision(), calls))
	})
	return cmd
}
