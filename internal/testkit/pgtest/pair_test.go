package pgtest

import "testing"

func TestFailoverLosesOnlyWhatFollowedTheCut(t *testing.T) {
	pair := StartPair(t)
	dsn := pair.DSN()
	pair.Cut()
	pair.Mend()
	Exec(t, dsn, "CREATE TABLE kept ()")

	pair.Cut()
	committed := make(chan error)
	go func() { committed <- execute(dsn, "CREATE TABLE lost ()") }()
	pair.AwaitCommit()
	pair.CancelWaits()
	pair.must(<-committed)
	pair.must(holds(dsn, "to_regclass('lost') IS NOT NULL"))

	pair.Failover()
	pair.must(holds(dsn, "to_regclass('kept') IS NOT NULL AND to_regclass('lost') IS NULL"))
	Exec(t, dsn, "CREATE TABLE lost ()")
}
