package harness

import (
	"context"
	"log/slog"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/sdk"
)

// AnyPort is the loopback address on which the system picks a free port.
const AnyPort = "127.0.0.1:0"

// SQLite is the path of a new database file.
func SQLite(t testing.TB) string {
	t.Helper()
	return filepath.Join(Folder(t), "ledger.db")
}

// EachStore runs a test in parallel on a new SQLite file and a new PostgreSQL schema.
func EachStore(t *testing.T, test func(t *testing.T, db string)) {
	t.Helper()
	for name, db := range map[string]func(testing.TB) string{"sqlite": SQLite, "postgres": pgtest.DSN} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, db(t))
		})
	}
}

// Agreements writes an agreement file, and returns the flag with which Serve registers it.
func Agreements(t testing.TB, text string) string {
	t.Helper()
	return "--agreements=" + File(t, "agreements.yaml", text)
}

// Server is a `retryledger serve` process.
type Server struct {
	*Process
	// Addr and HTTP are its ports, as HOST:PORT. HTTP is empty after --http=off.
	Addr, HTTP string

	flags []string
}

// Serve starts a server on free ports, and waits until it serves. Flags are
// passed on, and may name other ports, but must leave the log as text at level info or lower.
func Serve(t testing.TB, db string, flags ...string) *Server {
	t.Helper()
	return ServeMany(t, 1, db, flags...)[0]
}

// ServeMany starts several servers at the same moment on one database.
func ServeMany(t testing.TB, count int, db string, flags ...string) []*Server {
	t.Helper()
	servers := make([]*Server, count)
	for i := range servers {
		s := &Server{flags: slices.Concat([]string{"serve", "--db=" + db, "--listen=" + AnyPort, "--http=" + AnyPort}, flags)}
		s.Process = Start(t, Binary(t), s.flags...)
		servers[i] = s
	}
	for _, s := range servers {
		Must(t, s.awaitServing())
	}
	return servers
}

func (s *Server) awaitServing() error {
	match, err := s.await(`msg=serving grpc=(\S+)(?: http=(\S+))?.*\n`)
	if err == nil && s.Addr == "" {
		s.Addr, s.HTTP = match[1], match[2]
	}
	return err
}

// Restart kills the server if it runs, and starts it again on the same ports.
// Flags are added to those it had, and a later flag wins.
func (s *Server) Restart(flags ...string) {
	s.t.Helper()
	s.Kill()
	s.flags = append(s.flags, flags...)
	args := slices.Concat(s.flags, []string{"--listen=" + s.Addr, "--http=" + s.HTTP})
	Eventually(s.t, func() error {
		s.Process = Start(s.t, Binary(s.t), args...)
		err := s.awaitServing()
		// An outgoing connection may have borrowed the port meanwhile, or the database may still be recovering.
		if out := s.Output(); !strings.Contains(out, "address already in use") && !strings.Contains(out, "deadline exceeded") {
			Must(s.t, err)
		}
		return err
	})
}

// Run runs a retryledger command to its end.
func Run(t testing.TB, args ...string) Result {
	t.Helper()
	return Start(t, Binary(t), args...).Wait()
}

// Run runs a retryledger command against this server, to its end.
func (s *Server) Run(args ...string) Result {
	s.t.Helper()
	cmd := exec.Command(Binary(s.t), args...)
	cmd.Env = []string{"RETRYLEDGER_SERVER=" + s.Addr}
	return StartCommand(s.t, cmd).Wait()
}

// MustRun is Run for a command that has to succeed. It returns the standard output.
func (s *Server) MustRun(args ...string) string {
	s.t.Helper()
	result := s.Run(args...)
	if result.Status != 0 {
		s.t.Fatalf("retryledger %s: status %d\n%s", strings.Join(args, " "), result.Status, result.Stderr)
	}
	return result.Stdout
}

// Target lists servers as sdk.Dial takes them.
func Target(servers ...*Server) string {
	addrs := make([]string, len(servers))
	for i, s := range servers {
		addrs[i] = s.Addr
	}
	return strings.Join(addrs, ",")
}

// Client connects the SDK as a service, until the test ends.
func Client(t testing.TB, target, service string, opts ...sdk.Option) *sdk.Client {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	defer cancel()
	logger := slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	client, err := sdk.Dial(ctx, target, append([]sdk.Option{sdk.AsService(service), sdk.WithLogger(logger)}, opts...)...)
	Must(t, err)
	t.Cleanup(func() { Must(t, client.Close()) })
	return client
}

// Conn is a gRPC connection without TLS, until the test ends.
func Conn(t testing.TB, addr string, opts ...grpc.DialOption) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient(addr, append([]grpc.DialOption{grpc.WithTransportCredentials(insecure.NewCredentials())}, opts...)...)
	Must(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}
