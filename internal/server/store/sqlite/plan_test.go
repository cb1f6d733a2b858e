package sqlite

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/internal/server/store/statement"
	"github.com/retryledger/retryledger/internal/testkit/storetest"
)

var (
	indexName = regexp.MustCompile(`INDEX retryledger_operations_(\w+)|SEARCH retryledger_(term)s`)
	// Only a partial index may be read from end to end.
	fullScan = regexp.MustCompile(`(?m)^SCAN retryledger_\w+( USING .*(by_time|by_due|autoindex).*)?$`)
)

func explain(t *testing.T, s *Store, text string, args ...any) (plan string, indexes []string) {
	t.Helper()
	lines, err := query(t.Context(), s, "EXPLAIN QUERY PLAN "+text, args, func(line *string) []any {
		return []any{new(int), new(int), new(int), line}
	})
	if err != nil {
		t.Fatal(err)
	}
	plan = strings.Join(lines, "\n")
	for _, match := range indexName.FindAllStringSubmatch(plan, -1) {
		if match[2] != "" {
			match[1] = statement.TermIndex
		}
		indexes = append(indexes, match[1])
	}
	slices.Sort(indexes)
	return plan, slices.Compact(indexes)
}

func TestNoQueryScansTheTable(t *testing.T) {
	t.Parallel()
	// With no statistics SQLite plans for a million rows, however many there are.
	const rows = 1500
	s := openAt(t, newPath(t), Options{})
	storetest.Fill(t, s, rows)
	key := storetest.Key(1)

	for name, l := range storetest.Listings(rows) {
		text, args := dialect.List(l.Query)
		plan, indexes := explain(t, s, text, args...)
		// A first page with no range starts at one end of the time index.
		bounded := l.Sorts || l.Query.After != nil || !l.Query.From.IsZero()
		if !slices.Equal(indexes, l.Indexes) || bounded && fullScan.MatchString(plan) || !l.Sorts && strings.Contains(plan, "TEMP B-TREE") {
			t.Errorf("%s, which should read %v:\n%s", name, l.Indexes, plan)
		}
	}
	for _, c := range []struct {
		text    string
		args    []any
		indexes []string
	}{
		{statement.Due, []any{0, 1, 10}, []string{"by_due"}},
		{statement.Backlog, nil, []string{"by_inspection"}},
		{statement.Settlements, []any{key[:], 0, 10}, nil},
		{statement.Read, []any{key[:], 0, 10}, nil},
		{statement.Last, []any{key[:]}, nil},
		{selectRows, []any{"[]"}, nil},
		{selectVersions, []any{"[]"}, nil},
	} {
		if plan, indexes := explain(t, s, c.text, c.args...); !slices.Equal(indexes, c.indexes) || fullScan.MatchString(plan) {
			t.Errorf("%s\nshould read %v:\n%s", c.text, c.indexes, plan)
		}
	}
}

func TestSearchForTurnsSeeksThoseThatAreDue(t *testing.T) {
	t.Parallel()
	s := openAt(t, newPath(t), Options{})
	seek := regexp.MustCompile(`SEARCH retryledger_operations USING INDEX retryledger_operations_by_turn \(step=\? AND urgency=\? AND .*inspect_at<\?\)\n?(.*)`)
	for name, q := range storetest.Turns(storetest.At(0)) {
		text, args := dialect.List(q)
		plan, _ := explain(t, s, text, args...)
		seeks := seek.FindAllStringSubmatch(plan, -1)
		sorts := slices.ContainsFunc(seeks, func(match []string) bool { return strings.Contains(match[1], "TEMP B-TREE") })
		if len(seeks) != len(q.Urgencies) || sorts {
			t.Errorf("%s:\n%s", name, plan)
		}
	}
}
