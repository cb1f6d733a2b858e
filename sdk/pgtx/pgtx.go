// Package pgtx commits a guarded handler's work and a receipt for it in one
// transaction of the application's own PostgreSQL, so that a verifier, and not
// a person, can tell what a crash left behind.
//
// Call [Setup] at start-up, and do each handler's writes in [Run]. Package outbox
// sends messages from the same transaction.
package pgtx

import (
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/protobuf/proto"

	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/client/appdb/pgxdb"
	"github.com/retryledger/retryledger/internal/client/receipt"
	"github.com/retryledger/retryledger/sdk"
)

// Run calls fn in a transaction, and commits fn's writes together with a receipt
// that holds its reply. ctx must be a guarded handler's. The handler should
// return what Run returns, and have no effects but fn's writes and guarded calls.
//
// A gRPC handler's fn returns its reply. An HTTP handler's returns one from
// httpguard.Reply, and a guarded function's a *retryledgerv1.Reply with Data.
// If an earlier claim has committed, even one that a restored ledger has
// forgotten, Run returns that reply without calling fn. If the reply is not kept,
// it returns an error that leaves the operation completed. If the forgotten claim had
// another request, it returns PAYLOAD_CHANGED, and the operation waits for a person. The
// two count as the same if they cannot be compared, as after the key ring's first key changed.
//
// An error from fn rolls back. Unless it is a confirmed rejection, or the
// handler has made a guarded call that did not fail, the claim is then released as not applied.
// After a commit, or one whose answer was lost, any error from the handler is
// uncertain until [Verifier] has looked. Run may be called again only after a rollback.
//
// fn must not end the transaction. It may begin with SET TRANSACTION to choose
// an isolation level, and every level is safe. A serialization failure or a deadlock is Aborted,
// for the step's owner to retry. Any other error with no status is Unknown, which by default
// ends the round. PostgreSQL ends a transaction that idles for what was left of run_timeout.
//
// A receipt holds the reply as the ledger would, with the gRPC metadata that was set before the
// commit. It also holds the fingerprint, and the step, scope and ID in the clear. In observe
// mode a duplicate commits too.
func Run[R proto.Message](ctx context.Context, pool *pgxpool.Pool, fn func(pgx.Tx) (R, error)) (R, error) {
	return receipt.Run(ctx, pgxdb.New(pool), fn)
}

// Setup is all that a replica must do before it serves. It calls [Migrate], gives each of
// the steps the [Verifier], and calls [Clean] every few minutes until rl is closed. Each run on those
// steps begins by looking for a receipt, so that a restored ledger repeats none of its guarded calls.
//
// Name only the steps whose handlers do all their writes in [Run]: the verifier takes
// a missing receipt for "not applied". A service that only has an outbox names none.
func Setup(ctx context.Context, rl *sdk.Client, pool *pgxpool.Pool, steps ...string) error {
	return receipt.Setup(ctx, rl, pgxdb.New(pool), steps...)
}

// Verifier settles the operations of a step whose handler uses [Run] on the
// same database. Give it to [sdk.Client.Verify] in every replica, before serving.
//
// With a receipt, the operation is completed with its reply. Without one, the
// verifier first writes a marker that makes each claim in doubt fail at its
// commit, so "not applied" is proved without waiting for that claim, unless it
// has begun a guarded call. Later claims are not affected. On a standby the
// marker fails, and nothing is settled; nor is anything while a synchronous
// standby may lack the receipt or the marker.
//
// It never says "not applied" in observe mode, of a claim made by a process with
// no verifier, or while a guarded call that the handler made may have applied.
// A call that cannot be traced, such as one on a step with sender "*", rules
// "not applied" out for the operation whose handler made it.
//
// An observed call leaves even if the ledger cannot list it. So "not applied" is also ruled out
// after a crash, while any step is observed that this service sends or forwards, that is its own
// function, or that names the handler's step as its parent. A call on any other observed step
// fails if it cannot be listed: give such a step a parent to have its calls never held back.
func Verifier(rl *sdk.Client, pool *pgxpool.Pool) sdk.Verifier {
	return receipt.Verifier(rl, pgxdb.New(pool))
}

// Clean removes what is no longer needed of the steps that rl's service receives,
// and returns how many receipts that was. Call it every few minutes; replicas may
// do so at the same time.
//
// A receipt goes once it is older than keep_log and the ledger has purged its
// operation. Its reply goes after keep_result, or once the operation is erased.
// Markers stay, because nothing proves that a silent claimant will never wake. You may
// delete those that are older than your oldest running process, if their operations are settled.
//
// An operation that the ledger has forgotten cannot be erased, so its reply stays until keep_result.
func Clean(ctx context.Context, rl *sdk.Client, pool *pgxpool.Pool) (removed int, err error) {
	return receipt.Clean(ctx, rl, pgxdb.New(pool))
}

// Migrate creates the tables of this package and of the outbox, in the first
// schema of the pool's search path. Any number of replicas may call it at once.
// Once the tables exist it needs no right to create or alter any: it adds the
// columns and indexes that they lack only if it may. The role needs only SELECT,
// INSERT and DELETE on the receipts.
//
// It refuses to create them while another schema has them, unless the search
// path was set to that end, in the URL or for the role.
func Migrate(ctx context.Context, pool *pgxpool.Pool) error {
	return appdb.Migrate(ctx, pgxdb.New(pool))
}

// Schema is the SQL that [Migrate] runs, for a migration tool of your own. It
// also brings the tables of an earlier release up to date.
func Schema() string { return appdb.Postgres.Schema() }
