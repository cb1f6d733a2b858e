package faultrun

import (
	"database/sql"
	"net/url"
	"strings"
	"time"

	_ "modernc.org/sqlite" // to take the write lock from outside

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// onPostgres starts three servers on a primary that has a synchronous standby.
func (w *world) onPostgres() {
	t := w.t
	pair := pgtest.StartPair(t)
	var toDatabase proxies
	for range 3 {
		p := newProxy(t, pair.Primary.Addr())
		toDatabase = append(toDatabase, p)
		w.addServer(strings.Replace(pair.DSN(), pair.Primary.Addr(), p.Listen, 1))
	}
	failOver := func() {
		pair.Failover()
		pair.AddStandby()
	}
	w.outages = append(toDatabase.faults("database"),
		fault{"crash PostgreSQL", func() func() {
			harness.Must(t, pair.Primary.Crash())
			return pair.Recover
		}},
		fault{"promote the standby", func() func() {
			harness.Must(t, pair.Primary.Crash())
			return failOver
		}},
		fault{"cut the standby off and then promote it", func() func() {
			pair.Cut()
			pair.AwaitCommit()
			return func() {
				// Each cancellation shows rows that the failover will undo, and lets the servers go on to read them.
				for end := time.Now().Add(longestFault); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
					pair.CancelWaits()
				}
				failOver()
			}
		}},
		fault{"make PostgreSQL read-only", func() func() {
			harness.Must(t, pair.Primary.SetReadOnly(true))
			return func() { harness.Must(t, pair.Primary.SetReadOnly(false)) }
		}})
}

// onSQLite starts one server.
func (w *world) onSQLite() {
	t, path := w.t, harness.SQLite(w.t)
	server := w.addServer(path)
	w.outages = append(fullDisk(t, server), fault{"lock SQLite", func() func() {
		db, err := sql.Open("sqlite", (&url.URL{Scheme: "file", Path: path, RawQuery: "_txlock=immediate&_pragma=busy_timeout(1000)"}).String())
		harness.Must(t, err)
		tx, err := db.Begin()
		// A paused server may hold the lock itself, to the same effect.
		if err != nil && !strings.Contains(err.Error(), "SQLITE_BUSY") && !strings.Contains(err.Error(), "locking protocol") {
			t.Fatal(err)
		}
		return func() {
			if err == nil {
				harness.Must(t, tx.Rollback())
			}
			harness.Must(t, db.Close())
		}
	}})
}
