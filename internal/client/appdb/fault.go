package appdb

import (
	"errors"
	"fmt"
	"strings"
)

var (
	// ErrUnconfirmed follows a commit that succeeded.
	ErrUnconfirmed = errors.New("the synchronous standby may lack it")
	// ErrSwallowed is for a transaction that the database gave up, and whose borrower returned no error.
	ErrSwallowed = errors.New("a statement failed and its error was not returned")
	// ErrEnded is for a borrower that ends its transaction, or tries to.
	ErrEnded = errors.New("only Run may end its transaction: return nil to commit, or an error to roll back")
	// ErrPooler is for a statement that was prepared in one session of the database, and used in another.
	ErrPooler = errors.New("prepared statements do not last, as behind a connection pooler: " +
		"add default_query_exec_mode=cache_describe to pgx's URL, or use PgBouncer 1.21 or later with max_prepared_statements")
)

// receiptsTable is the name of the table of receipts.
const receiptsTable = "retryledger_receipts"

// Fault is the kind of a database's error.
type Fault int

// All but Unknown are the database's own word that the statement, or the commit, did nothing.
const (
	// Unknown may follow a commit: a broken connection, a shutdown or a pooler's error.
	Unknown Fault = iota
	// KeyTaken is a duplicate key in the table of receipts.
	KeyTaken
	// Conflict is a serialization failure or a deadlock.
	Conflict
	// LockTimeout is a wait for a lock that took too long.
	LockTimeout
	ReadOnly
	NoTable
	NoPrivilege
	// Invalid is any other refusal: bad data, a constraint or a trigger.
	Invalid
)

// SQLState is the code of PostgreSQL's error, from any driver, or "".
func SQLState(err error) string {
	if e, ok := errors.AsType[interface {
		error
		SQLState() string
	}](err); ok {
		return e.SQLState()
	}
	return ""
}

// Advise adds [ErrPooler] to the error for a prepared statement that is missing, or is there already.
//
// The pool is the application's, whose own statements would fail too, so only its setting can mend that.
// Nor can it be refused at the start: a pooler does not say whether it keeps prepared statements.
func Advise(err error) error {
	if code := SQLState(err); code == "26000" || code == "42P05" {
		return fmt.Errorf("%w: %w", err, ErrPooler)
	}
	return err
}

// PostgresFault is [DB.Fault] for PostgreSQL.
func PostgresFault(err error) Fault {
	code := SQLState(err)
	switch code {
	case "23505":
		// In every language the message names the index, whose name begins with its table's.
		if strings.Contains(err.Error(), receiptsTable) {
			return KeyTaken
		}
	case "40001", "40P01":
		return Conflict
	case "55P03":
		return LockTimeout
	case "25006":
		return ReadOnly
	case "42P01":
		return NoTable
	case "42501":
		return NoPrivilege
	}
	for _, class := range []string{"22", "23", "42", "P0"} {
		if strings.HasPrefix(code, class) {
			return Invalid
		}
	}
	return Unknown
}
