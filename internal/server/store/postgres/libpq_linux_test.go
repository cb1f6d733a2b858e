package postgres

import (
	"net"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

func TestKeepalivesAreSetOnTheSocket(t *testing.T) {
	t.Parallel()
	dsn := pgtest.PgBouncer(t, pgtest.DSN(t))
	type option struct{ level, name int }
	enabled, idle := option{unix.SOL_SOCKET, unix.SO_KEEPALIVE}, option{unix.IPPROTO_TCP, unix.TCP_KEEPIDLE}
	for settings, want := range map[string]map[option]int{
		"":              {enabled: 1, idle: 15},
		"&keepalives=0": {enabled: 0},
		"&keepalives=1&keepalives_idle=31&keepalives_interval=7&keepalives_count=4&tcp_user_timeout=61000": {
			enabled: 1, idle: 31, {unix.IPPROTO_TCP, unix.TCP_KEEPINTVL}: 7, {unix.IPPROTO_TCP, unix.TCP_KEEPCNT}: 4, {unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT}: 61000,
		},
	} {
		conn, err := openAt(t, dsn+settings).pool.Acquire(t.Context())
		must(t, err)
		t.Cleanup(conn.Release)
		socket, err := conn.Conn().PgConn().Conn().(*net.TCPConn).SyscallConn()
		must(t, err)
		must(t, socket.Control(func(fd uintptr) {
			for o, value := range want {
				if got, err := unix.GetsockoptInt(int(fd), o.level, o.name); got != value || err != nil {
					t.Errorf("with %q, option %v is %d (%v), want %d", settings, o, got, err, value)
				}
			}
		}))
	}
}
