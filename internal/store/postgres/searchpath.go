package postgres

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
)

var errSecondLedger = errors.New("a second ledger would let recorded operations run again")

const (
	// A search path that the whole server or database shares says nothing of this ledger.
	selectSearchPath = `SELECT coalesce(current_schema(), ''), setting, source IN ('client', 'session', 'user', 'database user')
		FROM pg_settings WHERE name = 'search_path'`

	// Servers that start together, each in its role's schema, take turns to look.
	lockNewLedger = `SELECT pg_advisory_xact_lock(1919706215, 0)`

	// The catalog also lists the schemas that the role may not use.
	selectOtherLedgers = `SELECT nspname::text FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
		WHERE relname = 'retryledger_migrations' AND relkind = 'r' AND relpersistence <> 't'
			AND nspname IS DISTINCT FROM current_schema() ORDER BY 1`
)

// refuseSecondLedger comes before a ledger is created. It allows one beside
// another only if the search path was set to begin with the new one's schema.
// PostgreSQL skips a schema that is missing or that the role may not use, so
// any other path may have been meant for the ledger that exists.
func refuseSecondLedger(ctx context.Context, tx pgx.Tx) error {
	var (
		target, setting string
		ownSetting      bool
	)
	if err := tx.QueryRow(ctx, selectSearchPath).Scan(&target, &setting, &ownSetting); err != nil {
		return err
	}
	path := schemasOf(setting)
	chosen := ownSetting && len(path) > 0 && path[0] == target
	if !chosen {
		if _, err := tx.Exec(ctx, lockNewLedger); err != nil {
			return err
		}
	}
	rows, _ := tx.Query(ctx, selectOtherLedgers) // CollectRows returns the error.
	others, err := pgx.CollectRows(rows, pgx.RowTo[string])
	if chosen {
		others = slices.DeleteFunc(others, func(other string) bool { return !slices.Contains(path, other) })
	}
	if err != nil || len(others) == 0 {
		return err
	}
	names := column(others, func(other string) string { return pgx.Identifier{other}.Sanitize() })
	return fmt.Errorf("%w: the database has one in schema %s, which this role does not reach through its search_path (%s). "+
		"To use it, grant the role USAGE on that schema and put the schema in its search_path. "+
		"For a separate ledger, set search_path to the new schema alone, in the URL or with ALTER ROLE",
		errSecondLedger, strings.Join(names, " and one in "), setting)
}

var pathItem = regexp.MustCompile(`"(?:[^"]|"")*"|[^\s,]+`)

// schemasOf lists the names in a search path. It leaves "$user" as it is.
func schemasOf(searchPath string) []string {
	return column(pathItem.FindAllString(searchPath, -1), func(item string) string {
		if quoted, ok := strings.CutPrefix(item, `"`); ok {
			return strings.ReplaceAll(strings.TrimSuffix(quoted, `"`), `""`, `"`)
		}
		return strings.ToLower(item)
	})
}
