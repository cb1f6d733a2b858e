package integration

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"fmt"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
)

const webhookSecret = "the real secret"

// hookDelivery is one request to the webhook example, and what is to come of it.
type hookDelivery struct {
	path, id, body string
	// secret is empty for a genuine one.
	secret string
	status int
	runs   bool
}

func (d hookDelivery) send(t *testing.T, url string) *http.Response {
	t.Helper()
	req, err := http.NewRequestWithContext(t.Context(), http.MethodPost, url+d.path, strings.NewReader(d.body))
	harness.Must(t, err)
	mac := hmac.New(sha256.New, []byte(cmp.Or(d.secret, webhookSecret)))
	fmt.Fprintf(mac, "%s\n%s", d.id, d.body)
	req.Header.Set("Webhook-Signature", fmt.Sprintf("%x", mac.Sum(nil)))
	req.Header.Set("Content-Type", "application/json")
	if d.id != "" {
		req.Header.Set("Webhook-Id", d.id)
	}
	resp, err := http.DefaultClient.Do(req)
	harness.Must(t, err)
	return resp
}

func TestWebhookExampleHandlesEachGenuineEventOnce(t *testing.T) {
	t.Parallel()
	payment := func(id string, amount, attempt int) string {
		return fmt.Sprintf(`{"event": {"id": %q, "amount": %d}, "attempt": %d}`, id, amount, attempt)
	}
	deliveries := []hookDelivery{
		{path: "/builds", id: "b-1", body: `{"commit": "forged"}`, secret: "a guess", status: 401},
		{path: "/builds", id: "b-1", body: `{"commit": "forged again"}`, secret: "a guess", status: 401},
		{path: "/builds", id: "b-1", body: `{"commit": "abc"}`, status: 204, runs: true},
		{path: "/builds", id: "b-1", body: `{"commit": "abc"}`, status: 204},
		{path: "/builds", id: "b-2", body: `{"commit": "abc"}`, secret: "last year's secret", status: 401},
		{path: "/builds", id: "b-2", body: `{"commit": "abc"}`, status: 204, runs: true},
		{path: "/builds", body: `{"commit": "abc"}`, status: 400},

		{path: "/payments", body: payment("p-1", 1, 1), secret: "a guess", status: 401},
		{path: "/payments", body: payment("p-1", 4200, 1), status: 204, runs: true},
		{path: "/payments", body: payment("p-1", 4200, 2), status: 204},
		{path: "/payments", body: payment("p-2", 4200, 1), status: 204, runs: true},
		{path: "/payments", body: payment("p-2", 1, 2), status: 422},
		{path: "/payments", body: `{"event": `, status: 400},

		{path: "/pings", body: `{}`, status: 204, runs: true},
		{path: "/pings", body: `{}`, status: 204, runs: true},
	}
	for _, guard := range []string{"middleware", "proxy"} {
		t.Run(guard, func(t *testing.T) {
			t.Parallel()
			file, err := filepath.Abs("../examples/webhook/agreements.yaml")
			harness.Must(t, err)
			ledger := harness.Serve(t, harness.SQLite(t), "--agreements="+file)
			cmd := exec.Command(harness.Program(t, "examples/webhook"), "-listen="+harness.AnyPort)
			if cmd.Env = []string{"WEBHOOK_SECRET=" + webhookSecret}; guard == "middleware" {
				cmd.Args = append(cmd.Args, "-ledger="+ledger.Addr)
			}
			service := harness.StartCommand(t, cmd)
			url := "http://" + service.Await(`listening on (\S+)\n`)[1]
			if guard == "proxy" {
				proxy := harness.Start(t, harness.Binary(t), "proxy", "--server="+ledger.Addr, "--listen="+harness.AnyPort,
					"--upstream="+url, "--as=hooks", "--scope-header=none")
				url = "http://" + proxy.Await(`msg=serving listen=(\S+) `)[1]
			}

			runs := map[string]int{}
			for _, d := range deliveries {
				resp := d.send(t, url)
				resp.Body.Close()
				if replayed := resp.Header.Get("Idempotent-Replayed") == "true"; resp.StatusCode != d.status || replayed != (d.status == 204 && !d.runs) {
					t.Errorf("%+v got %s, replayed: %t", d, resp.Status, replayed)
				}
				if d.runs {
					runs[d.path]++
				}
			}
			printed := service.Terminate().Stderr
			for path, want := range runs {
				if got := strings.Count(printed, "handled POST "+path); got != want {
					t.Errorf("%s ran %d times, want %d", path, got, want)
				}
			}
			if pings := ledger.MustRun("ops", "list", "--step=hooks/ping", "--state=completed"); strings.Count(pings, "generated-") != 2 {
				t.Errorf("the pings are logged as:\n%s", pings)
			}
			ledger.MustRun("audit", "--strict", "--step=hooks/build")
		})
	}
}
