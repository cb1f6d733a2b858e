package faultrun

import (
	"database/sql"
	"net/url"
	"strings"

	_ "modernc.org/sqlite" // to take the write lock from outside

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/pgtest"
)

// onPostgres starts three servers on a primary that has a synchronous standby.
func (w *world) onPostgres() {
	t := w.t
	// No commit returns until the standby is back, so it must not wait long to reconnect.
	primary := pgtest.Start(t, "wal_retrieve_retry_interval=50ms")
	standby := pgtest.Standby(t, primary, pgtest.Synchronous)
	var toDatabase proxies
	for range 3 {
		p := newProxy(t, primary.Addr())
		toDatabase = append(toDatabase, p)
		w.addServer(strings.Replace(primary.DSN(), primary.Addr(), p.Listen, 1))
	}
	w.outages = append(toDatabase.faults("database"),
		fault{"crash PostgreSQL", func() func() {
			harness.Must(t, primary.Crash())
			return func() { harness.Must(t, primary.Restart()) }
		}},
		fault{"promote the standby", func() func() {
			harness.Must(t, primary.Close())
			return func() {
				primary = standby
				harness.Must(t, primary.Promote())
				for _, p := range toDatabase {
					p.pointAt(primary.Addr())
				}
				standby = pgtest.Standby(t, primary, pgtest.Synchronous)
			}
		}},
		fault{"make PostgreSQL read-only", func() func() {
			harness.Must(t, primary.SetReadOnly(true))
			return func() { harness.Must(t, primary.SetReadOnly(false)) }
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
