package proxy

import (
	"errors"
	"io"
	"net"
	"net/http"
	"os"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// gate is an upstream that answers when it is told to.
type gate struct{ running, finish chan struct{} }

func newGate() gate { return gate{make(chan struct{}), make(chan struct{})} }

func (g gate) serve(w http.ResponseWriter, req *http.Request) {
	close(g.running)
	<-g.finish
	echo(w, req)
}

func TestVanishedClientLosesNoResultInEitherMode(t *testing.T) {
	t.Parallel()
	for step, line := range map[string]string{"shop/charge": "POST /charges", "shop/authorize": "POST /authorizations"} {
		g := newGate()
		r := newRig(t, g.serve, func(c *Config) { c.Outgoing = step == "shop/authorize" })
		first := r.send(line, keyed("k"), "amount=100")
		<-g.running
		first.conn.Close()
		// A round trip through the proxy and the ledger gives the hang-up time to be noticed.
		r.send("GET "+statusPath+"?id=k&step="+step, keyed("k"), "").gets(200, "", "processing")
		close(g.finish)
		r.reaches(step, "k", pb.State_STATE_COMPLETED)
		r.send(line, keyed("k"), "amount=100").gets(200, "completed", "amount=100")
		r.saw(1)
	}
}

func TestStopFinishesTheWorkUnderWay(t *testing.T) {
	t.Parallel()
	g := newGate()
	r := newRig(t, g.serve)
	idle := r.send("GET "+statusPath, nil, "")
	idle.gets(400, "uncertain")
	working := r.send("POST /charges", keyed("k"), "x")
	<-g.running
	r.stop()
	if _, err := idle.reader.ReadByte(); !errors.Is(err, io.EOF) {
		t.Errorf("the idle connection was not closed: %v", err)
	}
	close(g.finish)
	r.stopped()
	working.gets(200, "completed")
}

func TestStopDoesNotWaitForEver(t *testing.T) {
	t.Parallel()
	g := newGate()
	defer close(g.finish)
	r := newRig(t, g.serve, func(c *Config) { c.StopTimeout = time.Millisecond })
	stream := r.send("GET /events", nil, "")
	<-g.running
	r.stop()
	r.stopped()
	if _, err := io.ReadAll(stream.reader); errors.Is(err, os.ErrDeadlineExceeded) {
		t.Error("the stream outlived the proxy")
	}
}

func TestStalledClientsAreDroppedButASlowUpstreamIsNot(t *testing.T) {
	t.Parallel()
	const timeout = time.Second
	dropped := make(chan struct{})
	r := newRig(t, func(w http.ResponseWriter, req *http.Request) {
		switch req.URL.Path {
		case "/slow":
			_, _ = io.Copy(io.Discard, req.Body)
			time.Sleep(2 * timeout)
		case "/download":
			defer close(dropped)
			for chunk := make([]byte, 1<<20); ; {
				if _, err := w.Write(chunk); err != nil {
					return
				}
			}
		}
	}, func(c *Config) { c.ClientTimeout = timeout })

	silent, err := net.Dial("tcp", r.addr)
	r.must(err)
	defer silent.Close()
	r.must(silent.SetDeadline(time.Now().Add(30 * time.Second)))
	stalled := r.open("POST /charges", keyed("k", "Content-Length: 10"), "amount")
	refused := r.open("POST /charges", keyed(`"k`, "Content-Length: 10"), "amount")
	r.open("GET /download", nil, "")
	slow := r.send("POST /slow", nil, "x")

	if _, err := io.ReadAll(silent); err != nil {
		t.Errorf("a client that sends nothing was kept: %v", err)
	}
	stalled.gets(408, "uncertain")
	refused.gets(400, "uncertain")
	<-dropped
	slow.gets(200, "")
	r.send("POST /charges", keyed("k"), "amount=100").gets(200, "completed")
	r.saw(3)
}
