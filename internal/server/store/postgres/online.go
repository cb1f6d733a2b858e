package postgres

import (
	"context"
	"errors"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/retryledger/retryledger/internal/server/store/schema"
)

// concurrentIndex finds a statement that cannot run in a transaction, with its index and its table.
var concurrentIndex = regexp.MustCompile(`CREATE INDEX CONCURRENTLY (\w+) ON (\w+)[^;]*;`)

// Calls queue behind a statement that waits to lock the whole table, so it soon gives up. The
// weaker lock holds up no call, and may wait long enough for autovacuum to make way.
const beforeAltering = enterLedgerSchema + `;
	LOCK TABLE retryledger_operations IN SHARE UPDATE EXCLUSIVE MODE;
	SET LOCAL lock_timeout = '100ms';
`

// applyOnline applies a migration while servers use the ledger. It works on a connection
// of its own, since lock must stay open. If it is cut short, it can be run again.
func (s *Store) applyOnline(ctx context.Context, lock pgx.Tx, m schema.Migration) error {
	// A statement without arguments also ends the snapshot of the last, for which a build would wait.
	if _, err := lock.Exec(ctx, `SET LOCAL idle_in_transaction_session_timeout = 0`); err != nil {
		return err
	}
	conn, err := pgx.ConnectConfig(ctx, s.pool.Config().ConnConfig)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	err = pgx.BeginTxFunc(ctx, conn, readCommitted, func(tx pgx.Tx) error {
		// Citus sends its workers the whole text in which it finds a statement, so each goes alone.
		for statement := range strings.SplitSeq(beforeAltering+concurrentIndex.ReplaceAllString(m.SQL, ""), ";\n") {
			if _, err := tx.Exec(ctx, statement); err != nil {
				return err
			}
		}
		return nil
	})
	if hasCode(err, lockNotAvailable) {
		return errLocked
	} else if err != nil {
		return err
	}
	for _, match := range concurrentIndex.FindAllStringSubmatch(m.SQL, -1) {
		if err := buildIndex(ctx, conn, match[0], match[1], match[2]); err != nil {
			return err
		}
	}
	return noteApplied(ctx, lock, m)
}

// buildIndex keeps an index that is whole, and replaces one whose build failed.
func buildIndex(ctx context.Context, conn *pgx.Conn, create, index, table string) error {
	var (
		name  string
		whole bool
	)
	err := conn.QueryRow(ctx, `SELECT oid::regclass::text, indisvalid FROM pg_index JOIN pg_class ON oid = indexrelid
		WHERE relname = $1 AND indrelid = to_regclass($2)`, index, table).Scan(&name, &whole)
	switch {
	case errors.Is(err, pgx.ErrNoRows):
	case err != nil || whole:
		return err
	default:
		if _, err := conn.Exec(ctx, `DROP INDEX CONCURRENTLY `+name); err != nil {
			return err
		}
	}
	_, err = conn.Exec(ctx, create)
	return err
}
