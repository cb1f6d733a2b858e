package integration

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
)

// pythonShop is a gRPC server and a client in Python, neither of which knows of the ledger.
type pythonShop struct {
	*testing.T
	descriptors string
	server      *harness.Process
	addr        string
	// release lets the charge of the customer "slow" end.
	release func()
}

func startPythonShop(t *testing.T, certAndKey ...string) *pythonShop {
	set, err := proto.Marshal(&descriptorpb.FileDescriptorSet{File: []*descriptorpb.FileDescriptorProto{protodesc.ToFileDescriptorProto(shopv1.File_shop_v1_shop_proto)}})
	harness.Must(t, err)
	s := &pythonShop{T: t, descriptors: harness.File(t, "shop.binpb", string(set))}
	stdin, open, err := os.Pipe()
	harness.Must(t, err)
	defer stdin.Close()
	s.release = func() { open.Close() }
	t.Cleanup(s.release)
	cmd := s.command("server.py", certAndKey...)
	cmd.Stdin = stdin
	s.server = harness.StartCommand(t, cmd)
	s.addr = s.server.Await(`Running on (\S+)\s`)[1]
	return s
}

func (s *pythonShop) command(script string, args ...string) *exec.Cmd {
	path, err := filepath.Abs("testdata/grpc-python/" + script)
	harness.Must(s, err)
	cmd := exec.Command(debianPython(s.T, "grpc", "python3-grpcio"), append([]string{"-B", path}, args...)...)
	cmd.Env = []string{"DESCRIPTORS=" + s.descriptors, "PYTHONUTF8=1"}
	return cmd
}

// proxy starts a ledger whose step shop/charge has those parties, and a proxy. It returns the proxy's address.
func (s *pythonShop) proxy(parties string, flags ...string) string {
	step := fmt.Sprintf("workflow: shop\nsteps:\n  charge: {%s, grpc: /shop.v1.Payments/Charge, id_field: request_id}\n", parties)
	ledger := harness.Serve(s, harness.SQLite(s), harness.Agreements(s, step))
	return harness.Start(s, harness.Binary(s), append([]string{
		"proxy", "--server=" + ledger.Addr, "--listen=" + harness.AnyPort, "--scope-header=none", "--descriptors=" + s.descriptors,
	}, flags...)...).Await(`msg=serving listen=(\S+) `)[1]
}

// printed checks a client's lines. In them, {NAME} stands for the one charge that the server made for that customer.
func (s *pythonShop) printed(client *harness.Process, lines ...string) {
	s.Helper()
	got, want := client.Wait(), strings.Join(lines, "\n")+"\n"
	for _, customer := range []string{"slow", "busy", "poor"} {
		want = strings.ReplaceAll(want, "{"+customer+"}", s.server.Await("charged " + customer + ` (\w+)\n`)[1])
	}
	if got.Stdout != want || strings.Count(s.server.Output(), "charged") != 3 {
		s.Errorf("the client ended with %+v\nwant %q and one charge each, and the server printed %q", got, want, s.server.Output())
	}
}

func TestPythonGRPCServerBehindTheProxyChargesOnce(t *testing.T) {
	t.Parallel()
	s := startPythonShop(t)
	proxy := s.proxy(incomingParties, "--as=payments", "--upstream=grpc://"+s.addr)
	client := harness.StartCommand(t, s.command("client.py", proxy, "slow", "busy", "busy", "poor", "poor"))
	// The client has given up on the call that charges, and has found it still running.
	client.Await(`(?s)retrying after DEADLINE_EXCEEDED.*retrying after ABORTED`)
	s.release()
	s.printed(client,
		"OK completed {slow} eu 00ff (replay)",
		"OK completed {busy} eu 00ff (live)", "OK completed {busy} eu 00ff (replay)",
		"FAILED_PRECONDITION failed 100 % déclinée (live)", "FAILED_PRECONDITION failed 100 % déclinée (replay)")
}

func TestPythonGRPCClientChargesOnceThroughTheOutgoingProxyOverTLS(t *testing.T) {
	t.Parallel()
	cert, key := (&securedLedger{t: t}).makeCertificate()
	s := startPythonShop(t, cert, key)
	const parties = outgoingParties + ", attempt_timeout: 60s, budget: 90s"
	flags := []string{"--outgoing", "--as=orders", "--upstream=grpcs://" + s.addr}

	untrusting := s.proxy(parties+", max_attempts: 1", flags...)
	if got := harness.StartCommand(t, s.command("client.py", untrusting, "poor")).Wait(); !strings.HasPrefix(got.Stdout, "FAILED_PRECONDITION not_applied") {
		t.Errorf("with no authority to trust, the client ended with %+v", got)
	}

	client := harness.StartCommand(t, s.command("client.py", s.proxy(parties, append(flags, "--upstream-tls-ca="+cert)...), "slow", "busy", "busy", "poor", "poor"))
	s.server.Await("charged slow")
	client.Await(`(?s)retrying after DEADLINE_EXCEEDED.*retrying after`)
	s.release()
	s.printed(client,
		"OK completed {slow} eu 00ff (replay)",
		"OK completed {busy} eu 00ff (live)", "OK completed {busy} eu 00ff (replay)",
		"FAILED_PRECONDITION failed 100 % déclinée (live)", "FAILED_PRECONDITION failed 100 % déclinée (replay)")
}
