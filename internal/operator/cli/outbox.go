package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/client/outbox"
	"github.com/retryledger/retryledger/internal/operator/explain"
)

// outboxVariable is not the ledger's own, as an outbox is in an application's database.
const outboxVariable = "RETRYLEDGER_OUTBOX_DB"

type outboxFlags struct{ db, urlFile string }

func newOutboxCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "outbox",
		Short: "List, requeue and discard the messages in an application's outbox",
		Long: "List, requeue and discard the messages in an application's outbox. It needs no server,\n" +
			"and prints no payload. A MySQL URL is mysql://USER:PASSWORD@HOST:PORT/DATABASE, with any\n" +
			"parameters of go-sql-driver/mysql. Only a parked message can be requeued or discarded:\n" +
			"any other is named and skipped, and the exit status is 1.",
	}
	f := &outboxFlags{}
	cmd.PersistentFlags().StringVar(&f.db, "db", "", "the postgres:// or mysql:// `URL` of the application's database (default $"+outboxVariable+")")
	cmd.PersistentFlags().StringVar(&f.urlFile, "db-url-file", "", "read that URL from `FILE`")
	cmd.AddCommand(newOutboxListCommand(f), newOutboxRequeueCommand(f), newOutboxDiscardCommand(f))
	return cmd
}

// with runs do on the application's database.
func (f *outboxFlags) with(ctx context.Context, do func(appdb.DB) error) (err error) {
	url := cmp.Or(f.db, os.Getenv(outboxVariable))
	switch {
	case f.db != "" && f.urlFile != "":
		return wrongCall("give --db or --db-url-file, not both")
	case f.urlFile != "":
		if url, err = readDatabaseURL(f.urlFile); err != nil {
			return err
		}
	case blank(url):
		return wrongCall("missing --db: give the postgres:// or mysql:// URL of the application's database, or set %s", outboxVariable)
	}
	db, closeDB, err := openOutbox(ctx, url)
	if err != nil {
		return err
	}
	defer closeDB()
	return do(db)
}

// messageJSON leaves the payload out, as `ops show` does a result.
type messageJSON struct {
	Serial      int64         `json:"serial,string"`
	Destination string        `json:"destination"`
	Scope       string        `json:"scope,omitempty"`
	ID          string        `json:"id"`
	Successor   string        `json:"successor,omitempty"`
	OrderingKey string        `json:"orderingKey,omitempty"`
	References  []asProtoJSON `json:"references,omitempty"`
	WrittenAt   time.Time     `json:"writtenAt"`
	DueAt       time.Time     `json:"dueAt,omitzero"`
	Parked      bool          `json:"parked,omitempty"`
	Tries       int           `json:"tries,omitempty"`
	Waits       int           `json:"waits,omitempty"`
	LastError   string        `json:"lastError,omitempty"`
}

func newOutboxListCommand(f *outboxFlags) *cobra.Command {
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "List the messages that have not finished, oldest first",
		Example: "  retryledger outbox list --db postgres://127.0.0.1/shop --parked",
		Args:    arguments(),
	}
	parked := cmd.Flags().Bool("parked", false, "only those that are parked")
	destination := cmd.Flags().String("destination", "", "only those for this `DESTINATION`")
	asJSON := addJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return f.with(cmd.Context(), func(db appdb.DB) error {
			messages := []messageJSON{}
			for m, err := range outbox.List(cmd.Context(), db) {
				if err != nil {
					return err
				}
				if (m.DueAt.IsZero() || !*parked) && m.Destination == cmp.Or(*destination, m.Destination) {
					messages = append(messages, messageJSON{
						m.Serial, m.Destination, m.Scope, m.ID, m.Successor, m.OrderingKey, asJSONList(m.References),
						m.WrittenAt.UTC(), m.DueAt.UTC(), m.DueAt.IsZero(), m.Tries, m.Waits, m.LastError,
					})
				}
			}
			if *asJSON {
				return printJSON(cmd.OutOrStdout(), map[string][]messageJSON{"messages": messages})
			}
			return printMessages(cmd, messages)
		})
	}
	return cmd
}

func printMessages(cmd *cobra.Command, messages []messageJSON) error {
	if len(messages) == 0 {
		cmd.PrintErrln("No message matches.")
		return nil
	}
	t := newTable(cmd.OutOrStdout(), "SERIAL", "DESTINATION", "SCOPE", "ID", "KEY", "WRITTEN", "NEXT TRY", "TRIES", "LAST ERROR")
	for _, m := range messages {
		id, next := m.ID, explain.Time(m.DueAt)
		if m.Successor != "" {
			id += ", continued as " + m.Successor
		}
		if m.Parked {
			next = "parked"
		}
		t.row(fmt.Sprint(m.Serial), m.Destination, cmp.Or(m.Scope, "-"), id, cmp.Or(m.OrderingKey, "-"),
			explain.Time(m.WrittenAt), next, fmt.Sprint(m.Tries), cmp.Or(m.LastError, "-"))
	}
	return t.Flush()
}

func newOutboxRequeueCommand(f *outboxFlags) *cobra.Command {
	return withSerials(f, outbox.Requeue, "Requeued", &cobra.Command{
		Use:   "requeue SERIAL...",
		Short: "Give parked messages their tries again",
		Long: "Give parked messages their tries again. A message keeps its ID, so an enforced step\n" +
			"deduplicates it until keep_log. After that, or on an observed step, it may run again:\n" +
			"check first that it did not apply.",
	})
}

func newOutboxDiscardCommand(f *outboxFlags) *cobra.Command {
	return withSerials(f, outbox.Discard, "Discarded", &cobra.Command{
		Use:   "discard SERIAL...",
		Short: "Remove parked messages for good, without calling their outcome functions",
	})
}

// withSerials has cmd change each message that its arguments name. One that cannot be changed stops no other.
func withSerials(f *outboxFlags, change func(context.Context, appdb.DB, int64) error, done string, cmd *cobra.Command) *cobra.Command {
	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if len(args) == 0 {
			return wrongCall("missing SERIAL")
		}
		serials := make([]int64, len(args))
		for i, arg := range args {
			if serials[i], err = strconv.ParseInt(arg, 10, 64); err != nil {
				return wrongCall("%.40q is not a serial: give the number that `retryledger outbox list` prints first", arg)
			}
		}
		return f.with(cmd.Context(), func(db appdb.DB) (failures error) {
			// A database that is out of reach is one error, and not one for each message.
			if err := db.Commit(cmd.Context(), func(*appdb.Batch) {}); err != nil {
				return err
			}
			for _, serial := range serials {
				if err := change(cmd.Context(), db, serial); err != nil {
					failures = errors.Join(failures, err)
				} else {
					fmt.Fprintf(cmd.OutOrStdout(), "%s message %d.\n", done, serial)
				}
			}
			return failures
		})
	}
	return cmd
}
