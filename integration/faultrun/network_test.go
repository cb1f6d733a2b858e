package faultrun

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/Shopify/toxiproxy/v2"
	"github.com/rs/zerolog"

	"github.com/retryledger/retryledger/integration/internal/harness"
)

// proxy is a Toxiproxy in front of one process.
type proxy struct {
	t *testing.T
	*toxiproxy.Proxy
}

func newProxy(t *testing.T, upstream string) *proxy {
	t.Helper()
	owner := toxiproxy.NewServer(toxiproxy.NewMetricsContainer(nil), zerolog.Nop())
	p := &proxy{t, toxiproxy.NewProxy(owner, upstream, harness.AnyPort, upstream)}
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
	toxic := func(name, kind, stream, attributes string) fault {
		return fault{fmt.Sprintf(name, to), func() func() {
			var struck proxies
			for _, i := range rand.Perm(len(all))[:1+rand.IntN(len(all))] {
				_, err := all[i].Toxics.AddToxicJson(strings.NewReader(fmt.Sprintf(`{"type": %q, "stream": %q, "attributes": %s}`, kind, stream, attributes)))
				harness.Must(all[i].t, err)
				struck = append(struck, all[i])
			}
			return func() {
				for _, p := range struck {
					p.Toxics.ResetToxics(context.Background())
				}
			}
		}}
	}
	return []fault{
		toxic("cut connections to the %s", "timeout", "upstream", `{"timeout": 1}`),
		toxic("stall requests to the %s", "latency", "upstream", `{"latency": 2500}`),
		toxic("lose replies from the %s", "timeout", "downstream", `{"timeout": 0}`),
	}
}
