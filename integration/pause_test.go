package integration

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync/atomic"
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
)

func TestPauseStopsOldAndNewProgramsWithARetryableStatus(t *testing.T) {
	t.Parallel()
	var charges atomic.Int32
	service := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "pi_", charges.Add(1)) }))
	t.Cleanup(service.Close)
	incoming, outgoing := serveRoutes(t, incomingParties), serveRoutes(t, outgoingParties)
	old := proxyTo(t, harness.Released(t, "retryledger"), incoming, webService(service.URL), "--as=payments") + "/pay"
	current := proxyTo(t, harness.Program(t, "cmd/retryledger"), incoming, webService(service.URL), "--as=payments") + "/pay"
	send := func(want string) {
		t.Helper()
		if got := releasedSend(t, outgoing, service.URL+"/pay", "k"); got.Stdout != want+"\n" {
			t.Errorf("the released sender got %+v, want %s", got, want)
		}
	}

	incoming.MustRun("steps", "pause", "shop/pay")
	outgoing.MustRun("steps", "pause", "shop/pay")
	curlPost(t, old, "k").is(t, 503, "uncertain", "")
	curlPost(t, current, "k").is(t, 503, "not_applied", "")
	send("not applied")

	incoming.MustRun("steps", "resume", "shop/pay")
	outgoing.MustRun("steps", "resume", "shop/pay")
	curlPost(t, old, "k").is(t, 200, "completed", "pi_1")
	send("completed")
	if got := charges.Load(); got != 2 {
		t.Errorf("%d charges, want 2", got)
	}
}
