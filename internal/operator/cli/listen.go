package cli

import (
	"fmt"
	"net"
)

func off(address string) bool { return address == "" || address == "off" }

func listenAt(flag, address string) (net.Listener, error) {
	if _, _, err := net.SplitHostPort(address); err != nil {
		return nil, wrongCall("%s must be HOST:PORT, such as %s, not %q", flag, defaultServer, address)
	}
	l, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", flag, err)
	}
	return l, nil
}
