package appdb

import (
	"fmt"
	"math"
	"time"
)

// Engine is a kind of database server. Its methods are the pieces of SQL that the kinds spell differently.
type Engine int

// The engines. MySQL stands for MariaDB too.
const (
	Postgres Engine = iota
	MySQL
)

// Pick is the text for this engine.
func (e Engine) Pick(postgres, mysql string) string {
	if e == MySQL {
		return mysql
	}
	return postgres
}

// Now is the database's time. MySQL's tables hold UTC, whatever the session's zone.
func (e Engine) Now() string { return e.Pick(`now()`, `UTC_TIMESTAMP(6)`) }

// Micros is an interval of as many microseconds as a parameter holds.
func (e Engine) Micros(param string) string {
	return e.Pick(param+`::bigint * interval '1 microsecond'`, `INTERVAL `+param+` MICROSECOND`)
}

// Time selects a time for [Time] to read. MySQL sends it as text, which a driver cannot move to another zone.
func (e Engine) Time(expression string) string {
	return e.Pick(expression, `CAST(`+expression+` AS CHAR)`)
}

// TimeLayout is a time in UTC, as MySQL reads and writes it.
const TimeLayout = "2006-01-02 15:04:05.999999"

// Time reads a column from [Engine.Time]. NULL is the zero time.
type Time time.Time

// Scan implements sql.Scanner.
func (t *Time) Scan(column any) (err error) {
	var read time.Time
	switch value := column.(type) {
	case nil:
	case time.Time:
		read = value
	default:
		read, err = time.Parse(TimeLayout, fmt.Sprintf("%s", value))
	}
	*t = Time(read)
	return err
}

// PostgresLockWait limits a transaction to [LockWait].
var PostgresLockWait = fmt.Sprintf(`SET LOCAL lock_timeout = %d`, LockWait.Milliseconds())

// PostgresDurable is a column that makes the transaction's commit wait for the disks
// of the primary and of any synchronous standby, whatever the session's default.
const PostgresDurable = `CASE WHEN current_setting('synchronous_commit') <> 'remote_apply' THEN set_config('synchronous_commit', 'on', true) END`

// PostgresIdle sets [TxOptions.Idle]. It takes no snapshot, so the isolation level can still be chosen.
func PostgresIdle(idle time.Duration) string {
	return fmt.Sprintf(`SET LOCAL idle_in_transaction_session_timeout = %d`, min(max(idle.Milliseconds(), 1), math.MaxInt32))
}
