package integration

import (
	"context"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/cdproto/log"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// browser is a window of headless Chromium. It reaches nothing but loopback.
type browser struct {
	t *testing.T
	// window lasts as long as the window, and ctx as long as t may use it.
	window, ctx context.Context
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
		// Back then loads the page again and restores what was typed, as any browser may.
		"disable-back-forward-cache",
		// A window that is not in front must not be slowed, or be taken for hung on a starved processor.
		"disable-renderer-backgrounding", "disable-backgrounding-occluded-windows", "disable-background-timer-throttling", "disable-hang-monitor",
		"disable-extensions", "disable-breakpad", "disable-smooth-scrolling",
	} {
		options = append(options, chromedp.Flag(flag, true))
	}
	ctx, stop := chromedp.NewExecAllocator(context.Background(), options...)
	t.Cleanup(stop)
	return openWindow(ctx, t)
}

// another opens a window with cookies of its own.
func (b *browser) another() *browser {
	b.t.Helper()
	return openWindow(b.window, b.t, chromedp.WithNewBrowserContext())
}

func openWindow(ctx context.Context, t *testing.T, options ...chromedp.ContextOption) *browser {
	t.Helper()
	var (
		mu         sync.Mutex
		violations []string
	)
	ctx, _ = chromedp.NewContext(ctx, append(options, chromedp.WithListener(func(event any) {
		if e, ok := event.(*log.EventEntryAdded); ok && strings.Contains(e.Entry.Text, "Content Security Policy") {
			mu.Lock()
			defer mu.Unlock()
			violations = append(violations, e.Entry.Text)
		}
	}))...)
	t.Cleanup(func() {
		// A browser that is closed, not killed, writes no more to its folder.
		harness.Must(t, chromedp.Cancel(ctx))
		mu.Lock()
		defer mu.Unlock()
		if len(violations) > 0 {
			t.Errorf("the pages break their own policy: %q", violations)
		}
	})
	harness.Must(t, chromedp.Do(ctx))
	return (&browser{window: ctx}).in(t)
}

// in lends the window to a test.
func (b *browser) in(t *testing.T) *browser {
	ctx, stop := context.WithTimeout(b.window, 3*harness.Patience)
	t.Cleanup(stop)
	return &browser{t, b.window, ctx}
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
		ring, name, _ := strings.Cut(b.read(`(e => getComputedStyle(e).outlineStyle + " " +
			(e == document.body ? "" : (e.labels?.[0] ?? e).innerText ?? "").trim())(document.activeElement)`), " ")
		if strings.HasPrefix(name, label) {
			if ring == "none" {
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
	b.enter()
}

// paste puts text into the field that has the focus, at the cost of one key.
func (b *browser) paste(text string) {
	b.t.Helper()
	_, err := chromedp.Call(b.ctx, input.InsertText, input.InsertTextParams{Text: text})
	harness.Must(b.t, err)
}

func (b *browser) fill(label, text string) {
	b.t.Helper()
	b.tabTo(label)
	b.paste(text)
}

// control is a script's name for the first visible link, button or field whose label starts so.
func control(label string) string {
	return fmt.Sprintf(`[...document.querySelectorAll("a, button, input, textarea, summary")].find(e => e.checkVisibility() &&
		(e.ariaLabel ?? (e.labels?.[0] ?? e).innerText).trim().startsWith(%q))`, label)
}

// focus goes straight to a control, which is much quicker than tabTo.
func (b *browser) focus(label string) {
	b.t.Helper()
	if b.read(`(e => (e?.focus(), e ? "found" : ""))(`+control(label)+`)`) == "" {
		b.t.Fatalf("the page has no %q:\n%s", label, b.read(`document.body.innerText`))
	}
}

// use follows a link or sends a form, and waits for the next page.
func (b *browser) use(label string) {
	b.t.Helper()
	b.focus(label)
	b.enter()
}

func (b *browser) enter() {
	b.t.Helper()
	_, err := chromedp.RunResponse(b.ctx, chromedp.KeyEvent(kb.Enter))
	harness.Must(b.t, err)
}

func (b *browser) write(label, text string) {
	b.t.Helper()
	b.focus(label)
	if text != "" {
		b.paste(text)
	}
}

// tick chooses an option, or unfolds a part of the page.
func (b *browser) tick(label string) {
	b.t.Helper()
	b.focus(label)
	b.press(" ")
}

// wantValue waits, as a browser restores a form some time after loading it.
func (b *browser) wantValue(label, want string) {
	b.t.Helper()
	var got string
	for deadline := time.Now().Add(harness.Patience); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if got = b.read(control(label) + `?.value ?? "no such field"`); got == want {
			return
		}
	}
	b.t.Fatalf("%s holds %q, want %q", label, got, want)
}

// wantNone runs a script that lists what is wrong with the page.
func (b *browser) wantNone(what, script string) {
	b.t.Helper()
	if found := b.read(`(` + script + `).join(", ")`); found != "" {
		b.t.Errorf("%s has %s: %s", b.read(`location.href`), what, found)
	}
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
