// Package searchpath keeps PostgreSQL's search path from hiding tables that exist.
package searchpath

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

const (
	selectSearchPath = `SELECT unnest(ARRAY[coalesce(current_schema(), '')::text, setting, source])
		FROM pg_settings WHERE name = 'search_path'`

	// Processes that start together, each in its role's schema, take turns to look.
	lockCreation = `SELECT pg_advisory_xact_lock(1919706215, 0)::text`

	// The catalog also lists the schemas that the role may not use.
	selectOtherSchemas = `SELECT nspname::text FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
		WHERE relname = $1 AND relkind IN ('r', 'p') AND relpersistence <> 't'
			AND nspname IS DISTINCT FROM current_schema() ORDER BY 1`
)

// Query returns the one column of text that a statement selects.
type Query func(sql string, args ...any) ([]string, error)

// RefuseSecond comes before table is created, in the same transaction. It allows
// one beside another only if the search path was set to begin with the new one's
// schema. PostgreSQL skips a schema that is missing or that the role may not use,
// so any other path may have been meant for the table that exists.
//
// The refusal wraps harm, which says what a second one would do.
func RefuseSecond(query Query, table string, harm error) error {
	found, err := query(selectSearchPath)
	if err != nil {
		return err
	}
	target, setting, source := found[0], found[1], found[2]
	// A search path that the whole server or database shares says nothing of these tables.
	ownSetting := slices.Contains([]string{"client", "session", "user", "database user"}, source)
	path := schemasOf(setting)
	chosen := ownSetting && len(path) > 0 && path[0] == target
	if !chosen {
		if _, err := query(lockCreation); err != nil {
			return err
		}
	}
	others, err := query(selectOtherSchemas, table)
	if chosen {
		others = slices.DeleteFunc(others, func(other string) bool { return !slices.Contains(path, other) })
	}
	if err != nil || len(others) == 0 {
		return err
	}
	for i, other := range others {
		others[i] = `"` + strings.ReplaceAll(other, `"`, `""`) + `"`
	}
	return fmt.Errorf("%w: the database has one in schema %s, which this role does not reach through its search_path (%s). "+
		"To use it, grant the role USAGE on that schema and put the schema in its search_path. "+
		"For a separate one, set search_path to the new schema alone, in the URL or with ALTER ROLE",
		harm, strings.Join(others, " and one in "), setting)
}

var pathItem = regexp.MustCompile(`"(?:[^"]|"")*"|[^\s,]+`)

// schemasOf lists the names in a search path. It leaves "$user" as it is.
func schemasOf(searchPath string) []string {
	names := pathItem.FindAllString(searchPath, -1)
	for i, item := range names {
		if quoted, ok := strings.CutPrefix(item, `"`); ok {
			names[i] = strings.ReplaceAll(strings.TrimSuffix(quoted, `"`), `""`, `"`)
		} else {
			names[i] = strings.ToLower(item)
		}
	}
	return names
}
