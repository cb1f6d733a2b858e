package pgtest

import (
	"errors"
	"testing"
)

// Pair is a primary and its synchronous standby. Its methods fail the test on
// an error, and belong on the test's own goroutine.
type Pair struct {
	t testing.TB
	// Primary's address survives Failover, as a floating address would.
	Primary *Cluster
	standby *Cluster
}

// StartPair starts a private pair, and removes it when the test ends.
func StartPair(t testing.TB, settings ...string) *Pair {
	t.Helper()
	// No commit returns until the standby is back, so it must not wait long to reconnect.
	p := &Pair{t: t, Primary: Start(t, append([]string{"wal_retrieve_retry_interval=50ms"}, settings...)...)}
	p.AddStandby()
	return p
}

// DSN is the URL of whichever cluster is the primary.
func (p *Pair) DSN() string { return p.Primary.DSN() }

// AddStandby gives the primary a new synchronous standby, after Failover.
func (p *Pair) AddStandby() {
	p.t.Helper()
	p.standby = Standby(p.t, p.Primary, Synchronous)
}

// Recover starts a primary that has crashed, and waits until commits reach the standby again.
func (p *Pair) Recover() {
	p.t.Helper()
	p.must(p.Primary.Restart())
	p.must(p.Primary.await(followedSynchronously))
}

// Cut takes the standby away. It gets no later commit, and each one waits for it.
func (p *Pair) Cut() {
	p.t.Helper()
	p.must(p.standby.Stop())
}

// Mend brings the standby back, and waits until commits reach it.
func (p *Pair) Mend() {
	p.t.Helper()
	p.must(p.standby.Restart())
	p.must(p.Primary.await(followedSynchronously))
}

const waiting = " FROM pg_stat_activity WHERE wait_event = 'SyncRep'"

// AwaitCommit returns once a commit is waiting for the standby.
func (p *Pair) AwaitCommit() {
	p.t.Helper()
	p.must(p.Primary.await("EXISTS (SELECT" + waiting + ")"))
}

// CancelWaits ends the wait of every commit that is waiting, if there is any.
// Each succeeds with a warning, and its rows show although the standby lacks them.
func (p *Pair) CancelWaits() {
	p.t.Helper()
	p.must(execute(p.DSN(), "SELECT pg_cancel_backend(pid)"+waiting))
}

// Failover destroys the primary, and promotes the standby at its address. What
// was committed since Cut is lost. The new primary has no standby.
func (p *Pair) Failover() {
	p.t.Helper()
	p.must(errors.Join(p.Primary.Close(), p.standby.Stop()))
	p.must(p.standby.Restart())
	p.must(p.standby.Promote())
	p.standby.port = p.Primary.port
	p.Primary, p.standby = p.standby, nil
	p.must(p.Primary.Restart())
}

func (p *Pair) must(err error) {
	p.t.Helper()
	if err != nil {
		p.t.Fatal(err)
	}
}
