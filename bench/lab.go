package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// lab is one suite's PostgreSQL and processes. Its first failure sticks, and is
// reported before anything is measured, so a suite can set up without checking each step.
type lab struct {
	settings
	report  *report
	suite   string
	folder  string
	cluster *pgtest.Cluster
	// roles holds the role of each child that is this program, by process ID.
	roles map[int]string

	err      error
	made     int
	cleanups []func()
}

// inLab runs a suite on a new cluster, so that none inherits another's dead rows.
func inLab(ctx context.Context, s settings, results *report, suite suite) (err error) {
	l := &lab{settings: s, report: results, suite: suite.name, roles: map[int]string{}}
	if l.folder, err = os.MkdirTemp("", "retryledger-bench"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(l.folder)) }()
	if l.cluster, err = pgtest.NewCluster("max_connections=900", "shared_buffers=4GB", "min_wal_size=16GB", "max_wal_size=16GB"); err != nil {
		return err
	}
	defer func() {
		l.cleanUpTo(0)
		err = errors.Join(err, l.cluster.Close())
	}()
	if durable := query[string](ctx, l, l.cluster.DSN(), "SELECT current_setting('fsync') || current_setting('synchronous_commit')"); durable != "onon" {
		l.check(errors.New("PostgreSQL does not sync its commits"))
	}
	l.recycleLog(ctx)
	results.Machine = fmt.Sprintf("%d cores, %s/%s, %s, PostgreSQL %s", runtime.NumCPU(), runtime.GOOS, runtime.GOARCH, runtime.Version(),
		query[string](ctx, l, l.cluster.DSN(), "SELECT split_part(current_setting('server_version'), ' ', 1)"))
	return errors.Join(suite.run(ctx, l), l.err)
}

// recycleLog leaves PostgreSQL with spare files for its write-ahead log, as one that
// has run for a while has. A new cluster would stall every commit while it fills each with zeros.
func (l *lab) recycleLog(ctx context.Context) {
	const files = 64
	l.exec(ctx, l.cluster.DSN(), strings.Repeat("SELECT pg_create_restore_point('spare'), pg_switch_wal();", files)+"CHECKPOINT")
}

func (l *lab) check(err error) bool {
	if l.err == nil {
		l.err = err
	}
	return l.err == nil
}

func (l *lab) cleanup(f func()) { l.cleanups = append(l.cleanups, f) }

// cleanUpTo undoes all but the first n things that were set up.
func (l *lab) cleanUpTo(n int) {
	for _, cleanup := range slices.Backward(l.cleanups[n:]) {
		cleanup()
	}
	l.cleanups = l.cleanups[:n]
}

func (l *lab) name(kind string) string {
	l.made++
	return fmt.Sprint(kind, l.made)
}

func (l *lab) path(kind string) string { return filepath.Join(l.folder, l.name(kind)) }

// database is the URL of a new, empty database.
func (l *lab) database(ctx context.Context) string {
	name := l.name("bench")
	l.exec(ctx, l.cluster.DSN(), "CREATE DATABASE "+name)
	return strings.Replace(l.cluster.DSN(), "/postgres?", "/"+name+"?", 1)
}

func (l *lab) session(ctx context.Context, dsn string, use func(*pgx.Conn) error) {
	if conn, err := pgx.Connect(ctx, dsn); l.check(err) {
		l.check(errors.Join(use(conn), conn.Close(ctx)))
	}
}

func (l *lab) exec(ctx context.Context, dsn, sql string) {
	l.session(ctx, dsn, func(conn *pgx.Conn) error {
		_, err := conn.Exec(ctx, sql)
		return err
	})
}

func query[T any](ctx context.Context, l *lab, dsn, sql string) (value T) {
	l.session(ctx, dsn, func(conn *pgx.Conn) error { return conn.QueryRow(ctx, sql).Scan(&value) })
	return value
}

func newPool(ctx context.Context, dsn string, size int) (*pgxpool.Pool, error) {
	return pgxpool.New(ctx, fmt.Sprintf("%s&pool_max_conns=%d", dsn, size))
}

func (l *lab) conn(addr string, opts ...grpc.DialOption) *grpc.ClientConn {
	conn, err := grpc.NewClient(addr, append(opts, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if l.check(err) {
		l.cleanup(func() { _ = conn.Close() })
	}
	return conn
}

// child is a process that serves at addr.
type child struct {
	pid  int
	addr string
}

var serving = regexp.MustCompile(`msg=serving grpc=(\S+)`)

// self starts this program in a role. The ledger's is the real command line.
func (l *lab) self(ctx context.Context, role string, args ...string) child {
	program, err := os.Executable()
	l.check(err)
	cmd := exec.Command(program, args...)
	cmd.Env = []string{roleVariable + "=" + role}
	if l.profiles != "" {
		cmd.Env = append(cmd.Env, profileVariable+"="+filepath.Join(l.profiles, l.name(l.suite+"-"+role)+".pprof"))
	}
	started := l.start(ctx, cmd, serving)
	l.roles[started.pid] = role
	return started
}

// start runs cmd with its output in a file, as a service would have it, until ready matches there.
func (l *lab) start(ctx context.Context, cmd *exec.Cmd, ready *regexp.Regexp) child {
	output, err := os.Create(l.path("log"))
	if !l.check(err) {
		return child{}
	}
	defer output.Close()
	if cmd.Stdout, cmd.Stderr = output, output; !l.check(cmd.Start()) {
		return child{}
	}
	l.cleanup(func() {
		_ = cmd.Process.Signal(syscall.SIGTERM)
		_ = cmd.Wait()
	})
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	for {
		text, _ := os.ReadFile(output.Name())
		if match := ready.FindSubmatch(text); match != nil {
			return child{pid: cmd.Process.Pid, addr: string(match[len(match)-1])}
		}
		if !link.Sleep(ctx, 20*time.Millisecond) {
			l.check(fmt.Errorf("%s did not start:\n%s", cmd, text))
			return child{}
		}
	}
}

func (l *lab) freePort() string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if !l.check(err) {
		return ""
	}
	defer listener.Close()
	return fmt.Sprint(listener.Addr().(*net.TCPAddr).Port)
}
