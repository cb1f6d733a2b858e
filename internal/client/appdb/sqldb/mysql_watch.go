package sqldb

import (
	"context"
	"database/sql"
	"errors"
	"regexp"
	"strconv"
	"strings"

	"github.com/retryledger/retryledger/internal/client/appdb"
)

const (
	mysqlNoSavepoint   = "1305"
	incompleteRollback = "1196"
)

var (
	// implicitCommit matches the counters of statements that commit before they run.
	implicitCommit = regexp.MustCompile(`^com_(begin|(un)?lock_tables|(create|alter|drop|rename)_.*|truncate|analyze|check|optimize|repair|flush|grant.*|revoke.*)$`)

	errNotRolledBack = errors.New("the database could not roll everything back, as after a write to a table that is temporary or not InnoDB's")
)

// commits counts a session's statements that commit.
type commits struct{ explicit, implicit int }

func countCommits(ctx context.Context, s *session) (n commits, err error) {
	status, err := show(ctx, s, `SHOW SESSION STATUS LIKE 'Com_%'`)
	for name, value := range status {
		switch count, _ := strconv.Atoi(value); {
		case count == 0 || strings.Contains(name, "temporary"):
		case name == "com_commit":
			n.explicit = count
		case implicitCommit.MatchString(name):
			n.implicit += count
		}
	}
	return n, err
}

// watch counts the session's commits, since one that follows a deadlock has the later writes and no receipt.
func (mysql) watch(ctx context.Context, s *session) (diagnose, error) {
	before, err := countCommits(ctx, s)
	return func(ctx context.Context, err error) *appdb.Ended {
		ended := &appdb.Ended{ByHandle: errors.Is(err, sql.ErrTxDone)}
		if err != nil && !ended.ByHandle {
			if numberOf(err) != mysqlNoSavepoint {
				return &appdb.Ended{Lost: err}
			}
			// Writes that followed the transaction's end are still open.
			ended.Lost = s.exec(ctx, `ROLLBACK`)
		}
		if ended.StrayWrites = rollbackWarning(ctx, s); err == nil && ended.StrayWrites == nil {
			return nil
		}
		after, err := countCommits(ctx, s)
		switch {
		case err != nil:
			ended.Lost = err
		case after == before:
			ended.ByHandle = false
		default:
			// The handle's Commit vouches only for a transaction that nothing had ended before it.
			ended.ByHandle = ended.ByHandle && after == commits{before.explicit + 1, before.implicit}
			ended.StrayWrites = appdb.ErrEnded
		}
		return ended
	}, err
}

// rollbackWarning notices a table that the check at the start could not: a new one, another database's, or one that was exempted.
func rollbackWarning(ctx context.Context, s *session) (strayWrites error) {
	// A connection that breaks here has lost the warning, as one that broke a moment sooner would have.
	_ = s.query(ctx, func(scan appdb.Scan) error {
		var level, code, message string
		err := scan(&level, &code, &message)
		if code == incompleteRollback {
			strayWrites = errNotRolledBack
		}
		return err
	}, `SHOW WARNINGS`)
	return strayWrites
}
