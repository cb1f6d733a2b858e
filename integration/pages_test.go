package integration

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"
	"google.golang.org/grpc/metadata"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
)

const (
	refundStep = "checkout/refund"
	// With these times, no deadline changes an operation while an operator looks at it.
	deskAgreements = `
workflow: checkout
steps:
  charge: {sender: orders, receiver: payments, grpc: /shop.v1.Payments/Charge}
  refund: {sender: "*", receiver: payments, function: true, lease: 10m, run_timeout: 1h}
  notify: {sender: "*", receiver: payments, function: true, lease: 10m, run_timeout: 1h}
  payout: {sender: payments, receiver: bank, http: POST /payouts, parent: refund, lease: 10m, run_timeout: 1h, budget: 1h}
  mmmmmmmmmmmmmmmmmmmmmmmmmmmmmmmm: {sender: wwwwwwwwwwwwwwwwwwwwwwww, receiver: mmmmmmmmmmmmmmmm, http: POST /wide}
`
)

// desk is a server with its pages, at which two operators work.
type desk struct {
	t        *testing.T
	ann, bob *browser
	pages    string
	// tokens are by name, which for a service is its own.
	tokens map[string]string
	run    func(args ...string) string
	ledger pb.LedgerClient
}

func openDesk(t *testing.T) desk {
	server := harness.Serve(t, harness.SQLite(t), harness.Agreements(t, deskAgreements))
	d := desk{t: t, pages: "http://" + server.HTTP + "/", ledger: pb.NewLedgerClient(harness.Conn(t, server.Addr))}
	d.tokens = map[string]string{"ann": strings.TrimSpace(server.MustRun("token", "create", "ann", "--role", "operator"))}
	d.run = func(args ...string) string {
		return strings.TrimSpace(server.MustRun(append(args, "--token", d.tokens["ann"])...))
	}
	access := pb.NewAccessClient(harness.Conn(t, server.Addr))
	for name, role := range map[string]pb.Role{
		"bob": pb.Role_ROLE_OPERATOR, "writer": pb.Role_ROLE_AUTHOR, "support": pb.Role_ROLE_VIEWER, "payments": pb.Role_ROLE_SERVICE, "bank": pb.Role_ROLE_SERVICE,
	} {
		resp, err := access.CreateToken(d.as("ann"), &pb.CreateTokenRequest{Name: name, Role: role})
		harness.Must(t, err)
		d.tokens[name] = resp.GetSecret()
	}
	d.ann = startBrowser(t)
	d.bob = d.ann.another()
	return d
}

func (d desk) as(name string) context.Context {
	return metadata.AppendToOutgoingContext(d.t.Context(), "authorization", "Bearer "+d.tokens[name])
}

var deskRequest = &pb.Fingerprint{Scheme: "v1", Digest: []byte("request")}

// claim is a request's arrival. It returns the ledger's answer, and the function that reports the outcome.
func (d desk) claim(service string, key *pb.OperationKey, permit string) (*pb.Answer, func(pb.Outcome)) {
	d.t.Helper()
	token := []byte(rand.Text())
	resp, err := d.ledger.Claim(d.as(service), &pb.ClaimRequest{Key: key, Revision: 1, Token: token, Fingerprint: deskRequest, Permit: permit})
	harness.Must(d.t, err)
	return resp.GetAnswer(), func(outcome pb.Outcome) {
		d.t.Helper()
		_, err := d.ledger.Complete(d.as(service), &pb.CompleteRequest{Key: key, ClaimToken: token, Outcome: outcome})
		harness.Must(d.t, err)
	}
}

// uncertain runs an operation whose handler makes a payout with each of these outcomes, and then ends in doubt.
func (d desk) uncertain(step, id string, payouts ...pb.Outcome) *pb.OperationKey {
	d.t.Helper()
	key := &pb.OperationKey{Step: step, Id: id}
	_, report := d.claim("payments", key, "")
	for i, outcome := range payouts {
		child := &pb.OperationKey{Step: "checkout/payout", Id: fmt.Sprint("payout-", i, "-of-", id)}
		sent, err := d.ledger.RecordAttempt(d.as("payments"), &pb.RecordAttemptRequest{
			Key: child, Revision: 1, Token: []byte(rand.Text()), Intent: pb.Intent_INTENT_SEND, Fingerprint: deskRequest, Parent: key,
		})
		harness.Must(d.t, err)
		_, report := d.claim("bank", child, sent.GetAnswer().GetPermit())
		report(outcome)
	}
	report(pb.Outcome_OUTCOME_UNCERTAIN)
	return key
}

func (d desk) open(b *browser, path string) { b.do(chromedp.Navigate(d.pages + path)) }

func operationPath(key *pb.OperationKey) string {
	return "operation?" + url.Values{"step": {key.GetStep()}, "id": {key.GetId()}}.Encode()
}

func (d desk) signIn(b *browser, name string) {
	d.open(b, "sign-in")
	b.write("Access token", d.tokens[name])
	b.enter()
}

// wantVerdicts takes each as "KIND by NAME: WHY".
func (d desk) wantVerdicts(key *pb.OperationKey, want ...string) {
	d.t.Helper()
	resp, err := d.ledger.Status(d.as("ann"), &pb.StatusRequest{Key: key})
	harness.Must(d.t, err)
	var got []string
	for _, v := range resp.GetOperation().GetVerdicts() {
		kind := strings.TrimPrefix(v.GetKind().String(), "VERDICT_KIND_")
		if v.GetForced() {
			kind = "forced " + kind
		}
		got = append(got, fmt.Sprintf("%s by %s: %s", kind, v.GetBy(), v.GetWhy()))
	}
	if !slices.Equal(got, want) {
		d.t.Fatalf("%s has the verdicts %q, want %q", key.GetId(), got, want)
	}
}

func (b *browser) rule(verdict, evidence string) {
	b.t.Helper()
	b.tick(verdict)
	b.write("Evidence", evidence)
	b.use("Record the verdict")
}

// The flows share one server and one browser, which are most of their cost. Each has operations of its own.
func TestPagesInABrowser(t *testing.T) {
	t.Parallel()
	shared := openDesk(t)
	shared.signIn(shared.ann, "ann")
	shared.signIn(shared.bob, "bob")
	for _, flow := range []struct {
		name string
		run  func(desk)
	}{
		{"all works by keyboard", byKeyboard},
		{"a form stays bound to its version through Back and a reload", backAndReload},
		{"an effect found after a denial is a contradiction", effectAfterDenial},
		{"the second to cancel is told whose verdict stands", cancelTwice},
		{"a confirmation stands for force", confirmForce},
		{"a filtered queue is worked down", workDownQueue},
		{"a post is added once and a draft stays", postOnce},
		{"a viewer is shown no form", viewOnly},
		{"the search box finds an operation from any page", searchBox},
		{"long names break nothing", longNames},
	} {
		t.Run(flow.name, func(t *testing.T) {
			d := shared
			d.t, d.ann, d.bob = t, d.ann.in(t), d.bob.in(t)
			flow.run(d)
		})
	}
}

func byKeyboard(d desk) {
	b, key := d.ann, d.uncertain(refundStep, "order-91")
	b.use("Sign out")
	d.open(b, "")
	b.tabTo("Skip to the content")
	b.press(kb.Enter)
	if focus := b.read(`document.activeElement.id`); focus != "main" {
		d.t.Errorf("the skip link leads to %q", focus)
	}
	b.use("Read the thread")
	b.wantText("Who retries", "Only orders, the sender.")

	const reply = "<img src=x> & <b>no</b> retries"
	b.use("Sign in")
	b.fill("Access token", d.tokens["writer"])
	b.follow("Sign in")
	b.fill("Your post", reply)
	b.follow("Post as writer")
	b.wantText(reply)
	if shown := d.run("thread", "show", "checkout"); !strings.Contains(shown, reply) || !strings.Contains(shown, "writer") {
		d.t.Errorf("the thread lacks the reply:\n%s", shown)
	}
	if cookies := b.read(`document.cookie`); cookies != "" {
		d.t.Errorf("a script can read the cookie")
	}
	b.use("Sign out")

	d.open(b, "operations")
	b.fill("Access token", d.tokens["ann"])
	b.follow("Sign in")
	b.follow("order-91")
	b.wantText("UNCERTAIN", "reported UNCERTAIN")
	b.tabTo("Completed")
	b.press(" ")
	b.fill("Evidence", "in the journal")
	b.follow("Record the verdict")
	b.wantText("The verdict is recorded", "Nothing is uncertain")
	d.wantVerdicts(key, "COMPLETED by ann: in the journal")
}

func backAndReload(d desk) {
	// While Ann is away, Bob denies the first run, and a second ends in doubt. She has seen nothing of that one.
	key := d.uncertain(refundStep, "again")
	d.open(d.ann, operationPath(key))
	d.ann.tick("Not applied")
	d.ann.write("Evidence", "no row")
	d.ann.use("Workflows")
	d.open(d.bob, operationPath(key))
	d.bob.rule("Not applied", "none")
	d.uncertain(refundStep, "again")
	d.ann.do(chromedp.NavigateBack())
	d.ann.wantValue("Evidence", "no row")
	d.ann.rule("Not applied", "")
	d.ann.wantText("was refused", "verdict by bob: not-applied", "attempt 2 arrived")
	d.ann.wantValue("Evidence", "no row")
	d.wantVerdicts(key, "NOT_APPLIED by bob: none")
	// Now she has.
	d.ann.rule("Failed", "")
	d.wantVerdicts(key, "NOT_APPLIED by bob: none", "FAILED by ann: no row")

	// Here other verdicts are on offer after Back, and her choice must not become one of those.
	key = d.uncertain(refundStep, "shifted")
	d.open(d.ann, operationPath(key))
	d.ann.tick("Not applied")
	d.ann.write("Evidence", "no row")
	d.ann.use("Workflows")
	d.open(d.bob, operationPath(key))
	d.bob.rule("Not applied", "none")
	d.ann.do(chromedp.NavigateBack())
	d.ann.wantValue("Evidence", "no row")
	d.ann.wantNone("a verdict that nobody chose", `[...document.querySelectorAll("[name=verdict]:checked")].map(e => e.value)`)
	d.ann.do(chromedp.Reload())
	d.ann.wantText("has changed since you began to look")
	d.ann.rule("Cancelled", "late")
	d.ann.wantText("was refused", "The verdict that stands is not-applied, by bob")
	d.wantVerdicts(key, "NOT_APPLIED by bob: none")

	// Sent again after Back, a verdict is still one.
	key = d.uncertain(refundStep, "twice")
	d.open(d.ann, operationPath(key))
	d.ann.rule("Completed", "found")
	d.ann.do(chromedp.NavigateBack())
	d.ann.wantValue("Evidence", "found")
	d.ann.rule("Completed", "")
	d.ann.wantText("The verdict is recorded")
	d.wantVerdicts(key, "COMPLETED by ann: found")
}

func effectAfterDenial(d desk) {
	key := d.uncertain(refundStep, "denied")
	d.open(d.ann, operationPath(key))
	d.open(d.bob, operationPath(key))
	d.ann.rule("Not applied", "none")
	d.bob.rule("Completed", "re_81")
	d.bob.wantText("logged as a contradiction", "The work applied")
	d.wantVerdicts(key, "NOT_APPLIED by ann: none", "COMPLETED by bob: re_81")
	if answer, _ := d.claim("payments", key, ""); answer.GetDecision() != pb.Decision_DECISION_STORED {
		d.t.Errorf("the next call got %v", answer)
	}
}

func cancelTwice(d desk) {
	key := &pb.OperationKey{Step: refundStep, Id: "unwanted"}
	_, report := d.claim("payments", key, "")
	report(pb.Outcome_OUTCOME_NOT_APPLIED)
	for _, b := range []*browser{d.ann, d.bob} {
		d.open(b, operationPath(key))
		b.tick("Give a verdict")
	}
	d.ann.rule("Cancelled", "mine")
	d.bob.rule("Cancelled", "ours")
	d.bob.wantText("Yours was not recorded", "The verdict that stands is cancelled, by ann")
	d.bob.wantValue("Evidence", "ours")
	d.wantVerdicts(key, "CANCELLED by ann: mine")
}

func confirmForce(d desk) {
	b, key := d.ann, d.uncertain(refundStep, "parent", pb.Outcome_OUTCOME_UNCERTAIN)
	d.open(b, "operations")
	b.use("parent")
	b.wantText("settle checkout/payout payout-0-of-parent first")
	b.use("payout-0-of-parent")
	b.rule("Completed", "paid")
	b.wantText("The verdict is recorded", "Look for the ID parent")

	b.rule("Failed", "undone")
	b.wantText("needs your confirmation", "payout-0-of-parent, which applied")
	b.use("Record the verdict")
	b.wantText("needs your confirmation")
	d.wantVerdicts(key)
	b.tick("Record it all the same")
	b.use("Record the verdict")
	d.wantVerdicts(key, "forced FAILED by ann: undone")
}

func workDownQueue(d desk) {
	for i := range 53 {
		d.uncertain("checkout/notify", fmt.Sprintf("mail-%02d", i))
	}
	d.uncertain(refundStep, "of-another-step")
	b := d.ann
	d.open(b, "operations")
	b.use("checkout/notify 53")
	b.use("Next page")
	b.use("mail-50")
	b.wantText("53 left")
	b.rule("Completed", "sent")
	b.wantText("completed, by ann, on mail-50", "Look for the ID mail-51", "52 left")
	b.use("Next operation")
	b.rule("Completed", "sent")
	b.wantText("on mail-52", "Look for the ID mail-00", "51 left")
	b.use("Back to the queue")
	b.wantText("checkout/notify 51", "mail-51")
	b.wantNone("rows beside the one that was skipped", `[...document.querySelectorAll("tbody th")].map(e => e.innerText).filter(id => id != "mail-51")`)
}

func postOnce(d desk) {
	b := d.ann
	d.open(b, "workflows/checkout")
	b.write("Your post", "Only once.")
	b.use("Post as ann")
	b.do(chromedp.NavigateBack())
	b.wantValue("Your post", "Only once.")
	b.use("Post as ann")
	b.wantText("was posted already")

	b.write("Your post", "A draft.")
	b.use("Reply to post 2")
	b.wantValue("Your post", "A draft.")
	b.wantValue("Answers post", "2")
	b.focus("Answers post")
	b.enter()
	shown := d.run("thread", "show", "checkout")
	if strings.Count(shown, "Only once.") != 1 || !strings.HasSuffix(shown, "in reply to post 2, by ann\n  | A draft.") {
		d.t.Errorf("the thread is:\n%s", shown)
	}
}

func viewOnly(d desk) {
	key := d.uncertain(refundStep, "viewed")
	d.signIn(d.ann, "support")
	defer d.signIn(d.ann, "ann")
	for path, text := range map[string]string{operationPath(key): "UNCERTAIN", "workflows/checkout": "Who retries", "audit": "checkout/refund"} {
		d.open(d.ann, path)
		d.ann.wantText(text)
		d.ann.wantNone("forms", `[...document.querySelectorAll("main form[method=post]")].map(e => e.action)`)
	}
}

func searchBox(d desk) {
	const id = "Y2hfM0s5eDJhQg=="
	b, key := d.ann, d.uncertain(refundStep, id)
	find := func(text string) {
		b.write("Search operations", text)
		b.enter()
	}
	d.open(b, "audit")
	find(id)
	b.wantText("Not known")
	b.use(id)
	b.rule("Completed", "found")
	d.wantVerdicts(key, "COMPLETED by ann: found")
	find(" " + id + " ")
	b.wantText("Applied", refundStep)
}

func longNames(d desk) {
	b, key := d.ann, d.uncertain(refundStep, strings.Repeat("W", 255))
	for _, path := range []string{"workflows/checkout", "operations?order=newest", operationPath(key), "audit"} {
		d.open(b, path)
		for _, width := range []int64{1200, 360} {
			b.do(chromedp.EmulateViewport(width, 740))
			b.wantNone("too wide a page", `[document.documentElement].filter(e => e.scrollWidth > e.clientWidth).map(e => e.scrollWidth)`)
			b.wantNone("words that break in other columns", `[...document.querySelectorAll(".queue td")].filter(cell => {
				const words = document.createRange();
				words.selectNodeContents(cell);
				return words.getBoundingClientRect().height > 1.5 * parseFloat(getComputedStyle(cell).lineHeight) && !cell.innerText.includes(" ");
			}).map(cell => cell.innerText)`)
			b.wantNone("names that spill from their boxes", `[...document.querySelectorAll(".graph .service")].filter(name => {
				const box = name.parentNode.previousElementSibling.getBoundingClientRect(), text = name.getBoundingClientRect();
				return text.left < box.left - 1 || text.right > box.right + 1 || name.scrollWidth > name.clientWidth && getComputedStyle(name).textOverflow != "ellipsis";
			}).map(name => name.textContent)`)
		}
	}
	b.do(chromedp.EmulateReset())
}
