//go:build !unix

package httpwire

import "net"

// silent cannot look into a socket here, and leaves it to the write to fail.
func silent(*net.TCPConn) bool { return true }
