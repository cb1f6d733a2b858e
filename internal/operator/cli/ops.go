package cli

import (
	"cmp"
	"context"
	"fmt"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/registry"
)

func newOpsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "ops",
		Short: "Find, examine and resolve operations",
	}
	server := addClientFlags(cmd)
	cmd.AddCommand(
		newOpsFindCommand(server),
		newOpsListCommand(server),
		newOpsShowCommand(server),
		newOpsResolveCommand(server),
		newOpsSettlementsCommand(server),
		newOpsEraseCommand(server),
	)
	return cmd
}

// operationKey reads the arguments STEP and ID.
func operationKey(args []string, scope string) (*pb.OperationKey, error) {
	if err := arguments("STEP", "ID")(nil, args); err != nil {
		return nil, err
	}
	if err := cmp.Or(registry.CheckStep(args[0]), ident.CheckID(args[1]), ident.CheckText("the scope", scope)); err != nil {
		return nil, wrongCall("%w", err)
	}
	return &pb.OperationKey{Step: args[0], Scope: scope, Id: args[1]}, nil
}

// status reads an operation, and explains what it means if there is none.
func (c *client) status(ctx context.Context, key *pb.OperationKey) (*pb.StatusResponse, error) {
	resp, err := c.ledger.Status(ctx, &pb.StatusRequest{Key: key})
	if !unknownOperation(err) {
		return resp, err
	}
	if _, err := c.agreement(ctx, key.GetStep(), 0); err != nil {
		return nil, err
	}
	words := explain.NotFound
	if key.GetScope() == "" {
		words += " If the operation has a scope, give it with --scope."
	}
	return nil, callError{status.Convert(err), fmt.Sprintf("cannot find %s\n%s", explain.Key(key), wrap(words, ""))}
}

func unknownOperation(err error) bool {
	return rpcerr.Reason(err) == pb.Reason_REASON_UNKNOWN_OPERATION
}
