package stack

import (
	"context"
	"database/sql"
	"errors"
	"regexp"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"

	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/pgtx"
	"github.com/retryledger/retryledger/sdk/sqltx"
)

// Tx is a transaction of any kind.
type Tx struct {
	app *App
	pgx pgx.Tx
	sql *sql.Tx
}

var parameter = regexp.MustCompile(`\$\d`)

// Exec runs a statement whose parameters are $1, $2 and so on, in that order.
func (tx Tx) Exec(ctx context.Context, statement string, args ...any) (err error) {
	if tx.pgx != nil {
		_, err = tx.pgx.Exec(ctx, statement, args...)
	} else {
		_, err = tx.sql.ExecContext(ctx, tx.app.Pick(statement, parameter.ReplaceAllString(statement, "?")), args...)
	}
	return err
}

// Int runs a query for one number.
func (tx Tx) Int(ctx context.Context, query string) (n int, err error) {
	if tx.pgx != nil {
		err = tx.pgx.QueryRow(ctx, query).Scan(&n)
	} else {
		err = tx.sql.QueryRowContext(ctx, query).Scan(&n)
	}
	return n, err
}

// Commit calls the driver's.
func (tx Tx) Commit() error {
	if tx.pgx != nil {
		return tx.pgx.Commit(context.Background())
	}
	return tx.sql.Commit()
}

// Rollback calls the driver's.
func (tx Tx) Rollback() error {
	if tx.pgx != nil {
		return tx.pgx.Rollback(context.Background())
	}
	return tx.sql.Rollback()
}

// Begin starts a transaction of the application's own.
func (a *App) Begin(ctx context.Context) (tx Tx, err error) {
	if tx.app = a; a.Kind == Pgx {
		tx.pgx, err = a.Pool.Begin(ctx)
	} else {
		tx.sql, err = a.SQL.BeginTx(ctx, nil)
	}
	return tx, err
}

// Transact commits f in a transaction of the application's own.
func (a *App) Transact(ctx context.Context, f func(Tx) error) error {
	tx, err := a.Begin(ctx)
	if err != nil {
		return err
	}
	if err := f(tx); err != nil {
		return errors.Join(err, tx.Rollback())
	}
	return tx.Commit()
}

// Run is pgtx's or sqltx's.
func Run[R proto.Message](ctx context.Context, a *App, fn func(Tx) (R, error)) (R, error) {
	if a.Kind == Pgx {
		return pgtx.Run(ctx, a.Pool, func(tx pgx.Tx) (R, error) { return fn(Tx{app: a, pgx: tx}) })
	}
	return sqltx.Run(ctx, a.DB, func(tx *sql.Tx) (R, error) { return fn(Tx{app: a, sql: tx}) })
}

// Setup is pgtx's or sqltx's.
func (a *App) Setup(ctx context.Context, rl *sdk.Client, steps ...string) error {
	if a.Kind == Pgx {
		return pgtx.Setup(ctx, rl, a.Pool, steps...)
	}
	return sqltx.Setup(ctx, rl, a.DB, steps...)
}

// Migrate is pgtx's or sqltx's.
func (a *App) Migrate(ctx context.Context) error {
	if a.Kind == Pgx {
		return pgtx.Migrate(ctx, a.Pool)
	}
	return sqltx.Migrate(ctx, a.DB)
}

// Schema is pgtx's or sqltx's.
func (a *App) Schema() string {
	if a.Kind == Pgx {
		return pgtx.Schema()
	}
	return sqltx.Schema(a.DB)
}

// Verifier is pgtx's or sqltx's.
func (a *App) Verifier(rl *sdk.Client) sdk.Verifier {
	if a.Kind == Pgx {
		return pgtx.Verifier(rl, a.Pool)
	}
	return sqltx.Verifier(rl, a.DB)
}

// Clean is pgtx's or sqltx's.
func (a *App) Clean(ctx context.Context, rl *sdk.Client) (int, error) {
	if a.Kind == Pgx {
		return pgtx.Clean(ctx, rl, a.Pool)
	}
	return sqltx.Clean(ctx, rl, a.DB)
}
