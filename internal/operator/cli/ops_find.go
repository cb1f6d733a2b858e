package cli

import (
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
)

func newOpsFindCommand(server *clientFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "find TEXT",
		Short: "Say whether some work applied, from whatever is known of it",
		Long: "Search every step, scope and state, and say whether the work applied.\n" +
			"TEXT is an ID, a reference as VALUE or NAME=VALUE, the idempotency key that a provider\n" +
			"was sent, a trace ID or traceparent, a scope, or a tenant as the proxy received it.\n" +
			"It is never a pattern. Blanks and quotes around it do not matter, nor does the case of\n" +
			"16 or more hex digits. Put -- before a text that starts with a dash.\n\n" +
			"Every answer exits with 0. Where the server has access tokens, it needs a viewer's or\n" +
			"an operator's.",
		Example: "  retryledger ops find order-8472\n  retryledger ops find invoice=8472 --json",
		Args:    arguments("TEXT"),
	}
	asJSON := addJSONFlag(cmd)
	cmd.RunE = server.connected(func(cmd *cobra.Command, c *client, args []string) error {
		if !utf8.ValidString(args[0]) {
			return wrongCall("the search is not UTF-8 text")
		}
		resp, err := c.ledger.FindOperations(cmd.Context(), &pb.FindOperationsRequest{Text: args[0]})
		if status.Code(err) == codes.InvalidArgument {
			return wrongCall("%s", status.Convert(err).Message())
		} else if err != nil {
			return err
		}
		return printResult(cmd, *asJSON, resp, foundText(resp, server.repeatable()))
	})
	return cmd
}

func foundText(resp *pb.FindOperationsResponse, flags []string) string {
	var b strings.Builder
	answer := explain.Found(resp)
	fmt.Fprintf(&b, "%s.\n", answer.Headline)
	for _, paragraph := range answer.Paragraphs {
		fmt.Fprintln(&b, wrap(safe(paragraph), ""))
	}
	for _, m := range resp.GetMatches() {
		op := m.GetOperation()
		fmt.Fprintf(&b, "\n%s: %s\n", explain.Effect(m.GetEffect()), safe(explain.Key(op.GetKey())))
		facts := fmt.Sprintf("%s, made %s ago, found by its %s.", explain.State(op),
			explain.Age(resp.GetNow().AsTime(), op.GetCreatedAt().AsTime()), explain.MatchedBy(m))
		if !answer.Explains {
			facts += " " + explain.Why(m)
		}
		fmt.Fprintf(&b, "%s\n    %s\n", wrap(safe(facts), "  "), safe(explain.Show(op.GetKey()).Line(flags...)))
	}
	return b.String()
}
