// Package example stands in for what the SDK's examples assume to be running. It panics on any error.
package example

import (
	"context"
	"errors"
	"log/slog"
	"net"

	"google.golang.org/grpc"

	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/server"
)

// Ledger stands for `retryledger serve` with an agreement file.
func Ledger(agreements string) (addr string, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	steps := Must(registry.Parse("example", []byte(agreements)))
	ledger := Must(server.Open(ctx, server.Config{DB: ":memory:", Agreements: steps, Logger: slog.New(slog.DiscardHandler)}))
	listener := Must(net.Listen("tcp", "127.0.0.1:0"))
	served := make(chan error)
	go func() { served <- ledger.Serve(ctx, listener, nil) }()
	return listener.Addr().String(), func() {
		cancel()
		Check(errors.Join(<-served, ledger.Close()))
	}
}

// Serve runs s on a free port, until it is stopped.
func Serve(s *grpc.Server) (addr string) {
	listener := Must(net.Listen("tcp", "127.0.0.1:0"))
	go func() { Check(s.Serve(listener)) }()
	return listener.Addr().String()
}

// Must returns value, unless there is an error.
func Must[T any](value T, err error) T {
	Check(err)
	return value
}

// Check returns only if there is no error.
func Check(err error) {
	if err != nil {
		panic(err)
	}
}
