package postgres

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/statement"
)

// Under Citus the operations live on workers, and the other tables on the
// coordinator. A commit takes effect first on the coordinator and then on each
// worker. This file keeps that from showing.

// Workers get a setting only from SET LOCAL in a transaction block. A commit
// that touches one worker is as durable as that worker's synchronous_commit.
// The coordinator passes a worker's warning on as a debug message, so it alone sends those.
const beginOnCitus = `BEGIN ISOLATION LEVEL READ COMMITTED;
	SET LOCAL citus.worker_min_messages = warning;
	SET LOCAL citus.enable_deadlock_prevention = off;
	SET LOCAL citus.propagate_set_commands = 'local';
	SET LOCAL client_min_messages = warning;
	SET LOCAL synchronous_commit = on;
	SET LOCAL enable_seqscan = off;
	SET LOCAL jit = off;
	SELECT set_config('client_min_messages', 'debug1', true);`

// workerPlans repeats for the workers what each prelude tells the coordinator's planner.
var workerPlans = map[prelude]string{
	forKeys:   `SET LOCAL enable_bitmapscan = off; SET LOCAL enable_nestloop = off; SET LOCAL enable_mergejoin = off`,
	forRanges: `SET LOCAL enable_bitmapscan = off`,
}

// onCitus runs a transaction, and returns nil only if every worker has committed it.
func (s *Store) onCitus(ctx context.Context, first prelude, work func(pgx.Tx) error) error {
	return s.withConn(ctx, func(conn *pgx.Conn) error {
		notes := conn.PgConn().CustomData()
		err := pgx.BeginTxFunc(ctx, conn, pgx.TxOptions{BeginQuery: beginOnCitus + workerPlans[first]}, func(tx pgx.Tx) error {
			defer delete(notes, lastWarning)
			return work(tx)
		})
		// Citus only warns of a worker that missed the second phase, and that
		// worker shows its old rows until Citus recovers the transaction. A worker
		// only warns that its wait for a synchronous standby was cancelled.
		if warning, warned := notes[lastWarning]; warned && err == nil {
			return fmt.Errorf("a Citus worker may not have finished the commit: %s", warning)
		}
		return err
	})
}

const lastWarning = "last warning"

func noteWarning(conn *pgconn.PgConn, notice *pgconn.Notice) {
	if notice.SeverityUnlocalized == "WARNING" || notice.Code == plainWarning {
		conn.CustomData()[lastWarning] = notice.Message
	}
}

// queueKeyLocks makes commits that share a key take turns on the coordinator.
// Shards are written in parallel, so the order of rows prevents no deadlock.
// Citus's own prevention locks whole shards, statement by statement: commits
// with no key in common would wait for each other, and still deadlock.
func queueKeyLocks(batch *pgx.Batch, writes []store.Write) {
	locks := column(writes, func(w store.Write) int64 {
		return int64(binary.BigEndian.Uint64(w.Key[:8]) ^ binary.BigEndian.Uint64(w.Key[8:]))
	})
	slices.Sort(locks)
	batch.Queue(`SELECT count(pg_advisory_xact_lock(id)) FROM unnest($1::bigint[]) AS id`, locks)
}

const selectSettlementsAndRows = `SELECT position, data, key, replaces FROM retryledger_settlements
	WHERE step = $1 AND position > $2 ORDER BY position LIMIT $3`

// visibleSettlements ends a page before the first settlement whose worker still
// shows the version that it replaced, so that the feed never runs ahead of a row.
func (s *Store) visibleSettlements(ctx context.Context, step string, after, limit int64) ([]store.Entry, error) {
	type settlement struct {
		store.Entry
		key      store.Key
		replaces int64
	}
	page, err := read[settlement]{first: forRanges, sql: selectSettlementsAndRows, args: []any{[]byte(step), after, limit},
		scan: func(r pgx.CollectableRow) (e settlement, err error) {
			e.Journal = step
			err = r.Scan(&e.Position, &e.Data, (*keyColumn)(&e.key), &e.replaces)
			return e, err
		}}.confirmedIfAny(ctx, s)
	if len(page) == 0 {
		return nil, err
	}
	keys := column(page, func(e settlement) store.Key { return e.key })
	rows, err := readOperations(forKeys, selectVersions, []any{column(keys, uuid)}, scanVersion).confirmed(ctx, s)
	if err != nil {
		return nil, err
	}
	versions := statement.Versions(rows)
	var entries []store.Entry
	for _, e := range page {
		if versions[e.key] == e.replaces {
			break
		}
		entries = append(entries, e.Entry)
	}
	return entries, nil
}

var errWorker = errors.New("this is a Citus worker; connect to the coordinator")

// hasCitus reports whether the database has the extension. It refuses a worker,
// where migrations would start a second ledger.
func (s *Store) hasCitus(ctx context.Context) (has bool, err error) {
	err = s.pool.QueryRow(ctx, `SELECT EXISTS (SELECT FROM pg_extension WHERE extname = 'citus')`).Scan(&has)
	if err != nil || !has {
		return false, err
	}
	var worker bool
	if err := s.pool.QueryRow(ctx, `SELECT groupid <> 0 FROM pg_dist_local_group`).Scan(&worker); err != nil {
		return false, err
	}
	if worker {
		return false, errWorker
	}
	return true, nil
}

const (
	selectDistributed = `SELECT EXISTS (SELECT FROM pg_dist_partition
		WHERE logicalrelid = 'retryledger_operations'::regclass AND partmethod = 'h')`

	// Citus copies the rows, and would keep the originals out of reach of every delete.
	distributeOperations = `LOCK TABLE retryledger_operations;
		SELECT create_distributed_table('retryledger_operations', 'key', colocate_with => 'none');
		SELECT truncate_local_data_after_distributing_table('retryledger_operations')`
)

// distribute spreads the operations over the workers, and reports whether this
// call did so. Like migrate, it only reads if there is nothing to do.
func (s *Store) distribute(ctx context.Context, onlyCheck bool) (bool, error) {
	var already bool
	if err := s.pool.QueryRow(ctx, selectDistributed).Scan(&already); err != nil || already {
		return false, err
	}
	if onlyCheck {
		return false, errors.New("the operations table is not distributed with Citus yet, and the server was told not to migrate: run `retryledger migrate`")
	}
	err := s.transact(ctx, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `SELECT pg_advisory_xact_lock`+migrationsLock+`, `+durable); err != nil {
			return err
		}
		if err := tx.QueryRow(ctx, selectDistributed).Scan(&already); err != nil || already {
			return err
		}
		_, err := tx.Exec(ctx, distributeOperations)
		return err
	})
	if err != nil {
		return false, fmt.Errorf("distribute the operations table with Citus, which `retryledger migrate` does as the table's owner: %w", err)
	}
	return !already, nil
}
