//go:build unix

package httpwire

import (
	"errors"
	"net"
	"syscall"
)

// openAndIdle reports that a connection is open, and that neither data nor its end waits to be read.
func openAndIdle(conn *net.TCPConn) bool {
	raw, err := conn.SyscallConn()
	if err != nil {
		return false
	}
	var peeked error
	err = raw.Control(func(fd uintptr) { _, _, peeked = syscall.Recvfrom(int(fd), make([]byte, 1), syscall.MSG_PEEK) })
	return err == nil && errors.Is(peeked, syscall.EAGAIN)
}
