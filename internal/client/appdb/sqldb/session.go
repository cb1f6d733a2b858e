package sqldb

import (
	"context"
	"database/sql"
	"database/sql/driver"

	"github.com/retryledger/retryledger/internal/client/appdb"
)

// session is a connection, for the length of one transaction.
type session struct {
	db   *DB
	conn *sql.Conn
	// on is conn, or the sql.Tx that has it.
	on interface {
		ExecContext(context.Context, string, ...any) (sql.Result, error)
		QueryContext(context.Context, string, ...any) (*sql.Rows, error)
	}
	// open means that a transaction may be left to roll back.
	open bool
	// standby means that a commit counts only once a standby has it.
	standby bool
	// undo is the statements that give the connection its own settings back.
	undo []string
}

func (d *DB) connect(ctx context.Context) (*session, error) {
	conn, err := d.pool.Conn(ctx)
	return &session{db: d, conn: conn, on: conn, open: true}, err
}

// release leaves the connection as it was found, or else closes it.
func (s *session) release(ctx context.Context) {
	ctx, cancel := appdb.EndContext(ctx)
	defer cancel()
	if s.open {
		s.undo = append([]string{`ROLLBACK`}, s.undo...)
	}
	if s.exec(ctx, s.undo...) != nil {
		_ = s.conn.Raw(func(any) error { return driver.ErrBadConn })
	}
	_ = s.conn.Close()
}

func (s *session) Engine() appdb.Engine { return s.db.Engine() }

func (s *session) Run(ctx context.Context, queue func(*appdb.Batch)) error {
	var b appdb.Batch
	queue(&b)
	for len(b.Statements) > 0 { // A callback may add more.
		next := b.Statements[0]
		b.Statements = b.Statements[1:]
		if err := s.run(ctx, next); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) run(ctx context.Context, statement appdb.Statement) error {
	text, args := s.db.dialect.bind(statement.SQL, statement.Args)
	for i, arg := range args {
		if bytes, ok := arg.([]byte); ok && bytes == nil {
			args[i] = nil // Some drivers would send an empty string.
		}
	}
	if statement.Row != nil {
		return s.query(ctx, statement.Row, text, args...)
	}
	result, err := s.on.ExecContext(ctx, text, args...)
	if err != nil || statement.Changed == nil {
		return appdb.Advise(err)
	}
	n, err := result.RowsAffected()
	*statement.Changed += int(n)
	return err
}

func (s *session) exec(ctx context.Context, statements ...string) error {
	for _, text := range statements {
		if _, err := s.on.ExecContext(ctx, text); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) query(ctx context.Context, row func(appdb.Scan) error, text string, args ...any) error {
	rows, err := s.on.QueryContext(ctx, text, args...)
	if err != nil {
		return appdb.Advise(err)
	}
	defer rows.Close()
	for rows.Next() {
		if err := row(rows.Scan); err != nil {
			return err
		}
	}
	return appdb.Advise(rows.Err())
}

// makeDurable also checks the tables until they have passed, as an application need not call Migrate.
func (s *session) makeDurable(ctx context.Context) (err error) {
	if !s.db.checked.Load() {
		if err := s.db.dialect.checkTables(ctx, s); err != nil {
			return err
		}
		s.db.checked.Store(true)
	}
	s.standby, err = s.db.dialect.durable(ctx, s)
	return err
}

// commit is a statement like any other, since sql.Tx.Commit would not heed ctx.
func (s *session) commit(ctx context.Context, witness appdb.Witness) error {
	if s.standby && len(witness) > 0 {
		return s.db.dialect.commitToStandby(ctx, s, witness)
	}
	if _, lent := s.on.(*sql.Tx); lent {
		// The chained transaction is empty, and leaves the driver one to end.
		return s.exec(ctx, `COMMIT AND CHAIN`)
	}
	err := s.exec(ctx, `COMMIT`)
	s.open = err != nil
	return err
}
