package cli

import (
	"fmt"

	"github.com/spf13/cobra"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func newPauseCommand(server *clientFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "pause STEP",
		Short: "Stop sending and running a step's work, for an incident",
		Long: "Once this returns, no server grants STEP a permit or a claim. Work that is running\n" +
			"finishes, and replays, reports and verdicts go on. The pause uses up no round,\n" +
			"cooldown or outbox try, and lasts until `retryledger steps resume`: `apply` and a\n" +
			"restart keep it. An observed or unguarded step cannot be paused.",
		Args: arguments("STEP"),
	}
	by, asJSON := addByFlag(cmd), addJSONFlag(cmd)
	cmd.RunE = server.connected(func(cmd *cobra.Command, c *client, args []string) error {
		if err := checkStep(args[0]); err != nil {
			return err
		}
		resp, err := c.registry.PauseStep(cmd.Context(), &pb.PauseStepRequest{Step: args[0], Author: by()})
		if err != nil {
			return err
		}
		text := args[0] + " is already paused. Nothing changed.\n"
		if resp.GetChanged() {
			text = fmt.Sprintf("%s is paused, at revision %d. Nothing new is sent or run until `retryledger steps resume %[1]s`.\n", args[0], resp.GetAgreement().GetRevision())
		}
		return printResult(cmd, *asJSON, resp, text)
	})
	return cmd
}

func newResumeCommand(server *clientFlags) *cobra.Command {
	cmd := &cobra.Command{Use: "resume STEP", Short: "End a step's pause", Args: arguments("STEP")}
	by, asJSON := addByFlag(cmd), addJSONFlag(cmd)
	cmd.RunE = server.connected(func(cmd *cobra.Command, c *client, args []string) error {
		if err := checkStep(args[0]); err != nil {
			return err
		}
		resp, err := c.registry.ResumeStep(cmd.Context(), &pb.ResumeStepRequest{Step: args[0], Author: by()})
		if err != nil {
			return err
		}
		text := args[0] + " is not paused. Nothing changed.\n"
		if resp.GetChanged() {
			text = fmt.Sprintf("%s is resumed, at revision %d.\n", args[0], resp.GetAgreement().GetRevision())
		}
		return printResult(cmd, *asJSON, resp, text)
	})
	return cmd
}
