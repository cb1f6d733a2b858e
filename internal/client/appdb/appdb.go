// Package appdb is the application's own database, as receipts and the outbox need it.
// It links no driver: packages pgxdb and sqldb supply one.
package appdb

import (
	"context"
	"fmt"
	"time"
)

// DB is a pool of connections.
type DB interface {
	// Name is the public package that the application reached it through, for errors.
	Name() string
	Engine() Engine
	// Check refuses a database that cannot keep a receipt with a handler's writes.
	Check(ctx context.Context) error
	// Fault says what an error of this database means.
	Fault(err error) Fault

	// Commit runs the statements that queue adds in one transaction, in which each
	// sees what was committed before it, whatever the database's default isolation.
	// Rows that callbacks read count only if it returns nil.
	Commit(ctx context.Context, queue func(*Batch)) error
	// CommitDurably is Commit, but returns nil only once no crash or failover can lose what
	// the transaction wrote and read. witness is called after the callbacks.
	CommitDurably(ctx context.Context, queue func(*Batch), witness func() Witness) error
	// Begin starts a transaction to lend to the application's code.
	Begin(ctx context.Context, opts TxOptions) (Tx, error)
	// Pipelines reports whether a [Tx] sends its last statements and its commit in one write,
	// and lends a handle that refuses to commit.
	Pipelines() bool
}

// Witness is statements that write to a row and change nothing, to give a commit something to wait
// for: a standby that has that commit has all that came before. It is empty if nothing rests on the transaction.
type Witness []string

// LockWait is how long a statement of [DB.Commit] waits for a lock. A commit under way is over
// in moments. Past this, the work is left for its next turn and the connection is freed for others.
const LockWait = 5 * time.Second

// TxOptions are the options of [DB.Begin].
type TxOptions struct {
	// Idle is how long the transaction may do nothing before the database ends it,
	// so that a paused process cannot keep its locks for ever. Zero is no limit.
	Idle time.Duration
	// ReadCommitted overrides the application's isolation level.
	ReadCommitted bool
}

// Runner runs statements in a transaction that is open.
type Runner interface {
	Engine() Engine
	Run(ctx context.Context, queue func(*Batch)) error
}

// Tx is a transaction that the application's code takes part in. It must be closed.
type Tx interface {
	Runner
	// Lend comes just before the application's code gets the [Handle].
	Lend(ctx context.Context) error
	// TakeBack follows that code, and returns its error. It returns
	// an Ended too unless all its writes can still be rolled back.
	TakeBack(ctx context.Context, workErr error) (*Ended, error)
	// Commit commits, as durably as the application's settings say.
	Commit(ctx context.Context) error
	// CommitDurably runs the last statements, and commits to disk. If a standby
	// may lack the commit, the error is [ErrUnconfirmed].
	CommitDurably(ctx context.Context, last func(*Batch), witness Witness) error
	// Close rolls back what was not committed, and frees the connection. It may be called again.
	Close(ctx context.Context)
}

// Handle is tx as its driver's type, if that is H.
func Handle[H any](tx Tx) (handle H, ok bool) {
	lender, ok := tx.(interface{ Handle() H })
	if ok {
		handle = lender.Handle()
	}
	return handle, ok
}

// Ended is what is known of a transaction that ended while it was lent. Only
// the rows that it held can tell whether it committed.
type Ended struct {
	// ByHandle means that the borrower's Commit or Rollback ended it. If it
	// committed, none of the borrower's writes can have come after that.
	ByHandle bool
	// StrayWrites, if set, is why some of the borrower's writes may stay, even if the transaction did not commit.
	StrayWrites error
	// Lost is the error of a connection that broke.
	Lost error
}

// Scan reads the columns of a row.
type Scan func(into ...any) error

// Batch is statements to run in order. Their parameters are $1, $2 and so on, on every engine.
type Batch struct{ Statements []Statement }

// Statement is one of a [Batch].
type Statement struct {
	SQL  string
	Args []any
	// Row, if set, is called for each row. On MySQL it may add to the batch.
	Row func(Scan) error
	// Changed, if set, has the number of rows that the statement changes added to it.
	Changed *int
}

// Exec adds a statement.
func (b *Batch) Exec(sql string, args ...any) { b.Count(nil, sql, args...) }

// Count adds a statement that changes each row that it finds, and adds their number to n.
func (b *Batch) Count(n *int, sql string, args ...any) {
	b.Statements = append(b.Statements, Statement{SQL: sql, Args: args, Changed: n})
}

// Query adds a statement that returns rows.
func (b *Batch) Query(row func(Scan) error, sql string, args ...any) {
	b.Statements = append(b.Statements, Statement{SQL: sql, Args: args, Row: row})
}

// Into reads a row into variables.
func Into(columns ...any) func(Scan) error {
	return func(scan Scan) error { return scan(columns...) }
}

// Errorf makes an error that begins with the name of db's package.
func Errorf(db DB, format string, args ...any) error {
	return fmt.Errorf("%s: %w", db.Name(), fmt.Errorf(format, args...))
}

// EndTime is how long a transaction whose fate is decided may take to end.
const EndTime = 2 * time.Second

// EndContext is the context in which to end a transaction, even if ctx has ended.
func EndContext(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(context.WithoutCancel(ctx), EndTime)
}
