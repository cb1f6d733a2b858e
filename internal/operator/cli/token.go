package cli

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/open"
)

type tokenFlags struct {
	client   *clientFlags
	database *databaseFlags
}

// use gives work the database if the command line names one, and else the server.
func (f tokenFlags) use(cmd *cobra.Command, mayCreate bool, work func(pb.AccessClient) error) error {
	if !f.database.given() {
		c, err := f.client.dial()
		if err != nil {
			return err
		}
		defer c.Close()
		return work(pb.NewAccessClient(c))
	}
	return f.useDatabase(cmd, mayCreate, func(db store.Store) error { return work(databaseTokens{db}) })
}

// useDatabase opens the database that the command line names. Only mayCreate lets a mistyped path become a new one.
func (f tokenFlags) useDatabase(cmd *cobra.Command, mayCreate bool, work func(store.Store) error) error {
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
	return errors.Join(work(db), db.Close())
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

func (f tokenFlags) listCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list", Short: "List the tokens, revoked and expired ones included", Args: arguments()}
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
				cmd.PrintErrln("There are no tokens, so callers are taken at their word.")
				return nil
			}
			table := newTable(cmd.OutOrStdout(), "ID", "NAME", "ROLE", "CREATED", "REVOKED", "EXPIRES")
			for _, t := range all {
				expires := tokenTime(t.GetExpiresAt())
				if expired(t, time.Now()) {
					expires += " (expired)"
				}
				table.row(t.GetId(), t.GetName(), enum.Word(t.GetRole()), tokenTime(t.GetCreatedAt()), tokenTime(t.GetRevokedAt()), expires)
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

func tokenTime(t *timestamppb.Timestamp) string {
	if t == nil {
		return "-"
	}
	return t.AsTime().Format(time.RFC3339)
}

func expired(t *pb.Token, now time.Time) bool {
	return t.GetExpiresAt() != nil && !now.Before(t.GetExpiresAt().AsTime())
}

func describeToken(t *pb.Token) string {
	return safe(fmt.Sprintf("token %s, of %s %s", t.GetId(), enum.Word(t.GetRole()), t.GetName()))
}
