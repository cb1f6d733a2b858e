package integration

import (
	"context"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// browser is headless Chromium, used through its keyboard. It reaches nothing but loopback.
type browser struct {
	t   *testing.T
	ctx context.Context
}

func startBrowser(t *testing.T) *browser {
	t.Helper()
	options := []chromedp.ExecAllocatorOption{
		chromedp.ExecPath(pgtest.Need(t, "chromium")), chromedp.UserDataDir(harness.Folder(t)), chromedp.WindowSize(1200, 900),
		chromedp.WSURLReadTimeout(harness.Patience), chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0),
	}
	for _, flag := range []string{
		"headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-component-update",
		"disable-sync", "disable-dev-shm-usage", "no-proxy-server",
	} {
		options = append(options, chromedp.Flag(flag, true))
	}
	ctx, stop := context.WithTimeout(context.Background(), 3*harness.Patience)
	t.Cleanup(stop)
	ctx, stop = chromedp.NewExecAllocator(ctx, options...)
	t.Cleanup(stop)
	var (
		mu         sync.Mutex
		violations []string
	)
	ctx, _ = chromedp.NewContext(ctx, chromedp.WithListener(func(event any) {
		if e, ok := event.(*log.EventEntryAdded); ok && strings.Contains(e.Entry.Text, "Content Security Policy") {
			mu.Lock()
			defer mu.Unlock()
			violations = append(violations, e.Entry.Text)
		}
	}))
	t.Cleanup(func() {
		// A browser that is closed, not killed, writes no more to its folder.
		harness.Must(t, chromedp.Cancel(ctx))
		mu.Lock()
		defer mu.Unlock()
		if len(violations) > 0 {
			t.Errorf("the pages break their own policy: %q", violations)
		}
	})
	return &browser{t, ctx}
}

func (b *browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	harness.Must(b.t, chromedp.Do(b.ctx, steps...))
}

func (b *browser) read(expression string) string {
	b.t.Helper()
	text, err := chromedp.Run(b.ctx, chromedp.Evaluate[string](expression))
	harness.Must(b.t, err)
	return text
}

func (b *browser) press(keys string) {
	b.t.Helper()
	b.do(chromedp.KeyEvent(keys))
}

// tabTo presses Tab until the focus is on a control whose label starts so, and wants a ring around it.
func (b *browser) tabTo(label string) {
	b.t.Helper()
	var passed []string
	for range 60 {
		b.press(kb.Tab)
		name := b.read(`(e => (e.labels?.[0] ?? e).innerText ?? "")(document.activeElement).trim()`)
		if strings.HasPrefix(name, label) && b.read(`document.activeElement.tagName`) != "BODY" {
			if b.read(`getComputedStyle(document.activeElement).outlineStyle`) == "none" {
				b.t.Errorf("%q has the focus and no ring", label)
			}
			return
		}
		passed = append(passed, name)
	}
	b.t.Fatalf("Tab never reaches %q, only %.30q", label, passed)
}

// follow presses Enter on a link or a button, and waits for the next page.
func (b *browser) follow(label string) {
	b.t.Helper()
	b.tabTo(label)
	_, err := chromedp.RunResponse(b.ctx, chromedp.KeyEvent(kb.Enter))
	harness.Must(b.t, err)
}

func (b *browser) fill(label, text string) {
	b.t.Helper()
	b.tabTo(label)
	b.press(text)
}

func (b *browser) wantText(texts ...string) {
	b.t.Helper()
	page := b.read(`document.body.innerText`)
	for _, text := range texts {
		if !strings.Contains(page, text) {
			b.t.Fatalf("the page does not say %q:\n%s", text, page)
		}
	}
}
