// Package api is the gRPC services, and the gate that every call and page passes. It knows no listener.
package api

import (
	"context"
	"log/slog"

	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/auth"
	"github.com/retryledger/retryledger/internal/server/catalog"
	"github.com/retryledger/retryledger/internal/server/commit"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/memory"
	"github.com/retryledger/retryledger/internal/server/telemetry"
	"github.com/retryledger/retryledger/internal/server/watch"
)

// Parts are what the services are made of.
type Parts struct {
	DB        *database.DB
	Auth      *auth.Authorizer
	Catalog   *catalog.Catalog
	Committer *commit.Committer
	Watches   *watch.Watches
	Telemetry *telemetry.Telemetry
	Log       *slog.Logger
}

// API is the gRPC services. Their errors are fit for a caller only once they have passed the Gate.
type API struct {
	Gate
	Ledger   pb.LedgerServer
	Registry pb.RegistryServer
	Threads  pb.ThreadsServer
	Auditor  *Auditor
	// Memory bounds what the services hold, and is for their transport to share.
	Memory *memory.Memory
	ledger *ledgerService
	access accessService
}

// New returns services that end their streams when running ends.
func New(running context.Context, p Parts, set limits.Set) *API {
	listings, followers := semaphore.NewWeighted(limits.Listings), semaphore.NewWeighted(int64(set.Followers))
	m := memory.New(set, p.Telemetry.Overloads)
	p.Telemetry.Gauge("held_bytes", "Memory that connections, calls and small messages take of the server's allowance.", m.Used)
	operations := &ledgerService{db: p.DB, catalog: p.Catalog, committer: p.Committer, watches: p.Watches, listings: listings, memory: m}
	return &API{
		Memory:   m,
		Gate:     Gate{p.Auth, p.DB.Faults},
		Ledger:   operations,
		ledger:   operations,
		Registry: &registryService{running: running, catalog: p.Catalog, log: p.Log, overloads: p.Telemetry.Overloads, followers: followers},
		Threads:  &threadService{catalog: p.Catalog, watches: p.Watches, calls: semaphore.NewWeighted(maxThreadCalls)},
		Auditor:  &Auditor{running: running, db: p.DB, catalog: p.Catalog, log: p.Log, listings: listings, audits: semaphore.NewWeighted(limits.Audits)},
		access:   accessService{db: p.DB, tokens: p.Auth, log: p.Log},
	}
}

// Register adds the services to rpc. exposed means that other machines can reach it.
func (a *API) Register(rpc grpc.ServiceRegistrar, exposed bool) {
	access := a.access
	access.exposed = exposed
	pb.RegisterLedgerServer(rpc, a.Ledger)
	pb.RegisterRegistryServer(rpc, a.Registry)
	pb.RegisterThreadsServer(rpc, a.Threads)
	pb.RegisterAuditorServer(rpc, a.Auditor)
	pb.RegisterAccessServer(rpc, &access)
}
