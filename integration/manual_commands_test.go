package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk/pgtx"
)

// The programs that make the traffic which a page takes for granted.
const (
	smallLedger   = "retryledger serve --agreements examples/grpc/agreements.yaml"
	smallPayments = "go run ./examples/grpc/payments"
	smallOrder    = "go run ./examples/grpc/orders -id "
)

func TestTutorialGoesAsItSays(t *testing.T) {
	t.Parallel()
	pgtest.Need(t, "curl")
	p := openPage(t, "docs/tutorial.md", "")
	p.start("serve")
	p.saveAgreement("tutorial.yaml", "")
	p.run("lint", 0)
	p.run("apply", 0, "checkout/charge")
	p.run("thread show", 0, "orders", "payments")
	p.check("curl -fsS http://127.0.0.1:7412/workflows/checkout | grep -c orders", 0)

	payments := p.start("payments")
	paid := p.run("order-1", 0, "^paid: charge-")
	p.run("order-1", 0, "^"+regexp.QuoteMeta(paid)+"$")
	p.run("-amount 1", 1, "conflict")
	rejected := p.next("-amount 0")
	for range 2 {
		p.check(rejected, 1, "declined: .*the amount must be positive")
	}
	wantPrinted(t, payments, "charged", 1)

	p.run("order-2", 1, "certainly not charged", "last status UNAVAILABLE")
	p.run("ops show", 0, "NOT_APPLIED", "attempt 3")

	payments = p.start("-crash")
	call := p.next("order-3")
	const uncertain = `may have been charged \(FailedPrecondition\).*uncertain`
	p.check(call, 1, uncertain)
	wantPrinted(t, payments, "charged", 1)
	payments = p.serve(smallPayments)
	p.check(call, 1, uncertain)

	p.run("ops find", 0, "^Not known")
	p.run("ops show", 0, "UNCERTAIN", "ended with UNAVAILABLE", "What to do next.*retryledger ops resolve checkout/charge order-3")
	p.run("ops resolve", 0)
	p.run("order-3", 0, "^paid: charge-found\n$")
	wantPrinted(t, payments, "charged", 0)

	audit := p.run("audit", 3, "clean No overlapping retries", "payload_changed in 1 operation")
	if strings.Count(audit, "BREACHED  ") != 1 {
		t.Errorf("want one breach in:\n%s", audit)
	}
}

func TestWebhookPageHandlesTheGenuineEventOnce(t *testing.T) {
	t.Parallel()
	pgtest.Need(t, "curl")
	pgtest.Need(t, "openssl")
	p := openPage(t, "docs/webhooks.md", "")
	p.start("serve")
	service := p.start("examples/webhook")
	p.run("# 401", 0, "HTTP/1.1 401")
	if first := p.run("# 204, handled", 0, "HTTP/1.1 204"); strings.Contains(first, "Idempotent-Replayed") {
		t.Error("the first genuine delivery was a replay")
	}
	p.run("# 204, replayed", 0, "HTTP/1.1 204", "Idempotent-Replayed: true")
	wantPrinted(t, service, "handled", 1)
}

func TestProxyPageChargesOnce(t *testing.T) {
	t.Parallel()
	pgtest.Need(t, "curl")
	p := openPage(t, "docs/proxy.md", "Guard what a service receives")
	service := p.serve(p.quoted("go run ./examples/http"))
	p.start("serve")
	p.start("proxy")
	p.run("curl", 0, `^(\{"charge": 1\}\n){2}$`)
	wantPrinted(t, service, "made charge", 1)
}

func TestRolloutPageObservesAndThenEnforces(t *testing.T) {
	t.Parallel()
	p := openPage(t, "docs/rollout.md", "")
	p.serve("retryledger serve")
	p.saveAgreement("checkout.yaml", "")
	p.run("lint", 0)
	apply := p.next("apply")
	p.check(apply, 0)
	payments := p.serve(smallPayments)
	charges := 0
	charge := func(flags string) string {
		charges++
		return p.check(smallOrder+flags, 0, "^paid")
	}
	// Observe mode does without a ledger that is slow, so a call may go unlogged.
	audit := p.next("audit")
	chargeUntil := func(breach string, calls ...string) {
		harness.Eventually(t, func() error {
			for _, flags := range calls {
				charge(flags)
			}
			if got := p.shell(audit).Wait(); got.Status != 3 || !strings.Contains(got.Stdout, breach) {
				return fmt.Errorf("the audit shows no %s: %+v", breach, got)
			}
			return nil
		})
	}
	chargeUntil("applied_twice", "observed", "observed")
	chargeUntil("payload_changed", "changed", "changed -amount 1")
	p.run("ops list", 0, "changed .*payload_changed")

	compare := strings.Replace(p.quoted("retryledger apply --check FOLDER"), "FOLDER", "checkout.yaml", 1)
	p.saveAgreement("checkout.yaml", ", "+p.quoted("mode: observe"))
	p.check(compare, 3)
	p.check(apply, 0, "revision 1 -> 2")
	p.check(compare, 0)
	paid := regexp.QuoteMeta(charge("enforced"))
	p.check(smallOrder+"enforced", 0, paid)
	chargeUntil("unenforced_rerun", "observed")

	retire := strings.Replace(p.quoted("retryledger steps retire STEP"), "STEP", "checkout/charge", 1)
	p.check(retire, 0)
	p.check(smallOrder+"enforced", 0, paid)
	p.check(smallOrder+"new", 1, "retired")
	wantPrinted(t, payments, "charged", charges)
}

func TestSupportPageFindsTheChargeWithAViewersToken(t *testing.T) {
	t.Parallel()
	p := openPage(t, "docs/support.md", "")
	p.serve(smallLedger)
	p.serve(smallPayments)
	p.check(smallOrder+"order-8472", 0)
	useToken := func(printed string) {
		p.env = append(p.env, "RETRYLEDGER_TOKEN="+regexp.MustCompile(`(?m)^\S+$`).FindString(printed))
	}

	find := p.next("ops find")
	p.check(find, 0, "^Applied")
	useToken(p.check("retryledger token create oncall --role operator", 0))
	useToken(p.run("token create", 0))
	p.check(find, 0, "^Applied")
	p.run("ops show", 0, "COMPLETED", "attempt 1", "orders")
	p.check("retryledger ops resolve checkout/charge order-1 --as cancelled --why trying", 1, "viewer")
}

func TestBackupPageRecordsTheWorkOfTheGap(t *testing.T) {
	t.Parallel()
	p := openPage(t, "docs/backup.md", "Record the work of the gap")
	p.serve(smallLedger)
	// The ledger has never heard of order-1042, and takes order-7 for not applied.
	p.check(smallOrder+"order-7", 1, "certainly not charged")
	p.run("order-1042", 0)
	p.run("--csv", 0)
	file := filepath.Join(p.folder, "verdicts.csv")
	rows, err := os.ReadFile(file)
	harness.Must(t, err)
	harness.Must(t, os.WriteFile(file, []byte(strings.Replace(string(rows), "order-7,,,", "order-7,completed,charged in the gap,", 1)), 0o600))
	p.run("--from", 0, "Recorded 1 verdict")

	payments := p.serve(smallPayments)
	p.check(smallOrder+"order-1042", 0, "^paid: ch_1\n$")
	p.check(smallOrder+"order-7", 0, "^paid, but there is no reply")
	wantPrinted(t, payments, "charged", 0)

	pool := applicationPool(t, pgtest.DSN(t))
	harness.Must(t, pgtx.Migrate(t.Context(), pool))
	_, err = pool.Exec(t.Context(), codeBlocks(p.text, "sql")[0])
	harness.Must(t, err)
}
