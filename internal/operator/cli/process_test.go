package cli

import (
	"bufio"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// builtProgram is the binary as users have it. It is built without the race
// detector, under which SQLite is too slow for many operations.
type builtProgram struct {
	t    *testing.T
	path string
}

func buildProgram(t *testing.T) builtProgram {
	t.Helper()
	path := filepath.Join(t.TempDir(), "retryledger")
	if out, err := exec.Command("go", "build", "-ldflags=-s -w", "-o", path, "../../../cmd/retryledger").CombinedOutput(); err != nil {
		t.Fatalf("go build: %v\n%s", err, out)
	}
	return builtProgram{t, path}
}

func (p builtProgram) command(args ...string) *exec.Cmd {
	cmd := exec.Command(p.path, args...)
	cmd.Env = []string{} // so that no RETRYLEDGER_ variable leads anywhere else
	return cmd
}

func (p builtProgram) run(args ...string) printed {
	var stdout, stderr strings.Builder
	cmd := p.command(args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	_ = cmd.Run() // the exit status tells
	return printed{p.t, cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

// serve starts a server process, which must end with status 0 on SIGINT.
func (p builtProgram) serve() *fixture {
	f := &fixture{t: p.t}
	cmd := p.command("serve", "--listen", "127.0.0.1:0", "--http", "off",
		"--db", filepath.Join(p.t.TempDir(), "ledger.db"), "--agreements", scratchFile(p.t, "shop.yaml", shopAgreements))
	log, err := cmd.StderrPipe()
	f.must(err)
	f.must(cmd.Start())
	p.t.Cleanup(func() {
		f.must(cmd.Process.Signal(os.Interrupt))
		f.must(cmd.Wait())
	})
	address := regexp.MustCompile(`127\.0\.0\.1:\d+`)
	for lines := bufio.NewScanner(log); f.address == ""; f.address = address.FindString(lines.Text()) {
		if !lines.Scan() {
			p.t.Fatal("the server ended without naming its port")
		}
	}
	go io.Copy(io.Discard, log) //nolint:errcheck // it ends with the process
	conn, err := grpc.NewClient(f.address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	f.must(err)
	p.t.Cleanup(func() { conn.Close() })
	f.ledger = pb.NewLedgerClient(conn)
	return f
}

func TestTenThousandAreExportedDecidedAndResolvedWithTwoCommands(t *testing.T) {
	t.Parallel()
	program := buildProgram(t)
	f := program.serve()
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, numberedOrders("", 10_000)...)

	export := program.run("ops", "list", "--server", f.address, "--state", "uncertain", "--csv").want(exitOK, "Exported 10000 operations.")
	program.run("ops", "resolve", "--server", f.address, "--from", scratchFile(t, "verdicts.csv", export.stdout), "--as", "failed", "--why", "the database was down").
		want(exitOK, "3000 of 10000 rows done", "Recorded 10000 verdicts (10000 failed).")

	left, err := f.ledger.ListOperations(t.Context(), &pb.ListOperationsRequest{States: []pb.State{pb.State_STATE_UNCERTAIN}})
	if f.must(err); len(left.GetOperations()) > 0 {
		t.Errorf("still uncertain: %v", left.GetOperations()[0])
	}
	f.wantState(pb.State_STATE_FAILED, orderKey("", "order-0"), orderKey("", "order-9999"))
}
