package model

import (
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// A process repeats an unanswered request to the ledger this often, this far apart.
const (
	maxTries     = 3
	replyTimeout = 300 * time.Millisecond
)

// process is one replica at one task. Its fate is drawn when it starts.
type process struct {
	*world
	dead    bool
	wakesAt time.Duration
}

func (w *world) spawn(name string) *process {
	p := &process{world: w}
	fate := func() time.Duration { return w.upTo(pick(w, 30*time.Millisecond, 300*time.Millisecond, lease)) }
	if w.fault(processDied) {
		w.after(fate(), func() {
			p.dead = true
			w.logf("a %s dies", name)
		})
	}
	if w.fault(processStalled) {
		w.after(fate(), func() {
			p.wakesAt = w.now + lease + w.delay()
			w.logf("a %s stalls until %v", name, p.wakesAt)
		})
	}
	return p
}

// run does something as soon as the process can.
func (p *process) run(do func()) {
	switch {
	case p.dead:
	case p.now < p.wakesAt:
		p.after(p.wakesAt-p.now, func() { p.run(do) })
	default:
		do()
	}
}

func (p *process) sleep(d time.Duration, then func()) { p.after(d, func() { p.run(then) }) }

// ask makes a request of the ledger, and repeats it while no reply comes. It
// calls then once: with nil if it got an error or gave up.
func (p *process) ask(item *pb.BatchItem, then func(*pb.BatchResult)) {
	done := false
	finish := func(result *pb.BatchResult) {
		if !done {
			done = true
			then(result)
		}
	}
	var try func(n int)
	try = func(n int) {
		if done || n == maxTries {
			finish(nil)
			return
		}
		p.transmit(func() {
			result := p.serve(item)
			p.transmit(func() { p.run(func() { finish(result) }) })
		})
		p.sleep(replyTimeout, func() { try(n + 1) })
	}
	try(0)
}

// watch waits on Status until the state changes, or for d.
func (p *process) watch(d time.Duration, then func()) {
	wake := once(then)
	p.watchers = append(p.watchers, func() { p.run(wake) })
	p.sleep(d, wake)
}

func once(do func()) func() {
	done := false
	return func() {
		if !done {
			done = true
			do()
		}
	}
}
