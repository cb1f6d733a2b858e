package cli

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/operator/verdictfile"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/keyring"
	"github.com/retryledger/retryledger/internal/protocol/textfile"
	"github.com/retryledger/retryledger/ledger"
)

// resolver holds the flags of ops resolve.
type resolver struct {
	server                      *clientFlags
	scope, as, why, reply, from string
	version                     int64
	dryRun, force               bool
	by                          func() string
	asJSON                      *bool
	// keys is nil without --key-ring.
	keys *keyring.Ring
}

func newOpsResolveCommand(server *clientFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "resolve {STEP ID --as VERDICT --why TEXT | --from FILE}",
		Short: "Give a verdict on an uncertain operation, or on a file of them",
		Long: `Record what you found in the real world, with who you are and your evidence.

  completed    the work applied
  not-applied  nothing applied, and the owner may try again
  failed       nothing applied, and this ID must never run
  cancelled    for one that is pending, not applied or not yet seen: it must never run

A verdict cannot be taken back. Give --version as 'ops show' printed it before
you looked: the verdict is then refused if the operation has changed since.
But once an uncertain operation has been denied, completed is logged whatever
its version, as a contradiction.

--from takes the CSV of 'ops list --csv' with its verdict, why and reply columns
filled in; --as and --why then stand in for empty cells. Rows with no verdict
are left alone, and running a file again is harmless. The CSV may be saved with
any usual separator and encoding, and with further rows or columns, but not as
.xlsx. A row that is skipped makes the exit status 1.

--force overrides two refusals, and the log says so. With not-applied or failed
it denies an operation although a call that its handler made may have applied.
With completed it records work that the ledger never doubted, or has forgotten,
as after a restore.

A reply must be JSON. Nothing checks that it fits the method, and a step with
store_result: false drops it. Where the services use a key ring, a reply needs
the same one as --key-ring.`,
		Example: `  retryledger ops resolve checkout/charge order-8472 --version 5120977 --as completed \
      --why 'charge ch_81 is in the payments table' --reply '{"chargeId": "ch_81"}'
  retryledger ops resolve --from verdicts.csv --dry-run`,
	}
	r := &resolver{server: server, by: addByFlag(cmd), asJSON: addJSONFlag(cmd)}
	flags := cmd.Flags()
	flags.StringVar(&r.scope, "scope", "", "the operation's `SCOPE`, if it has one")
	flags.StringVar(&r.as, "as", "", "the `VERDICT`: completed, not-applied, failed or cancelled")
	flags.StringVar(&r.why, "why", "", "the evidence, as `TEXT` of up to 1,024 bytes")
	flags.Int64Var(&r.version, "version", 0, "the version `N` that you examined (default: the current one)")
	flags.StringVar(&r.reply, "reply", "", "with completed: the reply that callers get, as `JSON` or @FILE")
	flags.StringVar(&r.from, "from", "", "read verdicts from this CSV `FILE`, or - for standard input")
	keyRing := flags.String("key-ring", "", "encrypt replies with the encryption keys in `FILE`")
	flags.BoolVar(&r.dryRun, "dry-run", false, "say what would be recorded, and record nothing")
	flags.BoolVar(&r.force, "force", false, "deny an operation over its child, or complete one that the ledger does not doubt or know")
	cmd.RunE = server.connected(func(cmd *cobra.Command, c *client, args []string) error {
		defaults := verdictfile.Defaults{Why: strings.TrimSpace(r.why)}
		if flags.Changed("as") {
			var err error
			if defaults.Kind, err = explain.ParseVerdict(r.as); err != nil {
				return wrongCall("--as: %w", err)
			}
		}
		if flags.Changed("key-ring") {
			if err := r.readKeys(*keyRing); err != nil {
				return fmt.Errorf("--key-ring: %w", err)
			}
		}
		if !flags.Changed("from") {
			return r.resolveOne(cmd, c, args, defaults)
		}
		if len(args) > 0 || flags.Changed("scope") || flags.Changed("version") || flags.Changed("reply") {
			return wrongCall("with --from, each row gives its own step, ID, scope, version and reply")
		}
		return r.resolveFile(cmd, c, defaults)
	})
	return cmd
}

// result makes the Result that replays a reply, given as JSON, to the callers of one operation.
func (r *resolver) result(key *pb.OperationKey, reply string) (*pb.Result, error) {
	if !utf8.ValidString(reply) {
		return nil, errors.New("the reply is not UTF-8")
	}
	if err := json.Unmarshal([]byte(reply), new(json.RawMessage)); err != nil {
		return nil, fmt.Errorf("the reply is not valid JSON: %w", err)
	}
	result, err := r.keys.Encode(key, &pb.Reply{Kind: &pb.Reply_Json{Json: reply}})
	if err != nil {
		return nil, err
	}
	if size := len(result.GetData()); size > ident.MaxResult {
		return nil, fmt.Errorf("the reply takes %d bytes, over the limit of %d", size, ident.MaxResult)
	}
	return result, nil
}

// request makes a row's request, and checks it as the server will.
func (r *resolver) request(row verdictfile.Row) (*pb.BatchItem, error) {
	req := &pb.ResolveRequest{
		Key: row.Key, Token: []byte(rand.Text()), Kind: row.Kind, ExaminedVersion: row.Version,
		By: r.by(), Why: row.Why, DryRun: r.dryRun, Force: r.force,
	}
	if !utf8.ValidString(req.By + req.Why) {
		return nil, errors.New("--by and --why must be UTF-8")
	}
	var err error
	if row.Reply != "" {
		if row.Kind != pb.VerdictKind_VERDICT_KIND_COMPLETED {
			return nil, fmt.Errorf("only the verdict completed takes a reply, and this one is %s", explain.Verdict(row.Kind))
		}
		if req.Result, err = r.result(row.Key, row.Reply); err != nil {
			return nil, err
		}
	}
	item := &pb.BatchItem{Request: &pb.BatchItem_Resolve{Resolve: req}}
	_, err = ledger.NewCommand(item)
	return item, err
}

// row reads the one verdict that the command line gives.
func (r *resolver) row(cmd *cobra.Command, args []string, given verdictfile.Defaults) (verdictfile.Row, error) {
	key, err := operationKey(args, r.scope)
	row := verdictfile.Row{Key: key, Version: r.version, Kind: given.Kind, Why: given.Why, Reply: r.reply}
	switch {
	case err != nil:
		return row, err
	case row.Kind == pb.VerdictKind_VERDICT_KIND_UNSPECIFIED:
		return row, wrongCall("missing --as: completed, not-applied, failed or cancelled")
	case row.Why == "":
		return row, wrongCall("missing --why: the evidence goes into the operation's log")
	case cmd.Flags().Changed("version") && row.Version <= 0:
		return row, wrongCall("--version must be the version that `ops show` printed")
	}
	if name, ok := strings.CutPrefix(r.reply, "@"); ok {
		data, err := readInput(cmd, name)
		if err == nil {
			row.Reply, err = textfile.Decode(data)
		}
		if err != nil {
			return row, fmt.Errorf("--reply: %w", err)
		}
	}
	if row.Reply = strings.TrimSpace(row.Reply); row.Reply == "" && cmd.Flags().Changed("reply") {
		return row, wrongCall("--reply is empty")
	}
	return row, nil
}

func (r *resolver) resolveOne(cmd *cobra.Command, c *client, args []string, given verdictfile.Defaults) error {
	row, err := r.row(cmd, args, given)
	if err != nil {
		return err
	}
	// An ID can be cancelled before its first request arrives, and forgotten work can be recorded.
	recovers := r.force && row.Kind == pb.VerdictKind_VERDICT_KIND_COMPLETED
	before, err := c.status(cmd.Context(), row.Key)
	unseen := unknownOperation(err) && (recovers || row.Kind == pb.VerdictKind_VERDICT_KIND_CANCELLED) && row.Version == 0
	if err != nil && !unseen {
		return err
	}
	if row.Version == 0 {
		row.Version = before.GetOperation().GetVersion()
	}
	item, err := r.request(row)
	if err != nil {
		return wrongCall("%w", err)
	}
	if row.Reply != "" {
		if err := r.checkKeys(before.GetOperation()); err != nil {
			return fmt.Errorf("nothing was recorded: %w", err)
		}
		if !unseen {
			r.warnOfUnkeyed(cmd, before.GetOperation())
		}
	}
	show := explain.Show(row.Key).Line(r.server.repeatable()...)
	resp, err := c.ledger.Resolve(cmd.Context(), item.GetResolve())
	if accessDenied(err) {
		return fmt.Errorf("nothing was recorded: %w", err)
	}
	if err != nil && before.GetOperation().GetSuccessor() != "" && row.Kind == pb.VerdictKind_VERDICT_KIND_COMPLETED {
		return fmt.Errorf("%w\nRun this command again: even if the verdict was recorded, the operation's successor may not have been stopped", err)
	}
	if err != nil {
		return fmt.Errorf("%w\nTo see whether the verdict was recorded:\n  %s", err, show)
	}
	if *r.asJSON {
		if err := printJSON(cmd.OutOrStdout(), resp); err != nil {
			return err
		}
	}
	answer := resp.GetAnswer()
	if answer.GetDecision() != pb.Decision_DECISION_RECORDED {
		return fmt.Errorf("the verdict on %s was refused\n%s\n  %s", explain.Key(row.Key),
			wrap(safe(explain.Refusal(row.Kind, resp, before.GetNow().AsTime())), ""), show)
	}
	if unseen {
		cmd.PrintErrln(wrap("The ledger had no record of this operation. The verdict keeps exactly this step, scope and ID "+
			"from running in future, so check their spelling.", ""))
	}
	if twin := answer.GetDuplicateOf(); twin != "" {
		cmd.PrintErrln(wrap(fmt.Sprintf("It seemed to repeat %q. Cancelling does not stop that one, which may have applied.", twin), ""))
	}
	if resp.GetContradiction() {
		cmd.PrintErrf("%s\n  %s\n", wrap(safe(explain.Contradiction(answer.GetSuccessor())), ""), show)
	}
	if *r.asJSON {
		return nil
	}
	if v := resp.GetStanding(); v != nil {
		_, err = fmt.Fprintf(cmd.OutOrStdout(), "Nothing was recorded: %s was already cancelled.\n%s\n", safe(explain.Key(row.Key)), wrap(safe(explain.Standing(v)), ""))
		return err
	}
	format := "Recorded %s: %s is now %s.\n"
	if r.dryRun {
		format = "Dry run: %s would be recorded, and %s would be %s.\n"
	}
	_, err = fmt.Fprintf(cmd.OutOrStdout(), format, explain.Verdict(row.Kind), safe(explain.Key(row.Key)), enum.Name(answer.GetState()))
	return err
}
