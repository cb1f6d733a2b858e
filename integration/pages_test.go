package integration

import (
	"crypto/rand"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
)

func TestVisitorReadsAuthorRepliesAndOperatorResolvesByKeyboard(t *testing.T) {
	t.Parallel()
	// With these times, no deadline changes the operation while the operator looks at it.
	server := harness.Serve(t, harness.SQLite(t), harness.Agreements(t, `
workflow: checkout
steps:
  charge: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Charge}
  refund: {sender: "*", receiver: payments, function: true, lease: 10m, run_timeout: 1h}
`))
	ledger := pb.NewLedgerClient(harness.Conn(t, server.Addr))
	key, claim := &pb.OperationKey{Step: "checkout/refund", Id: "order-91"}, []byte(rand.Text())
	_, err := ledger.Claim(t.Context(), &pb.ClaimRequest{
		Key: key, Service: "payments", Revision: 1, Token: claim, Fingerprint: &pb.Fingerprint{Scheme: "v1", Digest: []byte("request")},
	})
	harness.Must(t, err)
	_, err = ledger.Complete(t.Context(), &pb.CompleteRequest{Key: key, Service: "payments", ClaimToken: claim, Outcome: pb.Outcome_OUTCOME_UNCERTAIN})
	harness.Must(t, err)
	operator := strings.TrimSpace(server.MustRun("token", "create", "oncall", "--role", "operator"))
	command := func(args ...string) string {
		return strings.TrimSpace(server.MustRun(append(args, "--token", operator)...))
	}
	author := command("token", "create", "writer", "--role", "author")
	b, pages := startBrowser(t), "http://"+server.HTTP+"/"

	b.do(chromedp.Navigate(pages))
	b.tabTo("Skip to the content")
	b.press(kb.Enter)
	if focus := b.read(`document.activeElement.id`); focus != "main" {
		t.Errorf("the skip link leads to %q", focus)
	}
	b.follow("Read the thread")
	b.wantText("Who retries", "Only orders, the sender.")

	const reply = "<img src=x> & <b>no</b> retries"
	b.follow("Sign in")
	b.fill("Access token", author)
	b.follow("Sign in")
	b.fill("Your post", reply)
	b.follow("Post as writer")
	b.wantText(reply)
	if shown := command("thread", "show", "checkout"); !strings.Contains(shown, reply) || !strings.Contains(shown, "writer") {
		t.Errorf("the thread lacks the reply:\n%s", shown)
	}
	if cookies := b.read(`document.cookie`); cookies != "" {
		t.Errorf("a script can read the cookie")
	}
	b.follow("Sign out")

	b.do(chromedp.Navigate(pages + "operations"))
	b.fill("Access token", operator)
	b.follow("Sign in")
	b.follow("order-91")
	b.wantText("UNCERTAIN", "reported UNCERTAIN")
	b.fill("Completed", " ")
	b.fill("Evidence", "in the journal")
	b.follow("Record the verdict")
	b.wantText("The verdict is recorded")
	if shown := command("ops", "show", "checkout/refund", "order-91"); !strings.Contains(shown, "verdict by oncall: completed") || !strings.Contains(shown, "in the journal") {
		t.Errorf("the log lacks the verdict:\n%s", shown)
	}
	b.follow("Back to the uncertain operations")
	b.wantText("Nothing is uncertain")

	b.do(chromedp.EmulateViewport(360, 740))
	for _, path := range []string{"", "workflows/checkout", "operations?state=any", "operation?step=checkout/refund&id=order-91", "audit"} {
		b.do(chromedp.Navigate(pages + path))
		if over := b.read(`(e => String(e.scrollWidth - e.clientWidth))(document.documentElement)`); over != "0" {
			t.Errorf("/%s is %s pixels too wide for a phone", path, over)
		}
	}
}
