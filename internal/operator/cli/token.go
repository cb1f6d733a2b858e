package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/server/auth"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/open"
)

// databaseTokens answers as a server would, from a database that is opened directly.
type databaseTokens struct{ db store.Store }

func (d databaseTokens) CreateToken(ctx context.Context, req *pb.CreateTokenRequest, _ ...grpc.CallOption) (*pb.CreateTokenResponse, error) {
	return auth.Create(ctx, d.db, req, auth.Identity{})
}

func (d databaseTokens) ListTokens(ctx context.Context, _ *pb.ListTokensRequest, _ ...grpc.CallOption) (*pb.ListTokensResponse, error) {
	tokens, err := auth.List(ctx, d.db)
	return &pb.ListTokensResponse{Tokens: tokens}, err
}

func (d databaseTokens) RevokeToken(ctx context.Context, req *pb.RevokeTokenRequest, _ ...grpc.CallOption) (*pb.RevokeTokenResponse, error) {
	token, err := auth.Revoke(ctx, d.db, req.GetId(), "")
	return &pb.RevokeTokenResponse{Token: token}, err
}

type tokenFlags struct {
	client   *clientFlags
	database *databaseFlags
}

// use gives work the database if the command line names one, and else the server.
// Only mayCreate lets a mistyped path become a new database.
func (f tokenFlags) use(cmd *cobra.Command, mayCreate bool, work func(pb.AccessClient) error) error {
	if !f.database.given() {
		c, err := f.client.dial()
		if err != nil {
			return err
		}
		defer c.Close()
		return work(pb.NewAccessClient(c))
	}
	if cmd.Flags().Changed("server") {
		return wrongCall("give --server or a database, not both")
	}
	name, err := f.database.name()
	if err != nil {
		return err
	}
	if !mayCreate && !strings.Contains(name, "://") {
		if _, err := os.Stat(name); errors.Is(err, os.ErrNotExist) {
			return errors.New("--db names neither a file that exists nor a postgres:// URL")
		}
	}
	db, err := open.Open(cmd.Context(), name)
	if err != nil {
		return err
	}
	return errors.Join(work(databaseTokens{db}), db.Close())
}

func newTokenCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "token",
		Short: "Create, list and revoke access tokens",
		Long: "Create, list and revoke access tokens: through a server, with an operator's token, or\n" +
			"with --db straight in the database, with none. Once a database has had a token,\n" +
			"every server on it requires them.",
	}
	f := tokenFlags{addClientFlags(cmd), addDatabaseFlags(cmd.PersistentFlags(), "")}
	cmd.AddCommand(f.createCommand(), f.listCommand(), f.revokeCommand())
	return cmd
}

func (f tokenFlags) createCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "create NAME --role service|author|operator",
		Short: "Create a token for a service or a person, and print it once",
		Args:  arguments("NAME"),
	}
	role := cmd.Flags().String("role", "", "the token's `ROLE`: service, author or operator")
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		req := &pb.CreateTokenRequest{Name: args[0], Role: enum.Named[pb.Role](strings.ToUpper(*role))}
		if req.GetRole() == pb.Role_ROLE_UNSPECIFIED {
			return wrongCall("--role must be service, author or operator")
		}
		return f.use(cmd, true, func(tokens pb.AccessClient) error {
			resp, err := tokens.CreateToken(cmd.Context(), req)
			if err != nil {
				return err
			}
			if !*asJSON {
				cmd.PrintErrf("Created %s. It is shown only this once.\n", describeToken(resp.GetToken()))
			}
			return printResult(cmd, *asJSON, resp, safe(resp.GetSecret())+"\n")
		})
	}
	return cmd
}

func (f tokenFlags) listCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the tokens, revoked ones included", Args: arguments()}
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return f.use(cmd, false, func(tokens pb.AccessClient) error {
			all, err := collect(paged(func(page string) ([]*pb.Token, string, error) {
				resp, err := tokens.ListTokens(cmd.Context(), &pb.ListTokensRequest{PageToken: page})
				return resp.GetTokens(), resp.GetNextPageToken(), err
			}))
			switch {
			case err != nil:
				return err
			case *asJSON:
				return printJSON(cmd.OutOrStdout(), &pb.ListTokensResponse{Tokens: all})
			case len(all) == 0:
				_, err := fmt.Fprintln(cmd.ErrOrStderr(), "There are no tokens, so callers are taken at their word.")
				return err
			}
			table := newTable(cmd.OutOrStdout(), "ID", "NAME", "ROLE", "CREATED", "REVOKED")
			for _, t := range all {
				revoked := "-"
				if t.GetRevokedAt() != nil {
					revoked = t.GetRevokedAt().AsTime().Format(time.RFC3339)
				}
				table.row(t.GetId(), t.GetName(), enum.Word(t.GetRole()), t.GetCreatedAt().AsTime().Format(time.RFC3339), revoked)
			}
			return table.Flush()
		})
	}
	return cmd
}

func (f tokenFlags) revokeCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "revoke ID", Short: "Revoke a token, on every server within 5 seconds", Args: arguments("ID")}
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		return f.use(cmd, false, func(tokens pb.AccessClient) error {
			resp, err := tokens.RevokeToken(cmd.Context(), &pb.RevokeTokenRequest{Id: args[0]})
			if err != nil {
				return err
			}
			return printResult(cmd, *asJSON, resp.GetToken(), "Revoked "+describeToken(resp.GetToken())+".\n")
		})
	}
	return cmd
}

func describeToken(t *pb.Token) string {
	return safe(fmt.Sprintf("token %s, of %s %s", t.GetId(), enum.Word(t.GetRole()), t.GetName()))
}
