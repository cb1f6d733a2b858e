package pgxdb

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/retryledger/retryledger/internal/client/appdb"
)

// lent is the transaction as the application gets it. A commit of its own would have no receipt.
type lent struct{ owner *tx }

var errEnded = fmt.Errorf("pgtx: %w", appdb.ErrEnded)

func (lent) Commit(context.Context) error   { return errEnded }
func (lent) Rollback(context.Context) error { return errEnded }

// inner is pgx's transaction. It waits for one that is closing, so that a handler which uses it after Run gets pgx's error and no race.
func (l lent) inner() pgx.Tx {
	l.owner.closing.Wait()
	return l.owner.tx
}

func (l lent) Begin(ctx context.Context) (pgx.Tx, error) { return l.inner().Begin(ctx) }
func (l lent) LargeObjects() pgx.LargeObjects            { return l.inner().LargeObjects() }
func (l lent) Conn() *pgx.Conn                           { return l.inner().Conn() }

func (l lent) CopyFrom(ctx context.Context, table pgx.Identifier, columns []string, rows pgx.CopyFromSource) (int64, error) {
	return l.inner().CopyFrom(ctx, table, columns, rows)
}

func (l lent) SendBatch(ctx context.Context, b *pgx.Batch) pgx.BatchResults {
	return l.inner().SendBatch(ctx, b)
}

func (l lent) Prepare(ctx context.Context, name, sql string) (*pgconn.StatementDescription, error) {
	return l.inner().Prepare(ctx, name, sql)
}

func (l lent) Exec(ctx context.Context, sql string, args ...any) (pgconn.CommandTag, error) {
	tag, err := l.inner().Exec(ctx, sql, args...)
	// COMMIT AND CHAIN leaves no moment at which the connection is idle.
	if err == nil && (tag.String() == "COMMIT" || l.Conn().PgConn().TxStatus() == idle) {
		l.owner.ended = true
	}
	return tag, err
}

func (l lent) Query(ctx context.Context, sql string, args ...any) (pgx.Rows, error) {
	return l.inner().Query(ctx, sql, args...)
}

func (l lent) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	return l.inner().QueryRow(ctx, sql, args...)
}
