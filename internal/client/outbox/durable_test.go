package outbox_test

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/stack"
	"github.com/retryledger/retryledger/sdk/sqltx/outbox"
)

// hastyBox is an outbox whose sessions wait for no disk and no standby.
func hastyBox(t *testing.T, on stack.Kind, dsn string) box {
	hasty := dsn + "&synchronous_commit=off"
	b := box{t, on.Connect(t, hasty), on.Admin(t, hasty), hasty}
	pgtest.Exec(t, dsn, b.app.Schema())
	return b
}

func TestMessageThatWasSentSurvivesACrash(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		t.Parallel()
		// Nothing but a commit that asks for it writes the log out.
		cluster := pgtest.Start(t, "wal_writer_delay=10s", "wal_writer_flush_after=1GB", "bgwriter_lru_maxpages=0")
		b := hastyBox(t, on, cluster.DSN())
		b.publish("queue", "a")
		sent, crashed := make(chan struct{}), make(chan struct{})
		stop := b.run(outbox.Relay{Workers: 1, Routes: map[string]outbox.Route{"queue": func(context.Context, outbox.Message) error {
			close(sent)
			<-crashed
			return nil
		}}})
		<-sent
		err := cluster.Crash()
		close(crashed)
		stop()
		b.must(err)
		b.must(cluster.Restart())
		b.app.Reset()
		if left := b.list(); len(left) != 1 {
			t.Errorf("a message was sent, but after the crash the outbox holds %v", left)
		}
	})
}

func TestMessageIsNotSentUntilTheStandbyHasIt(t *testing.T) {
	stack.EachPostgres(t, func(t *testing.T, on stack.Kind) {
		t.Parallel()
		pair := pgtest.StartPair(t)
		b := hastyBox(t, on, pair.DSN())
		var sent atomic.Int32
		b.run(outbox.Relay{Routes: map[string]outbox.Route{"queue": func(context.Context, outbox.Message) error {
			sent.Add(1)
			return nil
		}}})
		pair.Cut()
		b.publish("queue", "a")
		// Once it has been taken twice, the first taking is over.
		b.await(1, func(m outbox.Message) bool {
			pair.CancelWaits()
			b.exec(`UPDATE retryledger_outbox SET due_at = now()
			WHERE serial IN (SELECT serial FROM retryledger_outbox FOR UPDATE SKIP LOCKED)`)
			return m.Tries >= 2
		})
		if n := sent.Load(); n != 0 {
			t.Fatalf("it was sent %d times while the standby lacked it", n)
		}
		pair.Mend()
		b.makeDue()
		b.drain()
		if sent.Load() == 0 {
			t.Error("it was never sent")
		}
	})
}

func TestMessageIsNotSentUntilMariaDBHasAReplica(t *testing.T) {
	t.Parallel()
	server := pgtest.StartMariaDB(t)
	pgtest.ExecMySQL(t, server.DSN(), `CREATE DATABASE shop`)
	dsn := server.DSN() + "shop?parseTime=false"
	b := box{t, stack.MariaDB.Connect(t, dsn), stack.MariaDB.Admin(t, dsn), dsn}
	b.must(b.app.Migrate(t.Context()))
	b.publish("events", "a")
	// With no replica, semi-synchronous replication gives up waiting, and tells no client.
	b.exec(`SET GLOBAL rpl_semi_sync_master_enabled = ON, GLOBAL rpl_semi_sync_master_timeout = 50`)
	c := &consumer{}
	b.run(c.relay())
	b.await(1, func(m outbox.Message) bool {
		b.makeDue()
		return m.Tries >= 2
	})
	c.want(b)
}
