package integration

import (
	"flag"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// These tests run the programs of examples/checkout.

var fullOutages = flag.Bool("full-outages", false, "run the checkout with its own agreements and outages of 30 s, which takes minutes")

const checkoutOrders = 30

// checkoutService is a program of the example that can be killed, and started again on its port.
type checkoutService struct {
	*harness.Process
	t                  *testing.T
	name, addr, ledger string
	dsn                string
	flags              []string
}

func (s *checkoutService) start() {
	harness.Eventually(s.t, func() error {
		cmd := exec.Command(harness.Program(s.t, "examples/checkout/"+s.name), append(s.flags, "-db="+s.dsn, "-listen="+s.addr)...)
		cmd.Env = []string{"RETRYLEDGER_SERVER=" + s.ledger}
		s.Process = harness.StartCommand(s.t, cmd)
		// An outgoing connection may have borrowed the port meanwhile.
		addr := s.Await(`listening on (\S+)\n|address already in use`)[1]
		if addr == "" {
			return fmt.Errorf("%s is in use", s.addr)
		}
		s.addr = addr
		return nil
	})
}

type checkout struct {
	*testing.T
	outage                     time.Duration
	ledger                     *harness.Server
	orders, payments, provider *checkoutService
}

// startCheckout gives payments the database at paymentsDSN.
func startCheckout(t *testing.T, paymentsDSN string, providerFails bool) checkout {
	file, err := os.ReadFile("../examples/checkout/agreements.yaml")
	harness.Must(t, err)
	c, agreements := checkout{T: t, outage: 30 * time.Second}, string(file)
	if !*fullOutages {
		c.outage, agreements = 4*time.Second, strings.ReplaceAll(agreements, "}", ", budget: 4s, lease: 3s, run_timeout: 10s, cooldown: 1s}")
	}
	c.ledger = harness.Serve(t, harness.SQLite(t), "--agreements="+harness.File(t, "agreements.yaml", agreements))
	start := func(name, dsn string, flags ...string) *checkoutService {
		s := &checkoutService{t: t, name: name, addr: harness.AnyPort, ledger: c.ledger.Addr, dsn: dsn, flags: slices.Clip(flags)}
		s.start()
		return s
	}
	// The delay keeps captures under way for the failure to meet.
	flags := []string{"-delay=700ms"}
	if providerFails {
		flags = append(flags, "-outage="+c.outage.String())
	}
	c.provider = start("provider", pgtest.DSN(t), flags...)
	c.payments = start("payments", paymentsDSN, "-provider=http://"+c.provider.addr)
	c.orders = start("orders", pgtest.DSN(t), "-payments="+c.payments.addr)
	return c
}

func (c checkout) place(id, customer string) {
	req, err := http.NewRequestWithContext(c.Context(), http.MethodPut, fmt.Sprintf("http://%s/orders/%s?amount=4200&customer=%s", c.orders.addr, id, customer), nil)
	harness.Must(c, err)
	resp, err := http.DefaultClient.Do(req)
	harness.Must(c, err)
	if resp.Body.Close(); resp.StatusCode != http.StatusOK {
		c.Fatalf("order %s got %s", id, resp.Status)
	}
}

// play places the orders, stops something while money is being taken, and starts it again after the outage.
func (c checkout) play(stop, start func()) {
	var want []string
	for i := range checkoutOrders {
		want = append(want, fmt.Sprintf("order-%02d", i+1))
		c.place(want[i], "acme")
	}
	c.place("refused", "declined")
	c.place("rejected", "unknown")
	c.provider.Await(`took`)
	began := time.Now()
	stop()
	time.Sleep(c.outage)
	start()

	column := func(s *checkoutService, sql string) []string {
		pool := applicationPool(c.T, s.dsn)
		defer pool.Close()
		return textColumn(c.T, pool, sql)
	}
	for deadline := time.Now().Add(10 * time.Minute); ; time.Sleep(time.Second) {
		pending := column(c.orders, `SELECT id FROM orders WHERE state = 'pending'`)
		if len(pending) == 0 {
			break
		}
		if time.Now().After(deadline) {
			c.Fatalf("still pending: %v\n%s", pending, c.ledger.MustRun("ops", "show", "checkout/charge", pending[0]))
		}
	}
	c.Logf("every order had ended %s after the failure began", time.Since(began).Round(time.Second))
	for what, got := range map[string][]string{
		"captured":    column(c.provider, `SELECT order_id FROM captures ORDER BY 1`),
		"booked":      column(c.payments, `SELECT order_id FROM charges ORDER BY 1`),
		"marked paid": column(c.orders, `SELECT id FROM orders WHERE state = 'paid' ORDER BY 1`),
	} {
		if !slices.Equal(got, want) {
			c.Errorf("%s: %v, want each of %d orders once", what, got, checkoutOrders)
		}
	}
	if declined := column(c.orders, `SELECT id FROM orders WHERE state = 'declined' ORDER BY 1`); !slices.Equal(declined, []string{"refused", "rejected"}) {
		c.Errorf("declined: %v, want the orders with a bad card and an unknown customer", declined)
	}
	if left := column(c.orders, `SELECT id FROM retryledger_outbox`); len(left) > 0 {
		c.Errorf("the outbox still holds %v", left)
	}
	if left := c.ledger.MustRun("ops", "list", "--state", "uncertain"); strings.Contains(left, "checkout/") {
		c.Errorf("left for a person:\n%s", left)
	}
	c.ledger.MustRun("audit")
}

func TestCheckoutPaysEveryOrderOnceThroughEachOutage(t *testing.T) {
	t.Parallel()
	run := func(name string, test func(*testing.T)) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t)
		})
	}
	run("the provider answers 503", func(t *testing.T) { startCheckout(t, pgtest.DSN(t), true).play(func() {}, func() {}) })
	run("the database of payments is down", func(t *testing.T) {
		db := pgtest.Start(t)
		startCheckout(t, db.DSN(), false).play(func() { harness.Must(t, db.Crash()) }, func() { harness.Must(t, db.Restart()) })
	})
	run("the ledger is down", func(t *testing.T) {
		c := startCheckout(t, pgtest.DSN(t), false)
		c.play(c.ledger.Kill, func() { c.ledger.Restart() })
	})
	for i, name := range []string{"orders", "payments", "the provider"} {
		run(name+" is killed", func(t *testing.T) {
			c := startCheckout(t, pgtest.DSN(t), false)
			s := []*checkoutService{c.orders, c.payments, c.provider}[i]
			c.play(s.Kill, s.start)
		})
	}
}

func TestCheckoutOwesUsAtMostFortyLines(t *testing.T) {
	t.Parallel()
	agreements, err := os.ReadFile("../examples/checkout/agreements.yaml")
	harness.Must(t, err)
	lines := strings.Count(string(agreements), "\n")
	ours := regexp.MustCompile(`\b(rl|sdk|pgtx|outbox|httpguard)\.[A-Z]|retryledger/sdk`)
	for _, program := range []string{"orders", "payments", "provider"} {
		source, err := os.ReadFile("../examples/checkout/" + program + "/main.go")
		harness.Must(t, err)
		for line := range strings.Lines(string(source)) {
			if strings.HasSuffix(line, "// rl\n") {
				lines++
			} else if ours.MatchString(line) {
				t.Errorf("%s does not mark %q", program, line)
			}
		}
	}
	if lines > 40 {
		t.Errorf("%d lines are there because of retryledger", lines)
	}
}
