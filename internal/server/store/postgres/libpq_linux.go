package postgres

import (
	"cmp"
	"net"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// setUserTimeout has the system close a connection whose data stays unacknowledged for that long.
func setUserTimeout(dialer *net.Dialer, millis int) {
	dialer.Control = func(network, _ string, conn syscall.RawConn) error {
		if !strings.HasPrefix(network, "tcp") {
			return nil
		}
		var refused error
		err := conn.Control(func(fd uintptr) {
			refused = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, millis)
		})
		return cmp.Or(err, refused)
	}
}
