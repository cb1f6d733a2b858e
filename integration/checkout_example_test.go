package integration

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// These tests follow examples/checkout/README.md.

// checkoutExample runs the example's programs against one ledger.
type checkoutExample struct {
	*testing.T
	ledger *harness.Server
}

func newCheckoutExample(t *testing.T, agreements string) checkoutExample {
	t.Parallel()
	file, err := filepath.Abs("../examples/checkout/" + agreements)
	harness.Must(t, err)
	return checkoutExample{t, harness.Serve(t, harness.SQLite(t), "--agreements="+file)}
}

func (e checkoutExample) start(program string, flags ...string) *harness.Process {
	return harness.Start(e, harness.Program(e, "examples/checkout/"+program), append(flags, "-ledger="+e.ledger.Addr)...)
}

func (e checkoutExample) serve(program string, flags ...string) (p *harness.Process, addr string) {
	p = e.start(program, append(flags, "-listen="+harness.AnyPort)...)
	return p, p.Await(`listening on (\S+)\n`)[1]
}

// order runs orders, which must print want, and returns what it printed.
func (e checkoutExample) order(payments, flags, want string) string {
	e.Helper()
	p := e.start("orders", append(strings.Fields(flags), "-payments="+payments)...)
	if p.Wait(); !strings.Contains(p.Output(), want) {
		e.Fatalf("orders %s printed %q, want %q", flags, p.Output(), want)
	}
	return p.Output()
}

func (e checkoutExample) wantPrinted(p *harness.Process, word string, want int) {
	e.Helper()
	p.Await(fmt.Sprintf(`(?s)(%s.*){%d}`, word, want))
	if got := strings.Count(p.Output(), word); got != want {
		e.Errorf("%s printed %q %d times, want %d", p, word, got, want)
	}
}

func TestSmallCheckoutExampleChargesOnce(t *testing.T) {
	e := newCheckoutExample(t, "agreements.yaml")
	payments, addr := e.serve("payments")
	e.order(addr, "-id order-1", e.order(addr, "-id order-1", "paid: charge-"))
	e.order(addr, "-id order-1 -amount 1", "conflict")
	e.order(addr, "-id order-2 -amount 0", "declined")
	e.wantPrinted(payments, "charged", 1)
}

func TestDurableCheckoutExampleSurvivesALostReplyAndACrash(t *testing.T) {
	e := newCheckoutExample(t, "durable/agreements.yaml")
	dsn := pgtest.DSN(t)
	partners, partnersAddr := e.serve("partners")
	flags := []string{"-db=" + dsn, "-partners=" + partnersAddr}

	durable, addr := e.serve("durable", flags...)
	e.order(addr, "-id order-1", "paid")
	e.order(addr, "-id order-2 -customer declined", "declined: ")
	e.order(addr, "-id order-3 -customer unlucky", "paid")
	if status := durable.Terminate().Status; status != 0 {
		t.Errorf("durable stopped with status %d", status)
	}

	durable, addr = e.serve("durable", append(flags, "-crash")...)
	e.order(addr, "-id order-4", "may have been charged")
	committed := durable.Await(`with (\S+) committed`)[1]
	_, addr = e.serve("durable", flags...)
	harness.Eventually(t, func() error {
		shown := e.ledger.MustRun("ops", "show", "checkout/charge", "order-4")
		if !strings.Contains(shown, "committed its receipt") || !strings.Contains(shown, "checkout/authorize") {
			return fmt.Errorf("no verdict or no child in:\n%s", shown)
		}
		return nil
	})
	e.order(addr, "-id order-4", "paid: "+committed)

	e.wantPrinted(partners, "authorized", 3)
	e.wantPrinted(partners, "mailed", 3)
	if charges := textColumn(t, applicationPool(t, dsn), `SELECT id FROM charges`); len(charges) != 3 {
		t.Errorf("the charges are %v, want 3", charges)
	}
}
