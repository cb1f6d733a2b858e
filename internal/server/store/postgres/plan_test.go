package postgres

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/statement"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/storetest"
)

const largeTable = 50_000

// node is part of the output of EXPLAIN.
type node struct {
	Type     string  `json:"Node Type"`
	Index    string  `json:"Index Name"`
	Table    string  `json:"Relation Name"`
	Rows     float64 `json:"Actual Rows"`
	Loops    float64 `json:"Actual Loops"`
	Filtered float64 `json:"Rows Removed by Filter"`
	Plans    []node
}

// reads returns the indexes that a plan scans, and how many rows it takes from tables.
func (n node) reads() (indexes []string, rows float64) {
	if n.Type == "Seq Scan" {
		n.Index = "no index"
	}
	if n.Index != "" {
		indexes = append(indexes, strings.TrimPrefix(n.Index, "retryledger_operations_"))
	}
	if n.Table != "" {
		rows = (n.Rows + n.Filtered) * n.Loops
	}
	for _, child := range n.Plans {
		childIndexes, childRows := child.reads()
		indexes, rows = append(indexes, childIndexes...), rows+childRows
	}
	slices.Sort(indexes)
	return slices.Compact(indexes), rows
}

// explain runs a statement after its prelude, as the store does.
func explain(t *testing.T, s *Store, first prelude, sql string, args []any) node {
	t.Helper()
	plans, err := query(t.Context(), s, first, "EXPLAIN (ANALYZE, FORMAT JSON) "+sql, args, pgx.RowTo[[]struct{ Plan node }])
	must(t, err)
	return plans[0][0].Plan
}

func checkPlan(t *testing.T, s *Store, name string, first prelude, sql string, args []any, want ...string) {
	t.Helper()
	plan := explain(t, s, first, sql, args)
	if indexes, rows := plan.reads(); !slices.Equal(indexes, want) || rows > largeTable/100 {
		t.Errorf("%s read %v rows through %v, want few through %v:\n%+v", name, rows, indexes, want, plan)
	}
}

// checkKeptPlan checks the plan that the store's one connection holds for a statement.
func checkKeptPlan(t *testing.T, s *Store, sql string, lookups int) {
	t.Helper()
	var (
		name                 string
		arguments, replanned int
	)
	must(t, s.pool.QueryRow(t.Context(), `SELECT name, cardinality(parameter_types), custom_plans
		FROM pg_prepared_statements WHERE statement = $1`, sql).Scan(&name, &arguments, &replanned))
	explain := fmt.Sprintf("EXPLAIN EXECUTE %s ('{}'%s)", name, strings.Repeat(", '{}'", arguments-1))
	lines, err := query(t.Context(), s, forKeys, explain, nil, pgx.RowTo[string])
	must(t, err)
	plan := strings.Join(lines, "\n")
	if replanned > 0 || strings.Count(plan, "Index Cond: (key = ANY") != lookups || strings.Contains(plan, "Seq Scan") {
		t.Errorf("%s\nwas planned afresh %d times, and should only look up its keys:\n%s", sql, replanned, plan)
	}
}

func TestNoQueryScansALargeTable(t *testing.T) {
	t.Parallel()
	dsn := pgtest.PlainDSN(t)
	// One connection, whose statements are first planned on an empty table.
	s := openAt(t, dsn+"&pool_max_conns=1")
	pgtest.Exec(t, dsn, `ALTER TABLE retryledger_operations SET (autovacuum_enabled = false);
		ANALYZE retryledger_operations, retryledger_settlements`)
	wholeLife := func(n int) {
		w, other := storetest.Insert(n), storetest.Insert(n-100)
		storetest.Apply(t, s, w, other)
		w = storetest.Update(w, storetest.Processing)
		storetest.Apply(t, s, w)
		w = storetest.Update(w, storetest.Completed)
		storetest.Apply(t, s, w, storetest.Delete(other))
		storetest.Stored(t, s, w)
		_, err := s.Versions(t.Context(), []store.Key{w.Key})
		must(t, err)
		storetest.Apply(t, s, storetest.Delete(w))
	}
	for n := range 10 {
		wholeLife(-1 - n)
	}
	storetest.Fill(t, s, largeTable)

	t.Run("by key", func(t *testing.T) {
		for sql, lookups := range map[string]int{updateRows: 1, deleteRows: 2, selectRows: 1, selectVersions: 1} {
			checkKeptPlan(t, s, sql, lookups)
		}
		var name string
		must(t, s.pool.QueryRow(t.Context(), `SELECT name FROM pg_prepared_statements WHERE statement = $1`, updateRow).Scan(&name))
		explain := fmt.Sprintf("EXPLAIN EXECUTE %s (gen_random_uuid()%s, 1)", name, strings.Repeat(", NULL", 12))
		lines, err := query(t.Context(), s, forKey, explain, nil, pgx.RowTo[string])
		if plan := strings.Join(lines, "\n"); err != nil || !strings.Contains(plan, "retryledger_operations_pkey") {
			t.Errorf("a lone update should look up its key: %v\n%s", err, plan)
		}
	})

	for _, statistics := range []string{"stale", "fresh"} {
		if statistics == "fresh" {
			pgtest.Exec(t, dsn, "ANALYZE retryledger_operations")
		}
		t.Run(statistics+" statistics", func(t *testing.T) {
			for name, l := range storetest.Listings(largeTable) {
				sql, args := dialect.List(l.Query)
				checkPlan(t, s, name, listPrelude(l.Query), sql, args, l.Indexes...)
			}
			for _, now := range []int{0, largeTable} {
				checkPlan(t, s, "Due", forRanges, statement.Due, []any{time.Time{}, storetest.At(now), 100}, "by_due")
			}
			checkPlan(t, s, "Backlog", forRanges, statement.Backlog, nil, "by_inspection")
			checkPlan(t, s, "Settlements", forRanges, statement.Settlements, []any{[]byte("a"), 0, 10}, "retryledger_settlements_pkey")
			checkPlan(t, s, "Last", forRanges, statement.Last, []any{[]byte("a")}, "retryledger_journals_pkey")
		})
	}
}

func TestSearchForTurnsReadsOnlyThoseThatItReturns(t *testing.T) {
	t.Parallel()
	const backlog = 10_000
	dsn := pgtest.PlainDSN(t)
	s := openAt(t, dsn)
	pgtest.Exec(t, dsn, `ALTER TABLE retryledger_operations SET (autovacuum_enabled = false); ANALYZE retryledger_operations`)
	check := func(when string, now time.Time, most float64) {
		for name, q := range storetest.Turns(now) {
			sql, args := dialect.List(q)
			plan := explain(t, s, forRanges, sql, args)
			if _, rows := plan.reads(); rows > most {
				t.Errorf("%s, with %s, read %v rows:\n%+v", name, when, rows, plan)
			}
		}
	}
	check("no backlog", storetest.At(backlog), 0)
	storetest.FillBacklog(t, s, backlog)
	for _, statistics := range []string{"stale", "fresh"} {
		check("none due and "+statistics+" statistics", storetest.At(0), 0)
		check("all due and "+statistics+" statistics", storetest.At(backlog), 30)
		pgtest.Exec(t, dsn, "ANALYZE retryledger_operations")
	}
}

func TestSearchForUnindexedRowsReadsNoOthersWhileStatisticsSayThatAllAre(t *testing.T) {
	t.Parallel()
	dsn := pgtest.PlainDSN(t)
	s := openAt(t, dsn)
	storetest.Fill(t, s, 2000)
	pgtest.Exec(t, dsn, `ALTER TABLE retryledger_operations SET (autovacuum_enabled = false);
		UPDATE retryledger_operations SET terms = NULL, needs_stamp = true;
		ANALYZE retryledger_operations;
		UPDATE retryledger_operations SET needs_stamp = NULL`)
	q := store.Query{Unindexed: true, Descending: true, Limit: 256}
	sql, args := dialect.List(q)
	checkPlan(t, s, "Unindexed", listPrelude(q), sql, args, "unindexed")
}

func partialIndexSize(t *testing.T, s *Store) (size int64) {
	t.Helper()
	must(t, s.pool.QueryRow(t.Context(), `SELECT sum(pg_relation_size(indexrelid)) FROM pg_index
		WHERE indrelid = 'retryledger_operations'::regclass AND indpred IS NOT NULL`).Scan(&size))
	return size
}

func TestClaimWithRoomIsHeapOnlyAndUsualLifeEntersNoPartialIndex(t *testing.T) {
	t.Parallel()
	s := openAt(t, pgtest.PlainDSN(t))
	empty := partialIndexSize(t, s)
	writes := make([]store.Write, 1000)
	for n := range writes {
		writes[n] = storetest.Insert(n)
		writes[n].Record = bytes.Repeat([]byte("p"), 200)
	}
	storetest.Apply(t, s, writes...)

	// A page has room for one row to be claimed at a time, and grow.
	for n := range writes {
		writes[n] = storetest.Update(writes[n], storetest.Processing)
		writes[n].Record = bytes.Repeat([]byte("c"), 320)
	}
	var before, after int
	count := func(n *int) func(pgx.Row) error { return func(row pgx.Row) error { return row.Scan(n) } }
	const heapOnly = "SELECT pg_stat_get_xact_tuples_hot_updated('retryledger_operations'::regclass)"
	rows, _ := s.pool.Query(t.Context(), `SELECT key FROM retryledger_operations WHERE ctid::text LIKE '%,1)'`)
	firstOnPage, err := pgx.CollectRows(rows, pgx.RowTo[[16]byte])
	must(t, err)
	var claims []*store.Write
	var others []store.Write
	for n, w := range writes {
		if slices.Contains(firstOnPage, [16]byte(w.Key)) {
			claims = append(claims, &writes[n])
		} else {
			others = append(others, w)
		}
	}
	batch := newBatch(forKeys)
	batch.Queue(heapOnly).QueryRow(count(&before))
	batch.Queue(updateRows, updateArgs(claims)...)
	batch.Queue(heapOnly).QueryRow(count(&after))
	must(t, s.send(t.Context(), batch))
	if len(claims) == 0 || after-before != len(claims) {
		t.Errorf("%d of %d claims were heap-only", after-before, len(claims))
	}
	storetest.Apply(t, s, others...)

	for n := range writes {
		writes[n] = storetest.Update(writes[n], storetest.Completed)
		writes[n].DueAt, writes[n].Result = storetest.At(86400), []byte("reply")
	}
	storetest.Apply(t, s, writes...)
	if now := partialIndexSize(t, s); now != empty {
		t.Errorf("the partial indexes grew from %d to %d bytes", empty, now)
	}
	var stamped int
	must(t, s.pool.QueryRow(t.Context(), `SELECT count(terms) + count(needs_stamp) FROM retryledger_operations`).Scan(&stamped))
	if stamped > 0 {
		t.Errorf("the rows hold %d values that only a search needs", stamped)
	}
}
