package integration

import (
	"encoding/json"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/operator/demo"
)

// startDemo runs the binary with no programs to call, and with one empty folder
// as all that it knows of the disk. wantClean checks that this is empty again.
func startDemo(t *testing.T, args ...string) (_ *harness.Process, wantClean func()) {
	t.Helper()
	cmd := exec.Command(harness.Binary(t), append([]string{"demo"}, args...)...)
	cmd.Dir = harness.Folder(t)
	// The settings for a user's own server must not reach the demo's.
	cmd.Env = []string{"PATH=", "HOME=" + cmd.Dir, "TMPDIR=" + cmd.Dir, "RETRYLEDGER_SERVER=nonsense", "RETRYLEDGER_TOKEN=another-servers"}
	return harness.StartCommand(t, cmd), func() {
		t.Helper()
		if left, err := os.ReadDir(cmd.Dir); err != nil || len(left) > 0 {
			t.Errorf("the demo left %v behind (error %v)", left, err)
		}
	}
}

func TestBinaryRunsTheDemoOutsideTheCheckout(t *testing.T) {
	t.Parallel()
	process, wantClean := startDemo(t, "--json")
	result := process.Wait()
	if result.Status != 0 || result.Stderr != "" {
		t.Fatalf("the demo ended with status %d", result.Status)
	}
	wantClean()
	var got struct {
		demo.Report
		Escalated struct{ Operation struct{ State string } }
	}
	harness.Must(t, json.Unmarshal([]byte(result.Stdout), &got))
	want := demo.LostReplies{
		Orders:    90,
		Unguarded: demo.Tally{RepliesLost: 30, Charges: 120, ChargedTwice: 30, OriginalReplies: 60},
		Guarded:   demo.Tally{RepliesLost: 30, Charges: 90, OriginalReplies: 90},
	}
	if !got.Held || got.LostReplies != want || got.Outage.PaidOnce != 30 || got.NewKey.Charges != 1 || got.Crash.Charges != 1 || got.Escalated.Operation.State != "STATE_UNCERTAIN" {
		t.Errorf("the report is %+v", got)
	}
}

func TestDemoCanLeaveItsServerUp(t *testing.T) {
	t.Parallel()
	process, wantClean := startDemo(t, "--serve")
	addresses := process.Await(`(?s)charged twice +30 +0\n.*lease of attempt 1 lapsed.*Pages: +(\S+)\n.*RETRYLEDGER_SERVER=(\S+)\n`)

	resp, err := http.Get(addresses[1] + "readyz")
	harness.Must(t, err)
	resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		t.Errorf("/readyz answers %s", resp.Status)
	}
	if listed := harness.Run(t, "ops", "list", "--state", "uncertain", "--server", addresses[2]); !strings.Contains(listed.Stdout, "order-91") {
		t.Errorf("listing the uncertain operations gave %+v", listed)
	}
	if result := process.Terminate(); result.Status != 0 {
		t.Errorf("after SIGTERM the status is %d, want 0", result.Status)
	}
	wantClean()
}

func TestInterruptedDemoCleansUpAndFails(t *testing.T) {
	t.Parallel()
	process, wantClean := startDemo(t)
	// The last scene cannot end before a lease has lapsed.
	process.Await(`\n1\. `)
	if result := process.Terminate(); result.Status != 1 || !strings.Contains(result.Stderr, "interrupted") {
		t.Errorf("the demo ended as %+v", result)
	}
	wantClean()
}
