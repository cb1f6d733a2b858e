package sqldb

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"time"

	"github.com/retryledger/retryledger/internal/client/appdb"
)

// PostgreSQL's error codes.
const (
	noTransaction     = "25P01"
	failedTransaction = "25P02"
	noSavepoint       = "3B001"
)

const (
	// A standby has just acknowledged a commit that was not cancelled, so this wait is rare.
	standbyWait, standbyPoll = 500 * time.Millisecond, 10 * time.Millisecond

	selectDurable = `SELECT current_setting('synchronous_standby_names') <> '', pg_has_role('pg_read_all_stats', 'USAGE'),
		current_user::text, ` + appdb.PostgresDurable
	// The setting names a list of standbys, or the number that it needs and then a list in parentheses.
	selectConfirmed = `SELECT count(*) >= coalesce(substring(current_setting('synchronous_standby_names') FROM '([0-9]+)[[:space:]]*[(]')::int, 1)
		FROM pg_stat_replication WHERE sync_state IN ('sync', 'quorum') AND flush_lsn >= $1::text::pg_lsn`
)

type postgres struct{}

func (postgres) engine() appdb.Engine                        { return appdb.Postgres }
func (postgres) fault(err error) appdb.Fault                 { return appdb.PostgresFault(err) }
func (postgres) bind(sql string, args []any) (string, []any) { return sql, args }
func (postgres) checkTables(context.Context, *session) error { return nil }

func (postgres) begin(ctx context.Context, s *session) error {
	return s.exec(ctx, `BEGIN ISOLATION LEVEL READ COMMITTED; `+appdb.PostgresLockWait+`; `+appdb.PostgresIdle(maxSilence))
}

func (postgres) confine(ctx context.Context, s *session, idle time.Duration) error {
	if idle == 0 {
		return nil
	}
	return s.exec(ctx, appdb.PostgresIdle(idle))
}

func (postgres) watch(context.Context, *session) (diagnose, error) {
	return func(_ context.Context, err error) *appdb.Ended {
		switch code := appdb.SQLState(err); {
		case err == nil:
			return nil
		case errors.Is(err, sql.ErrTxDone):
			return &appdb.Ended{ByHandle: true}
		case code == noTransaction || code == noSavepoint:
			// It was ended in SQL, after which each statement commits by itself.
			return &appdb.Ended{StrayWrites: appdb.ErrEnded}
		}
		return &appdb.Ended{Lost: err}
	}, nil
}

func (postgres) durable(ctx context.Context, s *session) (standby bool, err error) {
	var (
		seesStandbys bool
		role         string
	)
	err = s.query(ctx, appdb.Into(&standby, &seesStandbys, &role, new(sql.NullString)), selectDurable)
	if err == nil && standby && !seesStandbys {
		err = fmt.Errorf("synchronous_standby_names is set, but role %q cannot see what a standby has: grant it pg_read_all_stats", role)
	}
	return standby, err
}

// commitToStandby asks how far the standbys have come. A commit whose wait
// for them is cancelled succeeds with only a warning, which database/sql drops.
func (postgres) commitToStandby(ctx context.Context, s *session, _ appdb.Witness) error {
	// The chained transaction keeps a pooler from moving the session to another server.
	if err := s.exec(ctx, `COMMIT AND CHAIN`); err != nil {
		return err
	}
	// Each durable commit is flushed before it shows, so this covers all that was seen.
	var flushed string
	err := s.query(ctx, appdb.Into(&flushed), `SELECT pg_current_wal_flush_lsn()::text`)
	for deadline := time.Now().Add(standbyWait); err == nil; time.Sleep(standbyPoll) {
		var confirmed bool
		if err = s.query(ctx, appdb.Into(&confirmed), selectConfirmed, flushed); confirmed {
			return nil
		}
		if err == nil && time.Now().After(deadline) {
			err = errors.New("too few standbys have reached " + flushed)
		}
	}
	return fmt.Errorf("%w: %w", appdb.ErrUnconfirmed, err)
}
