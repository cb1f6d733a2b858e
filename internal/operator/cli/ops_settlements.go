package cli

import (
	"fmt"
	"io"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
)

const followWait = 25 * time.Second

func newOpsSettlementsCommand(server *clientFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "settlements STEP",
		Short: "Print the feed of escalated operations that reached an outcome",
		Long: "Print, in order, the operations of STEP that were uncertain or cancelled and have\n" +
			"since reached an outcome. Each line starts with its position; give the last one\n" +
			"that you handled as --after to resume. --json prints one object a line.\n\n" +
			"From a position beyond the feed's end, as after a restore, it starts at the beginning.\n" +
			"If --follow loses the server, it names its position and exits with 1.",
		Example: "  retryledger ops settlements checkout/charge --after 120 --follow --json",
		Args:    arguments("STEP"),
	}
	after := cmd.Flags().Uint64("after", 0, "start after this `POSITION`")
	follow := cmd.Flags().Bool("follow", false, "wait for new ones until interrupted")
	asJSON := addJSONFlag(cmd)
	cmd.RunE = server.connected(func(cmd *cobra.Command, c *client, args []string) error {
		if err := c.checkRegistered(cmd.Context(), args[0]); err != nil {
			return err
		}
		req := &pb.ListSettlementsRequest{Step: args[0], After: *after, PageSize: listPageSize}
		if *follow {
			req.Wait = durationpb.New(min(followWait, server.timeout/2))
		}
		for {
			resp, err := c.ledger.ListSettlements(cmd.Context(), req)
			switch {
			case *follow && cmd.Context().Err() != nil:
				return nil
			case err != nil:
				return fmt.Errorf("%w\nResume with --after %d", err, req.After)
			case len(resp.GetSettlements()) == 0 && !*follow:
				if req.After == *after && !*asJSON {
					cmd.PrintErrln("No settlements.")
				}
				return nil
			}
			if req.AfterDigest = resp.GetLastDigest(); resp.GetRestarted() {
				cmd.PrintErrf("The feed does not go on from position %d, as after a restore. Reading it from the start.\n", req.After)
				req.After = 0
			}
			for _, s := range resp.GetSettlements() {
				if err := printSettlement(cmd.OutOrStdout(), s, *asJSON); err != nil {
					return err
				}
				req.After = s.GetPosition()
			}
		}
	})
	return cmd
}

func printSettlement(w io.Writer, s *pb.Settlement, asJSON bool) error {
	if asJSON {
		return encodeJSON(w, s, "")
	}
	cause := "reported by a claim"
	if v := s.GetVerdict(); v != nil {
		cause = fmt.Sprintf("%s by %s: %s", explain.Verdict(v.GetKind()), v.GetBy(), v.GetWhy())
	}
	_, err := fmt.Fprintf(w, "%d  %s  %-11s  %s  (%s)\n", s.GetPosition(), explain.Time(s.GetTime().AsTime()),
		explain.StateWith(s.GetState(), s.GetSuccessor()), safe(explain.Key(s.GetKey())), safe(cause))
	return err
}
