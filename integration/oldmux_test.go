package integration

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/retryledger/retryledger/integration/internal/harness"
)

const oldMux = "httpmuxgo121=1"

const externalPay = `
  pay: {sender: orders, receiver: provider, external: true, http: POST /pay}`

func TestCommandsRefuseToRunWhereNoRouteWouldMatch(t *testing.T) {
	t.Parallel()
	server, db := harness.Serve(t, harness.SQLite(t)), harness.SQLite(t)
	proxy := []string{"proxy", "--listen=" + harness.AnyPort, "--upstream=http://" + server.HTTP, "--as=orders", "--scope-header=none"}
	file := harness.File(t, "agreements.yaml", externalCharge+externalPay)
	for _, args := range [][]string{
		{"serve", "--db=" + db, "--listen=" + harness.AnyPort, "--http=" + harness.AnyPort},
		proxy, append(proxy, "--outgoing"), {"apply", file}, {"lint", file},
	} {
		cmd := exec.Command(harness.Binary(t), args...)
		cmd.Env = []string{"GODEBUG=" + oldMux, "RETRYLEDGER_SERVER=" + server.Addr}
		p := harness.StartCommand(t, cmd)
		if got := p.Wait(); got.Status == 0 || !strings.Contains(p.Output(), oldMux) || strings.Contains(got.Stderr, "panic") {
			t.Errorf("%s ended with %+v, want a refusal that names %s", p, got, oldMux)
		}
	}
	if _, err := os.Stat(db); err == nil {
		t.Error("the server that refused to start made a database")
	}
}

// The program has the setting in a //go:debug line, so no variable gives it away.
func TestOnlyTheHTTPGuardRefusesToStartWhereNoRouteWouldMatch(t *testing.T) {
	t.Parallel()
	server := harness.Serve(t, harness.SQLite(t), harness.Agreements(t, externalCharge+externalPay))
	program, provider := harness.Program(t, "integration/internal/oldmux"), provideGRPC(t, nil)
	for _, part := range []string{"middleware", "transport"} {
		if got := harness.Start(t, program, part, server.Addr, provider.addr).Wait(); got.Status == 0 || !strings.Contains(got.Stderr, oldMux) {
			t.Errorf("the %s ended with %+v, want a refusal that names %s", part, got, oldMux)
		}
	}
	for range 2 {
		if got := harness.Start(t, program, "grpc", server.Addr, provider.addr).Wait(); got.Stdout != "done\n" || provider.effects.Load() != 1 {
			t.Errorf("%d effects over gRPC, and %+v", provider.effects.Load(), got)
		}
	}

	// The cure that the message gives.
	cmd := exec.Command(program, "middleware", server.Addr, provider.addr)
	cmd.Env = []string{"GODEBUG=httpmuxgo121=0"}
	if got := harness.StartCommand(t, cmd).Wait(); got.Stdout != "done\n" {
		t.Errorf("with the setting overridden: %+v", got)
	}
}
