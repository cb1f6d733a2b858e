package faultrun

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/integration/faultrun/internal/history"
	"github.com/retryledger/retryledger/integration/faultrun/internal/workload"
	"github.com/retryledger/retryledger/integration/internal/harness"
)

const (
	senders   = 2
	receivers = 2
)

// world is one ledger with its servers and parties. Every connection between them crosses a proxy.
type world struct {
	t       *testing.T
	servers []*harness.Server
	// databases has what each server was given as its --db.
	databases          []string
	senders, receivers []*member
	// members is all of those.
	members []*member
	// outages are the faults that strike no process.
	outages []fault

	config workload.Config
	tails  map[string]*history.Tail

	history history.History
	// settled holds the IDs of which a party has been told Completed or Failed.
	settled  map[string]bool
	unserved int
}

// member is a process that faults may strike.
type member struct {
	role string
	*harness.Process
	// start starts it again, where the others expect it.
	start func() *harness.Process
}

func newWorld(t *testing.T) *world {
	return &world{
		t:       t,
		config:  workload.Config{Logs: harness.Folder(t), Bank: workload.Bank(harness.Folder(t))},
		tails:   map[string]*history.Tail{},
		history: history.History{},
		settled: map[string]bool{},
	}
}

func (w *world) addServer(db string) *harness.Server {
	server := harness.Serve(w.t, db, harness.Agreements(w.t, workload.Agreements), "--http=off")
	w.servers, w.databases = append(w.servers, server), append(w.databases, db)
	w.members = append(w.members, &member{"server", server.Process, func() *harness.Process {
		server.Restart()
		return server.Process
	}})
	return server
}

// addParties starts the traffic, at a rate in calls a second over all senders.
func (w *world) addParties(rate float64) {
	var toServers, toReceivers proxies
	for _, server := range w.servers {
		toServers = append(toServers, newProxy(w.t, server.Addr))
	}
	w.config.Ledger, w.config.Listen = strings.Join(toServers.addrs(), ","), harness.AnyPort
	for i := range receivers {
		var front *proxy
		w.receivers = append(w.receivers, w.addParty(i, "receiver", "receive", func(addr string) {
			if front == nil {
				front = newProxy(w.t, addr)
			}
			front.pointAt(addr)
		}))
		toReceivers = append(toReceivers, front)
	}
	w.config.Receivers, w.config.Rate = toReceivers.addrs(), rate/senders
	for i := range senders {
		w.senders = append(w.senders, w.addParty(i, "sender", "send", func(string) {}))
	}
	w.outages = append(w.outages, toServers.faults("servers")...)
	w.outages = append(w.outages, toReceivers.faults("receivers")...)
}

// addParty starts a role's nth process. One that embeds its server reaches the database as some stand-alone server does.
func (w *world) addParty(n int, role, part string, ready func(string)) *member {
	settings := w.config
	if n < *embedding {
		role, settings.DB = role+" with its own server", w.databases[len(w.members)%len(w.databases)]
	}
	config, err := json.Marshal(settings)
	harness.Must(w.t, err)
	m := &member{role: role, start: func() *harness.Process {
		p := harness.Start(w.t, harness.Program(w.t, "integration/faultrun/internal/party"), part, string(config))
		ready(p.Await(`ready (\S+)\n`)[1])
		return p
	}}
	m.Process = m.start()
	w.members = append(w.members, m)
	return m
}

// processFaults kills and pauses each member.
func (w *world) processFaults() []fault {
	var faults []fault
	for _, m := range w.members {
		faults = append(faults,
			fault{"kill a " + m.role, func() func() {
				m.Kill()
				return func() { m.Process = m.start() }
			}},
			fault{"pause a " + m.role, func() func() {
				m.Pause()
				return m.Resume
			}})
	}
	return faults
}

// awaitSettled waits until so many operations have been settled in all, which
// shows that the world has recovered by itself.
func (w *world) awaitSettled(goal int) {
	w.t.Helper()
	harness.Eventually(w.t, func() error {
		for _, m := range w.members {
			if m.Exited() {
				w.t.Fatalf("a %s ended by itself", m.role)
			}
		}
		if w.readLogs(); len(w.settled) < goal {
			return fmt.Errorf("too little traffic: %d operations are settled, want %d", len(w.settled), goal)
		}
		return nil
	})
}

// readLogs adds to the history what the parties have recorded since the last time.
func (w *world) readLogs() {
	logs, err := os.ReadDir(w.config.Logs)
	harness.Must(w.t, err)
	for _, log := range logs {
		if w.tails[log.Name()] == nil {
			file, err := os.Open(filepath.Join(w.config.Logs, log.Name()))
			harness.Must(w.t, err)
			w.t.Cleanup(func() { file.Close() })
			w.tails[log.Name()] = &history.Tail{File: file}
		}
		lines, err := w.tails[log.Name()].Next()
		harness.Must(w.t, err)
		for _, line := range lines {
			w.add(line)
		}
	}
}

func (w *world) add(line history.Line) {
	w.unserved += line.Unserved
	if ack := line.Ack; ack != nil {
		op := w.history.Of(ack.ID)
		op.Acks = append(op.Acks, *ack)
	}
	if call := line.Call; call != nil {
		op := w.history.Of(call.ID)
		op.Calls = append(op.Calls, *call)
		if call.Result == history.Completed || call.Result == history.Failed {
			w.settled[call.ID] = true
		}
	}
}
