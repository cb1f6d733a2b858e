package sqldb

import (
	"context"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"time"

	"github.com/retryledger/retryledger/internal/client/appdb"
)

// MySQL has no settings for one transaction, so those of the session are saved and put back.
const (
	saveSettings = `SET @retryledger_idle = @@wait_timeout, @retryledger_lock = @@innodb_lock_wait_timeout, @retryledger_auto = @@autocommit,
		@retryledger_end = @@completion_type, completion_type = 'NO_CHAIN'`
	undoSettings = `SET wait_timeout = @retryledger_idle, innodb_lock_wait_timeout = @retryledger_lock, autocommit = @retryledger_auto,
		completion_type = @retryledger_end`
)

var (
	parameter = regexp.MustCompile(`\$\d+`)
	// The driver's error has no method that gives its number.
	errorNumber = regexp.MustCompile(`\bError (\d{4})(?: \(\w{5}\))?: `)

	mysqlFaults = map[string]appdb.Fault{
		"1062": appdb.KeyTaken, // No constraint is deferred, so only the receipt's own insert can fail on one.
		"1205": appdb.Conflict, "1213": appdb.Conflict, "1020": appdb.Conflict,
		"1290": appdb.ReadOnly, "1792": appdb.ReadOnly,
		"1146": appdb.NoTable,
		"1142": appdb.NoPrivilege,
	}
)

type mysql struct{ unwritten []string }

func (mysql) engine() appdb.Engine        { return appdb.MySQL }
func (mysql) fault(err error) appdb.Fault { return mysqlFaults[numberOf(err)] }

func numberOf(err error) string {
	if match := errorNumber.FindStringSubmatch(fmt.Sprint(err)); match != nil {
		return match[1]
	}
	return ""
}

func (mysql) bind(sql string, args []any) (string, []any) {
	var bound []any
	sql = parameter.ReplaceAllStringFunc(sql, func(name string) string {
		n, _ := strconv.Atoi(name[1:])
		arg := args[n-1]
		if t, ok := arg.(time.Time); ok {
			arg = t.UTC().Format(appdb.TimeLayout) // The driver would use a zone of its own.
		}
		bound = append(bound, arg)
		return "?"
	})
	return sql, bound
}

// limitIdle has the server close the connection, which rolls back. Windows takes no greater number.
func limitIdle(idle time.Duration) string {
	return fmt.Sprintf(`, wait_timeout = %.0f`, min(math.Ceil(idle.Seconds()), math.MaxInt32/1000))
}

func (mysql) begin(ctx context.Context, s *session) error {
	s.undo = []string{undoSettings}
	return s.exec(ctx, saveSettings+limitIdle(maxSilence)+fmt.Sprintf(`, innodb_lock_wait_timeout = %.0f`, appdb.LockWait.Seconds()),
		`SET TRANSACTION ISOLATION LEVEL READ COMMITTED`, `START TRANSACTION`)
}

// confine keeps the borrower from writing once its transaction has ended under it. After a commit, as
// by DDL, the session is read-only. After a deadlock it may not be, but nothing commits by itself.
func (mysql) confine(ctx context.Context, s *session, idle time.Duration) error {
	settings := saveSettings + `, autocommit = 0`
	if idle != 0 {
		settings += limitIdle(idle)
	}
	s.undo = []string{undoSettings, `SET SESSION TRANSACTION READ WRITE`}
	return s.exec(ctx, settings, `SET SESSION TRANSACTION READ ONLY`)
}
