package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// eraseReport is what an erasure came to. Scripts rely on its JSON form.
type eraseReport struct {
	DryRun        bool `json:"dryRun"`
	Erased        int  `json:"erased"`
	AlreadyErased int  `json:"alreadyErased"`
}

type eraser struct {
	eraseReport
	by, why  string
	progress progress
}

func newOpsEraseCommand(server *clientFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "erase {STEP ID [--scope SCOPE] | --scope SCOPE [--step STEP]} --why TEXT",
		Short: "Remove the results and references of one operation or a whole scope",
		Long: "Remove stored results and references for good, and log who did so and why.\n" +
			"The step, scope, ID, fingerprints and log stay, verdicts included, so each ID is still\n" +
			"deduplicated. An erased operation takes no later result or reference, but a scope's\n" +
			"later operations do, and backups keep theirs. Running it again is harmless.",
		Example: "  retryledger ops erase checkout/charge order-8472 --why 'card number in the reply'\n" +
			"  retryledger ops erase --scope customer-31 --why 'deletion request 118' --dry-run",
	}
	var e eraser
	flags := cmd.Flags()
	scope := flags.String("scope", "", "the operation's `SCOPE`; with no STEP and ID, every operation in it")
	step := flags.String("step", "", "erase the scope in this `STEP` only")
	flags.StringVar(&e.why, "why", "", "the reason, as `TEXT` of up to 1,024 bytes")
	flags.BoolVar(&e.DryRun, "dry-run", false, "count what would be erased, and erase nothing")
	by, asJSON := addByFlag(cmd), addJSONFlag(cmd)
	cmd.RunE = server.connected(func(cmd *cobra.Command, c *client, args []string) error {
		switch {
		case len(args) > 0 && flags.Changed("step"):
			return wrongCall("give STEP and ID, or --scope with --step, not both")
		case len(args) == 0 && blank(*scope):
			return wrongCall("give STEP and ID, or a --scope that is not empty; operations with no scope are erased one at a time")
		case blank(e.why):
			return wrongCall("missing --why: the reason goes into each operation's log")
		}
		ops, err := selectToErase(cmd, c, args, *step, *scope)
		if err != nil {
			return err
		}
		e.by, e.progress.w = by(), cmd.ErrOrStderr()
		if err := e.eraseAll(cmd.Context(), c, ops); err != nil {
			advice := "\nIt is safe to run the same command again"
			if accessDenied(err) {
				advice = ""
			}
			return fmt.Errorf("stopped after %s: %w%s", explain.Count(e.Erased, "operation"), err, advice)
		}
		return printResult(cmd, *asJSON, e.eraseReport, e.text()+"\n")
	})
	return cmd
}

func selectToErase(cmd *cobra.Command, c *client, args []string, step, scope string) (operationSeq, error) {
	if len(args) > 0 {
		key, err := operationKey(args, scope)
		if err != nil {
			return nil, err
		}
		resp, err := c.status(cmd.Context(), key)
		return func(yield func(*pb.Operation, error) bool) { yield(resp.GetOperation(), nil) }, err
	}
	if err := ident.CheckText("the scope", scope); err != nil {
		return nil, wrongCall("%w", err)
	}
	if cmd.Flags().Changed("step") {
		if err := c.checkRegistered(cmd.Context(), step); err != nil {
			return nil, err
		}
	}
	return c.operations(cmd.Context(), &pb.ListOperationsRequest{Step: step, Scope: &scope, PageSize: listPageSize}), nil
}

func (e *eraser) eraseAll(ctx context.Context, c *client, ops operationSeq) error {
	var items []*pb.BatchItem
	for op, err := range ops {
		if err != nil {
			return err
		}
		if op.GetErasure() != nil {
			e.AlreadyErased++
			continue
		}
		req := &pb.EraseRequest{Key: op.GetKey(), By: e.by, Why: e.why}
		if items = append(items, &pb.BatchItem{Request: &pb.BatchItem_Erase{Erase: req}}); len(items) == batchItems {
			if err := e.erase(ctx, c, items); err != nil {
				return err
			}
			items = nil
		}
	}
	return e.erase(ctx, c, items)
}

func (e *eraser) erase(ctx context.Context, c *client, items []*pb.BatchItem) error {
	if e.DryRun {
		e.Erased += len(items)
		e.progress.advance(len(items), "operations counted")
		return nil
	}
	results, err := c.batch(ctx, items)
	for _, result := range results {
		switch failure := result.GetError(); {
		case failure == nil:
			e.Erased++
		case failure.GetReason() == pb.Reason_REASON_UNKNOWN_OPERATION:
			// It was purged since it was listed, and nothing of it is left.
			e.AlreadyErased++
		default:
			err = cmp.Or(err, errors.New(failure.GetMessage()))
		}
	}
	if err == nil {
		e.progress.advance(len(items), "operations erased")
	}
	return err
}

func (r eraseReport) text() string {
	if r.Erased+r.AlreadyErased == 0 {
		return "No operation has this scope, so nothing was erased."
	}
	text := "Erased the results and references of "
	if r.DryRun {
		text = "Dry run: would erase the results and references of "
	}
	text += explain.Count(r.Erased, "operation")
	if r.AlreadyErased > 0 {
		text += fmt.Sprintf("; %d already erased", r.AlreadyErased)
	}
	return text + "."
}
