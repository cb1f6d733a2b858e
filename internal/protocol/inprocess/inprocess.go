// Package inprocess is what a client and a server know of each other when they share a process.
package inprocess

import (
	"context"
	"net"

	"github.com/prometheus/client_golang/prometheus"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Host is the application that a server runs in.
type Host struct {
	// Service is the name that every call is admitted under.
	Service string
	// Metrics may be nil.
	Metrics prometheus.Registerer
}

// Open starts a server from a server.Config. Package server sets it, so that its API need not have it.
var Open func(ctx context.Context, config any, host Host) (Server, error)

// Server is a running server with no listener.
type Server interface {
	// Dial opens a pipe in memory, on which it speaks gRPC.
	Dial(context.Context) (net.Conn, error)
	// Batch is the RPC, with no encoding. The server keeps parts of the request, and the
	// response has parts of what it keeps, so neither may change. It can outlast ctx,
	// as the calling goroutine may be given work that other calls share.
	// It waits for a large result only with [InTurn], and otherwise answers ASK_ALONE.
	Batch(context.Context, *pb.BatchRequest) (*pb.BatchResponse, error)
	// Close finishes the work that was accepted, and releases the database.
	Close() error
}

type inTurnKey struct{}

// InTurn marks a request that was told to ask alone, and whose turn at the client has come.
func InTurn(ctx context.Context) context.Context { return context.WithValue(ctx, inTurnKey{}, true) }

// IsInTurn reports whether ctx is from [InTurn].
func IsInTurn(ctx context.Context) bool { return ctx.Value(inTurnKey{}) != nil }
