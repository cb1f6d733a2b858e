package main

import (
	"context"
	"fmt"
	"time"
)

// reportSize gives the bytes for each row of the table that a contestant has filled, with its indexes.
func (l *lab) reportSize(ctx context.Context, c *contestant, dsn, table string) {
	report := func(when string) {
		size := query[float64](ctx, l, dsn, fmt.Sprintf("SELECT pg_total_relation_size('%s')::float8 / count(*) FROM %[1]s", table))
		l.report.addFigure(fmt.Sprintf("stored for each %s, %s", c.name, when), size, "bytes")
	}
	for _, vacuum := range []string{"VACUUM", "VACUUM FULL"} {
		l.exec(ctx, dsn, vacuum+" "+table)
		report("after " + vacuum)
	}

	// A vacuum gives dead rows' space only to later rows, and a run is too short for autovacuum.
	// That comes to the ledger's table whenever a twentieth of its rows are dead.
	const bursts, burst = 20, 250 * time.Millisecond
	l.exec(ctx, dsn, "TRUNCATE "+table)
	for range bursts {
		_, err := l.measure(ctx, c, burst)
		l.check(err)
		l.exec(ctx, dsn, "VACUUM "+table)
	}
	report("vacuumed as it grows")
}
