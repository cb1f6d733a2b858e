package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/server/auth"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/open"
)

// tokenKeeper is where the tokens are: behind a server, or in a database opened directly.
type tokenKeeper interface {
	create(context.Context, *pb.CreateTokenRequest) (*pb.CreateTokenResponse, error)
	list(context.Context) ([]*pb.Token, error)
	revoke(ctx context.Context, id string) (*pb.Token, error)
}

type serverTokens struct{ pb.AccessClient }

func (s serverTokens) create(ctx context.Context, req *pb.CreateTokenRequest) (*pb.CreateTokenResponse, error) {
	return s.CreateToken(ctx, req)
}

func (s serverTokens) list(ctx context.Context) ([]*pb.Token, error) {
	return collect(paged(func(page string) ([]*pb.Token, string, error) {
		resp, err := s.ListTokens(ctx, &pb.ListTokensRequest{PageToken: page})
		return resp.GetTokens(), resp.GetNextPageToken(), err
	}))
}

func (s serverTokens) revoke(ctx context.Context, id string) (*pb.Token, error) {
	resp, err := s.RevokeToken(ctx, &pb.RevokeTokenRequest{Id: id})
	return resp.GetToken(), err
}

type databaseTokens struct{ db store.Store }

func (d databaseTokens) create(ctx context.Context, req *pb.CreateTokenRequest) (*pb.CreateTokenResponse, error) {
	return auth.Create(ctx, d.db, req, auth.Identity{})
}

func (d databaseTokens) list(ctx context.Context) ([]*pb.Token, error) { return auth.List(ctx, d.db) }

func (d databaseTokens) revoke(ctx context.Context, id string) (*pb.Token, error) {
	return auth.Revoke(ctx, d.db, id, "")
}

type tokenFlags struct {
	client   *clientFlags
	database *databaseFlags
}

// use gives work the database if the command line names one, and else the server.
// Only mayCreate lets a mistyped path become a new database.
func (f tokenFlags) use(cmd *cobra.Command, mayCreate bool, work func(tokenKeeper) error) error {
	if !f.database.given() {
		c, err := f.client.dial()
		if err != nil {
			return err
		}
		defer c.Close()
		return work(serverTokens{pb.NewAccessClient(c)})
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
		return f.use(cmd, true, func(tokens tokenKeeper) error {
			resp, err := tokens.create(cmd.Context(), req)
			if err != nil {
				return err
			}
			if *asJSON {
				return printJSON(cmd.OutOrStdout(), resp)
			}
			fmt.Fprintf(cmd.ErrOrStderr(), "Created %s. It is shown only this once.\n", describeToken(resp.GetToken()))
			_, err = fmt.Fprintln(cmd.OutOrStdout(), safe(resp.GetSecret()))
			return err
		})
	}
	return cmd
}

func (f tokenFlags) listCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the tokens, revoked ones included", Args: arguments()}
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return f.use(cmd, false, func(tokens tokenKeeper) error {
			all, err := tokens.list(cmd.Context())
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
		return f.use(cmd, false, func(tokens tokenKeeper) error {
			token, err := tokens.revoke(cmd.Context(), args[0])
			if err != nil {
				return err
			}
			if *asJSON {
				return printJSON(cmd.OutOrStdout(), token)
			}
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "Revoked %s.\n", describeToken(token))
			return err
		})
	}
	return cmd
}

func describeToken(t *pb.Token) string {
	return safe(fmt.Sprintf("token %s, of %s %s", t.GetId(), enum.Word(t.GetRole()), t.GetName()))
}
