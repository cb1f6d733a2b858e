//go:build !unix

package httpwire

import "net"

// openAndIdle cannot look into a socket here, and leaves it to the write to fail.
func openAndIdle(*net.TCPConn) bool { return true }
