//go:build !linux

package postgres

import "net"

// setUserTimeout does nothing, as in libpq, since only Linux has TCP_USER_TIMEOUT.
func setUserTimeout(*net.Dialer, int) {}
