package integration

import (
	"net"
	"net/netip"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/integration/internal/shop"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

func TestCallsFailOverBetweenTheAddressesOfADNSName(t *testing.T) {
	t.Parallel()
	db, agreement := pgtest.DSN(t), shop.Agreement(t, "sender: orders")
	first := harness.Serve(t, db, agreement)
	_, port, err := net.SplitHostPort(first.Addr)
	harness.Must(t, err)
	second := harness.Serve(t, db, agreement, "--listen=127.0.0.2:"+port)

	target, payments := "dns://"+nameServer(t, "127.0.0.1", "127.0.0.2")+"/ledger.test:"+port, new(shop.Payments)
	load := shop.StartLoad(t, payments, 8, shop.Orders(t, target, payments.Serve(t, target)))
	for _, server := range []*harness.Server{first, second} {
		load.Await(50)
		server.Kill()
		load.Await(50)
		server.Restart()
	}
	load.Stop()
}

// nameServer starts a DNS server that gives every name these IPv4 addresses, and returns its own.
func nameServer(t *testing.T, addresses ...string) string {
	t.Helper()
	conn, err := net.ListenPacket("udp", harness.AnyPort)
	harness.Must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	go func() {
		for packet := make([]byte, 1500); ; {
			n, asker, err := conn.ReadFrom(packet)
			if err != nil {
				return
			}
			var m dnsmessage.Message
			if m.Unpack(packet[:n]) != nil || len(m.Questions) != 1 {
				continue
			}
			m.Response, m.Authoritative, m.Additionals = true, true, nil
			for _, address := range addresses {
				if q := m.Questions[0]; q.Type == dnsmessage.TypeA {
					m.Answers = append(m.Answers, dnsmessage.Resource{
						Header: dnsmessage.ResourceHeader{Name: q.Name, Class: q.Class},
						Body:   &dnsmessage.AResource{A: netip.MustParseAddr(address).As4()},
					})
				}
			}
			if reply, err := m.Pack(); err == nil {
				_, _ = conn.WriteTo(reply, asker)
			}
		}
	}()
	return conn.LocalAddr().String()
}
