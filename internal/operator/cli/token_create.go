package cli

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/duration"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/textfile"
	"github.com/retryledger/retryledger/internal/server/auth"
	"github.com/retryledger/retryledger/internal/server/store"
)

const roleWords = "service, author, viewer, deployer or operator"

func (f tokenFlags) createCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "create NAME --role service|author|viewer|deployer|operator",
		Short: "Create a token for a service or a person, and print it once",
		Long: "Create an access token, and print its secret once. A service's NAME is the one that its\n" +
			"agreements use. Through a server, a ledger's first access token must be an operator's.\n" +
			"An access token stays valid when the one that made it expires or is revoked.",
		Example: "  retryledger token create support --role viewer --expires 30d\n" +
			"  retryledger token create oncall --role operator --db-url-file db.url --from-file oncall.token",
		Args: arguments("NAME"),
	}
	flags := cmd.Flags()
	role := flags.String("role", "", "the token's `ROLE`: "+roleWords)
	expires := flags.String("expires", "", "end the token after this `DURATION`, such as 12h or 30d (default: never)")
	fromFile := flags.String("from-file", "", "take the secret from `FILE`, and change nothing if the token exists; needs a database")
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		grant := auth.Grant{Name: args[0], Role: enum.Named[pb.Role](strings.ToUpper(*role))}
		if grant.Role == pb.Role_ROLE_UNSPECIFIED {
			return wrongCall("--role must be %s", roleWords)
		}
		// A script's unset variable must not make a token that lasts for ever.
		if flags.Changed("expires") {
			if grant.Lifetime, err = duration.Parse(*expires); err != nil {
				return wrongCall("--expires: %v", err)
			} else if grant.Lifetime == 0 {
				return wrongCall("--expires must be above zero; leave it out for a token that never expires")
			}
		}
		if flags.Changed("from-file") {
			return f.adopt(cmd, grant, *fromFile, *asJSON)
		}
		return f.use(cmd, true, func(tokens pb.AccessClient) error {
			resp, err := createToken(cmd.Context(), tokens, grant)
			if err != nil {
				return err
			}
			if !*asJSON {
				cmd.PrintErrf("Created %s.%s It is shown only this once.\n", describeToken(resp.GetToken()), describeExpiry(resp.GetToken()))
			}
			return printResult(cmd, *asJSON, resp, safe(resp.GetSecret())+"\n")
		})
	}
	return cmd
}

func createToken(ctx context.Context, tokens pb.AccessClient, g auth.Grant) (*pb.CreateTokenResponse, error) {
	if g.Lifetime == 0 {
		return tokens.CreateToken(ctx, &pb.CreateTokenRequest{Name: g.Name, Role: g.Role})
	}
	made, err := tokens.CreateExpiringToken(ctx, &pb.CreateExpiringTokenRequest{Name: g.Name, Role: g.Role, Lifetime: durationpb.New(g.Lifetime)})
	return &pb.CreateTokenResponse{Token: made.GetToken(), Secret: made.GetSecret()}, err
}

// adopt makes a token of the secret in a file. It prints no secret, as its output is a job's log. A token
// that has ended is no error, or revoking an installation's first token would fail every later upgrade.
func (f tokenFlags) adopt(cmd *cobra.Command, grant auth.Grant, file string, asJSON bool) error {
	switch {
	case blank(file):
		return emptyFlag("from-file")
	case !f.database.given():
		return wrongCall("--from-file needs --db or --db-url-file: a server makes its own secrets")
	}
	secret, err := textfile.Read(file)
	if secret = strings.TrimSpace(secret); err == nil {
		err = auth.CheckSecret(secret)
	}
	if err != nil {
		return fmt.Errorf("--from-file: %w", err)
	}
	return f.useDatabase(cmd, true, func(db store.Store) error {
		token, created, err := auth.Adopt(cmd.Context(), db, grant, secret)
		if err != nil {
			return err
		}
		const replace = " For one that works, put a new secret in the file."
		text := "Nothing to change: the secret is that of " + describeToken(token) + "."
		switch {
		case created:
			text = "Created " + describeToken(token) + "." + describeExpiry(token)
		case token.GetRevokedAt() != nil:
			text += " It was revoked at " + tokenTime(token.GetRevokedAt()) + "." + replace
		case expired(token, db.Now()):
			text += " It expired at " + tokenTime(token.GetExpiresAt()) + "." + replace
		default:
			text += describeExpiry(token)
		}
		return printResult(cmd, asJSON, &pb.CreateTokenResponse{Token: token}, text+"\n")
	})
}

func describeExpiry(t *pb.Token) string {
	if t.GetExpiresAt() == nil {
		return ""
	}
	return " It expires at " + tokenTime(t.GetExpiresAt()) + "."
}
