package main

import (
	"bytes"
	"context"
	"net"
	"net/url"
	"time"

	"golang.org/x/sys/unix"

	"github.com/retryledger/retryledger/sdk"
)

// linkDelay is added in each direction.
const linkDelay = time.Millisecond

const externalAgreement = `
workflow: bench
steps:
  charge: {sender: orders, receiver: provider, grpc: /shop.v1.Payments/Charge, external: true}
`

// distance is one caller's call with a delay on every link, where round trips are all that counts.
func distance(ctx context.Context, l *lab) error {
	farLedger := func(steps string) (server ledger, addr string) {
		server = l.ledgerWith(ctx, l.farDatabase(l.database(ctx)), steps)
		return server, l.far(server.addr)
	}
	// call is made by rl, unless that is nil, to a service in a role.
	call := func(name string, rl *sdk.Client, stored func() int64, role string, args ...string) *contestant {
		return &contestant{name: name + ", 1 ms apart", callers: 1, stored: stored, work: l.charge(l.far(l.self(ctx, role, args...).addr), rl)}
	}
	guarded := func(name, steps, role string, args ...string) *contestant {
		server, addr := farLedger(steps)
		return call(name, l.connect(ctx, sdk.Dial, addr, "orders"), l.completed(ctx, server, "bench/charge"), role, append([]string{addr, "2"}, args...)...)
	}
	recipeDB, shared := l.recipeDatabase(ctx), l.ledger(ctx, l.database(ctx))
	sharedDB := l.farDatabase(shared.db)
	contestants := []*contestant{
		call("unguarded call", nil, nil, plainRole, "", ""),
		call("call with the recipe", nil, l.counter(ctx, recipeDB, recipeCount), recipeRole, l.farDatabase(recipeDB), "1"),
		guarded("guarded call", agreements, guardedRole),
		call("guarded call, in process", l.connect(ctx, embed, sharedDB, "orders"), l.completed(ctx, shared, "bench/charge"), embeddedRole, sharedDB, ""),
		guarded("external call", externalAgreement, plainRole),
		guarded("guarded call with pgtx", agreements, guardedRole, l.farDatabase(l.recipeDatabase(ctx))),
	}
	if err := l.race(ctx, contestants...); err != nil {
		return err
	}
	for _, c := range contestants[1:] {
		l.report.Ratios = append(l.report.Ratios, compare(c, contestants[0], medianLatency, 0))
	}
	return nil
}

func (l *lab) farDatabase(dsn string) string {
	u, err := url.Parse(dsn)
	if !l.check(err) {
		return ""
	}
	u.Host = l.far(u.Host)
	return u.String()
}

// far is an address that leads to addr over a slow link.
func (l *lab) far(addr string) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if !l.check(err) {
		return ""
	}
	l.cleanup(func() { _ = listener.Close() })
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			far, err := net.Dial("tcp", addr)
			if err != nil {
				near.Close()
				continue
			}
			go delay(far, near)
			go delay(near, far)
		}
	}()
	return listener.Addr().String()
}

// delay copies, with any number of writes on their way at once.
func delay(to, from net.Conn) {
	type packet struct {
		data []byte
		due  time.Time
	}
	packets := make(chan packet, 1024)
	go func() {
		defer close(packets)
		buf := make([]byte, 32<<10)
		for n, err := from.Read(buf); err == nil; n, err = from.Read(buf) {
			packets <- packet{bytes.Clone(buf[:n]), time.Now().Add(linkDelay)}
		}
	}()
	defer to.Close()
	for p := range packets {
		// Go's own timers are no finer than the delay itself.
		for left := time.Until(p.due); left > 0; left = time.Until(p.due) {
			_, _ = unix.Select(0, nil, nil, nil, new(unix.NsecToTimeval(left.Nanoseconds())))
		}
		_, _ = to.Write(p.data) // Its reader meets the same error.
	}
}
