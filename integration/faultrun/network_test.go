package faultrun

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/Shopify/toxiproxy/v2"
	"github.com/Shopify/toxiproxy/v2/toxics"
	"github.com/rs/zerolog"

	"github.com/retryledger/retryledger/integration/internal/harness"
)

// trouble is what befalls the data that passes a valve, until over is closed.
type trouble struct {
	// hold keeps it back until then, and drop closes its connection in place of delivering it.
	hold, drop bool
	over       chan struct{}
}

// valve is a toxic that stays in place and is switched. Toxiproxy's own can take
// minutes to remove, or hang, when they hold data for a process that was killed.
type valve struct{ trouble atomic.Pointer[trouble] }

func init() { toxics.Register("valve", new(valve)) }

func (v *valve) Pipe(stub *toxics.ToxicStub) {
	defer stub.Close()
	for chunk := range stub.Input {
		if now := v.trouble.Load(); now != nil {
			if now.hold {
				<-now.over
			}
			if now.drop {
				stub.Close()
			}
		}
		if !stub.Closed() {
			stub.Output <- chunk
		}
	}
}

// proxy is a Toxiproxy in front of one process.
type proxy struct {
	t *testing.T
	*toxiproxy.Proxy
	// valves has one for each stream.
	valves map[string]*valve
}

const (
	requests = "upstream"
	replies  = "downstream"
)

func newProxy(t *testing.T, upstream string) *proxy {
	t.Helper()
	owner := toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop())
	p := &proxy{t, toxiproxy.NewProxy(owner, upstream, harness.AnyPort, upstream), map[string]*valve{}}
	for _, stream := range []string{requests, replies} {
		added, err := p.Toxics.AddToxicJson(strings.NewReader(fmt.Sprintf(`{"type": "valve", "stream": %q}`, stream)))
		harness.Must(t, err)
		p.valves[stream] = added.Toxic.(*valve)
	}
	harness.Must(t, p.Start())
	t.Cleanup(p.Stop)
	return p
}

// pointAt cuts the connections, and sends new ones to another process.
func (p *proxy) pointAt(upstream string) {
	p.t.Helper()
	harness.Must(p.t, p.Update(&toxiproxy.Proxy{Listen: p.Listen, Upstream: upstream, Enabled: true}))
}

// proxies are those in front of one kind of process.
type proxies []*proxy

func (all proxies) addrs() []string {
	addrs := make([]string, len(all))
	for i, p := range all {
		addrs[i] = p.Listen
	}
	return addrs
}

// faults each strike some of the proxies, or all of them.
func (all proxies) faults(to string) []fault {
	strike := func(name string, kind trouble, streams ...string) fault {
		return fault{name + " the " + to, func() func() {
			now := kind
			now.over = make(chan struct{})
			struck := rand.Perm(len(all))[:1+rand.IntN(len(all))]
			set := func(t *trouble) {
				for _, i := range struck {
					for _, stream := range streams {
						all[i].valves[stream].trouble.Store(t)
					}
				}
			}
			set(&now)
			return func() {
				set(nil)
				close(now.over)
			}
		}}
	}
	return []fault{
		strike("cut connections to", trouble{drop: true}, requests, replies),
		strike("stall requests to", trouble{hold: true}, requests),
		strike("lose replies from", trouble{hold: true, drop: true}, replies),
	}
}
