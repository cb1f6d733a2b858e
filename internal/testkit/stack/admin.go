package stack

import (
	"context"
	"strings"
	"testing"
)

// Admin is a test's own view of a database. Its methods fail the test on an error.
type Admin struct {
	t testing.TB
	*App
}

// Admin connects to a database from [Kind.DSN].
func (k Kind) Admin(t testing.TB, dsn string) Admin {
	if k == MariaDB {
		return Admin{t, k.Connect(t, dsn+"&multiStatements=true")}
	}
	return Admin{t, Postgres.Connect(t, dsn)}
}

// Exec runs statements, in which now() is the time as the tables hold it.
func (a Admin) Exec(statements string) {
	a.t.Helper()
	statements = strings.ReplaceAll(statements, "now()", a.Pick("now()", "UTC_TIMESTAMP(6)"))
	_, err := a.SQL.ExecContext(context.Background(), statements)
	for err != nil && strings.Contains(err.Error(), "Error 1213") { // A test's sweeping update may deadlock with a relay.
		_, err = a.SQL.ExecContext(context.Background(), statements)
	}
	if err != nil {
		a.t.Fatalf("%s: %v", statements, err)
	}
}

// Column is the rows of a query for one column.
func (a Admin) Column(query string) (column []string) {
	a.t.Helper()
	rows, err := a.SQL.QueryContext(context.Background(), query)
	if err != nil {
		a.t.Fatalf("%s: %v", query, err)
	}
	defer rows.Close()
	for rows.Next() && err == nil {
		column = append(column, "")
		err = rows.Scan(&column[len(column)-1])
	}
	if err != nil || rows.Err() != nil {
		a.t.Fatalf("%s: %v, %v", query, err, rows.Err())
	}
	return column
}

// Count counts the rows of a table, which may have a WHERE clause.
func (a Admin) Count(from string) int {
	a.t.Helper()
	return len(a.Column(`SELECT 1 FROM ` + from))
}
