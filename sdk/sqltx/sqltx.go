// Package sqltx commits a guarded handler's work and a receipt for it in one transaction
// of database/sql, on PostgreSQL, MySQL or MariaDB, so that a verifier, and not a person, can
// tell what a crash left behind. It links no driver, and on PostgreSQL shares its tables with pgtx.
//
// Call [Setup] at start-up, and do each handler's writes in [Run]. Package outbox
// sends messages from the same transaction.
package sqltx

import (
	"context"
	"database/sql"

	"google.golang.org/protobuf/proto"

	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/client/appdb/sqldb"
	"github.com/retryledger/retryledger/internal/client/receipt"
	"github.com/retryledger/retryledger/sdk"
)

// DB is the application's database. Make one at start-up, with [Postgres] or [MySQL].
type DB sqldb.DB

// Postgres is a PostgreSQL database, opened with pgx's stdlib or lib/pq.
func Postgres(db *sql.DB) *DB { return (*DB)(sqldb.Postgres(db)) }

// MySQL is a MySQL or MariaDB database, opened with go-sql-driver/mysql.
//
// Every table in it must be InnoDB's, except those named here, which no handler may write to.
func MySQL(db *sql.DB, unwritten ...string) *DB { return (*DB)(sqldb.MySQL(db, unwritten)) }

// WithIsolation returns a DB whose transactions, in [Run] and in outcome functions, have that level. Every level is safe.
func (db *DB) WithIsolation(level sql.IsolationLevel) *DB {
	return (*DB)((*sqldb.DB)(db).WithIsolation(level))
}

// Run calls fn in a transaction, and commits fn's writes together with a receipt
// that holds its reply. ctx must be a guarded handler's. The handler should
// return what Run returns, and have no effects but fn's writes and guarded calls.
//
// A gRPC handler's fn returns its reply. An HTTP handler's returns one from
// httpguard.Reply, and a guarded function's a *retryledgerv1.Reply with Data.
// If an earlier claim has committed, Run returns that reply without calling fn.
// If the reply is not kept, it returns an error that leaves the operation completed.
//
// An error from fn rolls back. Unless it is a confirmed rejection, or the
// handler has made a guarded call that did not fail, the claim is then released as not applied.
// A serialization failure or a deadlock is Aborted, for the step's owner to retry.
// After a commit, or one whose answer was lost, any error from the handler is
// uncertain until [Verifier] has looked. Run may be called again only after a rollback.
//
// fn should leave the end of the transaction to Run. If it calls Commit all the same, the work
// still happens once, as the receipt is written first. The operation then completes
// if fn returns no error. Otherwise, or after a commit in SQL, it is left to a person.
// So it is if fn fails after a write that MySQL cannot roll back, or after making a temporary
// table on MariaDB, unless a deadlock or a lost connection hides the server's warning.
//
// GORM takes the transaction as a session's ConnPool. Its Transaction then becomes a
// savepoint, and its Begin fails.
func Run[R proto.Message](ctx context.Context, db *DB, fn func(*sql.Tx) (R, error)) (R, error) {
	return receipt.Run(ctx, (*sqldb.DB)(db), fn)
}

// Setup is all that a replica must do before it serves. It calls [Migrate], gives each of
// the steps the [Verifier], and calls [Clean] every few minutes until rl is closed. Each run on those
// steps begins by looking for a receipt, so that a restored ledger repeats none of its guarded calls.
//
// Name only the steps whose handlers do all their writes in [Run]: the verifier takes
// a missing receipt for "not applied". A service that only has an outbox names none.
func Setup(ctx context.Context, rl *sdk.Client, db *DB, steps ...string) error {
	return receipt.Setup(ctx, rl, (*sqldb.DB)(db), steps...)
}

// Verifier settles the operations of a step whose handler uses [Run] on the
// same database. Give it to [sdk.Client.Verify] in every replica, before serving.
//
// With a receipt, the operation is completed. Without one, the verifier first writes a marker
// that keeps each claim in doubt from committing, and then says "not applied". A handler that
// is paused in its transaction holds the marker up, until the database ends that at run_timeout.
// It leaves an operation uncertain in the same cases as pgtx.Verifier.
func Verifier(rl *sdk.Client, db *DB) sdk.Verifier { return receipt.Verifier(rl, (*sqldb.DB)(db)) }

// Clean removes what is no longer needed of the steps that rl's service receives, and returns
// how many receipts that was. Call it every few minutes; replicas may do so at the same time.
func Clean(ctx context.Context, rl *sdk.Client, db *DB) (removed int, err error) {
	return receipt.Clean(ctx, rl, (*sqldb.DB)(db))
}

// Migrate creates the tables of this package and of the outbox. Any number of replicas
// may call it at once, and once the tables exist it needs no right to create any. The role
// needs SELECT, INSERT, UPDATE and DELETE on the receipts.
//
// It refuses, by name, each table or setting that could part a receipt from the handler's writes, or lose it.
// It sees only the tables that the connection's own database has at that moment. [Run]
// checks the settings again in each transaction.
func Migrate(ctx context.Context, db *DB) error { return appdb.Migrate(ctx, (*sqldb.DB)(db)) }

// Schema is the SQL that [Migrate] runs on db, for a migration tool of your own.
func Schema(db *DB) string { return (*sqldb.DB)(db).Engine().Schema() }
