package postgres

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
)

// These change no row and lock no table, so any number of servers may run them all day.
const (
	// selectRefusals tells whether the session is read-only, and which rights of a commit it lacks.
	selectRefusals = `SELECT current_setting('transaction_read_only')::boolean, string_agg(privilege || ' on ' || name, ', ')
		FROM (VALUES
			('retryledger_operations', ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']),
			('retryledger_settlements', ARRAY['SELECT', 'INSERT', 'DELETE']),
			('retryledger_feeds', ARRAY['SELECT', 'INSERT', 'UPDATE']),
			('retryledger_journals', ARRAY['SELECT', 'INSERT'])
		) AS needs (name, privileges), unnest(privileges) AS privilege
		WHERE NOT has_table_privilege(name, privilege)`

	// A small write would fit in the tables' and the log's own room on a full disk. So these make
	// PostgreSQL write 140 kB to a temporary file in the database's tablespace, which needs no right.
	spillToDisk = `SELECT set_config('work_mem', '64kB', true), set_config('temp_tablespaces', '', true)`
	checkSpace  = `SELECT count(*) FROM generate_series(1, 10000) AS retryledger_checks_for_disk_space`
)

var errReadOnly = errors.New("the database is read-only")

// CheckWrite implements store.Store. Under Citus it checks only the coordinator.
func (s *Store) CheckWrite(ctx context.Context) error {
	var (
		readOnly, synchronous bool
		lacks                 *string
	)
	batch := newBatchAsking(selectStandby, &synchronous)
	batch.Queue(selectRefusals).QueryRow(func(row pgx.Row) error { return row.Scan(&readOnly, &lacks) })
	switch err := s.send(ctx, batch); {
	case err != nil:
		return err
	case readOnly:
		return errReadOnly
	case lacks != nil:
		return fmt.Errorf("the server's role lacks %s", *lacks)
	}

	batch = newBatch(selectStandby)
	batch.Queue(spillToDisk)
	batch.Queue(checkSpace)
	// A commit needs no temporary file, so a limit on those, or a folder that is closed to them, stops none.
	if err := s.send(ctx, batch); hasCode(err, diskFull) {
		return err
	}
	if !synchronous {
		return nil
	}
	batch = newBatch(selectStandby)
	batch.Queue(barrier)
	if err := s.send(ctx, batch); err != nil {
		return fmt.Errorf("wait for the synchronous standby: %w", err)
	}
	return nil
}
