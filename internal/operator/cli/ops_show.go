package cli

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
)

// shownChildren keeps a wide fan-out from pushing the timeline off the screen.
const shownChildren = 20

func newOpsShowCommand(server *clientFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "show STEP ID",
		Short: "Show what happened to an operation, and what to do next",
		Long: "Show an operation's state and version, its parent and children, its timeline with\n" +
			"findings marked !, and the commands that the ledger would accept now. The stored result\n" +
			"is never printed. Where the server has access tokens, it needs a viewer's or an operator's.",
		Example: "  retryledger ops show checkout/charge order-8472-payment-1",
		Args:    arguments("STEP", "ID"),
	}
	scope := cmd.Flags().String("scope", "", "the operation's `SCOPE`, if it has one")
	asJSON := addJSONFlag(cmd)
	cmd.RunE = server.connected(func(cmd *cobra.Command, c *client, args []string) error {
		key, err := operationKey(args, *scope)
		if err != nil {
			return err
		}
		var d operationDetails
		if d.StatusResponse, err = c.status(cmd.Context(), key); err != nil {
			return err
		}
		if d.agreement, err = c.agreement(cmd.Context(), key.GetStep(), d.GetOperation().GetRevision()); err != nil {
			return err
		}
		d.children, err = collect(c.operations(cmd.Context(), &pb.ListOperationsRequest{Parent: key}))
		if status.Code(err) == codes.InvalidArgument {
			// The key is known to be good, so this is a service, which may not list across steps.
			// Advice that missed a child would be unsafe.
			return errors.New("ops show needs a viewer's or an operator's token, as the operation may have children in any step\n" +
				"A service's token can read its own steps with `retryledger ops list --step STEP --json`")
		}
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(cmd.OutOrStdout(), d.asJSON())
		}
		w := bufio.NewWriter(cmd.OutOrStdout())
		d.printSummary(w)
		d.printTimeline(w)
		d.printAdvice(w, server.repeatable())
		return w.Flush()
	})
	return cmd
}

// operationDetails is all that is shown of one operation.
type operationDetails struct {
	*pb.StatusResponse
	agreement *pb.Agreement
	children  []*pb.Operation
}

type operationDetailsJSON struct {
	Operation  asProtoJSON   `json:"operation"`
	Now        asProtoJSON   `json:"now"`
	Agreement  asProtoJSON   `json:"agreement"`
	Children   []asProtoJSON `json:"children"`
	DerivedKey string        `json:"derivedKey,omitempty"`
}

func (d operationDetails) asJSON() operationDetailsJSON {
	op := d.GetOperation()
	return operationDetailsJSON{asProtoJSON{op}, asProtoJSON{d.GetNow()}, asProtoJSON{d.agreement}, asJSONList(d.children), explain.SentKey(op, d.agreement)}
}

func (d operationDetails) printSummary(w io.Writer) {
	op, a, since := d.GetOperation(), d.agreement, d.GetOperation().GetStateSince().AsTime()
	t := newTable(w)
	field := func(name string, values ...string) {
		for _, value := range values {
			if value != "" {
				t.row(name, value)
				name = ""
			}
		}
	}
	state := explain.State(op)
	if op.GetSuccessor() != "" {
		state += ","
	} else if op.GetCancelled() {
		state += ", cancelled,"
	}
	field("Operation", explain.Key(op.GetKey()))
	field("State", fmt.Sprintf("%s since %s (%s ago)", state, explain.Time(since), explain.Age(d.GetNow().AsTime(), since)))
	field("Version", fmt.Sprint(op.GetVersion()))
	field("Agreement", fmt.Sprintf("revision %d: %s -> %s, retries owned by %s", a.GetRevision(), explain.Sender(a), a.GetReceiver(), explain.Owner(a)))
	field("Note", strings.Split(a.GetNote(), "\n")...)
	field("Key sent", explain.SentKey(op, a))
	field("Result", explain.Body(op.GetBody()))
	field("References", explain.References(op)...)
	if op.GetParent() != nil {
		field("Parent", explain.Key(op.GetParent()))
	}
	var children []string
	for _, child := range d.children[:min(len(d.children), shownChildren)] {
		children = append(children, explain.Key(child.GetKey())+" is "+explain.State(child))
	}
	if more := len(d.children) - shownChildren; more > 0 {
		children = append(children, fmt.Sprintf("and %d more, which --json lists", more))
	}
	field("Children", children...)
	t.Flush()
}

func (d operationDetails) printTimeline(w io.Writer) {
	const clock = "15:04:05.000"
	var day string
	for _, event := range explain.Timeline(d.GetOperation(), d.agreement) {
		if next := event.Time.Format(time.DateOnly); next != day {
			day = next
			fmt.Fprintf(w, "\n%s (UTC)\n", day)
		}
		mark := " "
		if event.Kind == explain.KindFinding {
			mark = "!"
		}
		fmt.Fprintf(w, "%s %s  %s\n", mark, event.Time.Format(clock), safe(event.Text))
		var facts []string
		for _, fact := range event.Facts {
			facts = append(facts, fact.Name+": "+safe(fact.Value))
		}
		if len(facts) > 0 {
			fmt.Fprintf(w, "  %*s    %s\n", len(clock), "", strings.Join(facts, ", "))
		}
	}
}

func (d operationDetails) printAdvice(w io.Writer, flags []string) {
	advice := explain.Advise(d.GetOperation(), d.agreement, d.GetNow().AsTime(), d.children...)
	fmt.Fprint(w, "\nWhat to do next")
	for _, paragraph := range advice.Paragraphs {
		fmt.Fprintf(w, "\n%s\n", wrap(safe(paragraph), "  "))
	}
	for _, action := range advice.Actions {
		fmt.Fprintf(w, "\n%s\n    %s\n", wrap(action.When+":", "  "), safe(action.Command.Line(flags...)))
	}
}
