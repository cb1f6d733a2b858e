// Package server serves the ledger and the registry over gRPC, from SQLite or
// PostgreSQL. A server holds no state that matters, so any number may share one
// PostgreSQL database.
package server

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"sync/atomic"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/servemux"
	"github.com/retryledger/retryledger/internal/server/api"
	"github.com/retryledger/retryledger/internal/server/auth"
	"github.com/retryledger/retryledger/internal/server/catalog"
	"github.com/retryledger/retryledger/internal/server/commit"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/open"
	"github.com/retryledger/retryledger/internal/server/store/sqlite"
	"github.com/retryledger/retryledger/internal/server/sweep"
	"github.com/retryledger/retryledger/internal/server/telemetry"
	"github.com/retryledger/retryledger/internal/server/watch"
)

// Config is the settings of a Server.
type Config struct {
	// DB is a postgres:// URL, the path of a SQLite file, or ":memory:" for a
	// SQLite database that lasts until Close. It is migrated on opening.
	DB string
	// NoMigrate refuses a database that is not up to date, and leaves it to `retryledger migrate`.
	NoMigrate bool
	// Logger gets the server's log, which never holds a payload. Default: no log.
	Logger *slog.Logger
	// Agreements are registered where their step is missing. They never change a step.
	Agreements []*pb.Agreement
	// Now replaces the clock of a SQLite database, for tests. PostgreSQL keeps its own.
	Now func() time.Time

	// TLSCert and TLSKey are PEM files that turn TLS on for both ports. With
	// TLSClientCA, every client needs a certificate signed by an authority in that
	// PEM file. Changes to the files apply to new connections within a second.
	TLSCert, TLSKey, TLSClientCA string
	// Insecure lets Serve listen beyond loopback without TLS or access tokens.
	Insecure bool

	// Metrics is where Serve also answers /metrics, /healthz and /readyz, and nothing else.
	// It has no TLS, so a probe needs no client certificate. Serve closes it.
	Metrics net.Listener
	// Drain is how long Serve goes on serving once its context has ended. Meanwhile
	// /readyz fails, so that a load balancer can stop sending connections.
	Drain time.Duration
}

// Server is a ledger on an open database.
type Server struct {
	parts   api.Parts
	api     *api.API
	sweeper *sweep.Sweeper
	health  *telemetry.Health
	log     *slog.Logger
	limits  limits.Set

	insecure bool
	metrics  net.Listener
	drainFor time.Duration
	// certificates is nil without TLS.
	certificates *certificates
	served       atomic.Bool
	// stop releases waits and streams. abort gives up the work that was accepted.
	stop  context.CancelCauseFunc
	abort context.CancelFunc
}

// Open opens the database and reads the agreements. Nothing runs until Serve.
func Open(ctx context.Context, config Config) (*Server, error) { return openServer(ctx, config, 0) }

// openServer takes a pool size of 0 for the store's default.
func openServer(ctx context.Context, config Config, poolSize int32) (*Server, error) {
	if err := servemux.Check(); err != nil {
		return nil, err
	}
	db, err := openStore(ctx, config, poolSize)
	if err != nil {
		return nil, err
	}
	s, err := newServer(ctx, db, config, limits.Default)
	if err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return s, nil
}

func openStore(ctx context.Context, config Config, poolSize int32) (store.Store, error) {
	switch config.DB {
	case "":
		return nil, errors.New("the database is missing: give a file's path or a postgres:// URL")
	case sqlite.Memory:
		return sqlite.Open(ctx, config.DB, sqlite.Options{Now: config.Now})
	}
	return open.With(ctx, config.DB, open.Options{Now: config.Now, NoMigrate: config.NoMigrate, PoolSize: poolSize})
}

func newServer(ctx context.Context, db store.Store, config Config, set limits.Set) (_ *Server, err error) {
	log := cmp.Or(config.Logger, slog.New(slog.DiscardHandler))
	s := &Server{log: log, limits: set, insecure: config.Insecure, metrics: config.Metrics, drainFor: config.Drain}
	if s.certificates, err = loadCertificates(ctx, config); err != nil {
		return nil, err
	}
	p := api.Parts{Log: log, Telemetry: telemetry.New(log)}
	p.DB = &database.DB{Store: db, Faults: fault.NewReporter(log, p.Telemetry.StoreErrors)}
	p.Auth, p.Catalog = auth.New(p.DB, log, set.TrustFor), catalog.New(p.DB, log, set)
	if err := cmp.Or(p.Auth.Refresh(ctx), p.Catalog.Refresh(ctx)); err != nil {
		return nil, err
	}
	if err := p.Catalog.Seed(ctx, config.Agreements); err != nil {
		return nil, err
	}
	life, abort := context.WithCancel(context.Background())
	running, stop := context.WithCancelCause(context.Background())
	p.Watches = watch.New(running, p.DB, p.Telemetry, set)
	p.Committer = commit.New(life, p.DB, p.Catalog, p.Watches, p.Telemetry, set)
	p.Telemetry.Gauge("queued_requests", "Requests accepted and not yet answered.", p.Committer.Len)
	p.Telemetry.Registry.MustRegister(&telemetry.Backlog{DB: db, Catalog: p.Catalog, MaxAge: set.BacklogFor})
	s.parts, s.api, s.health, s.stop, s.abort = p, api.New(running, p, set), p.Telemetry.NewHealth(running), stop, abort
	s.sweeper = sweep.New(p.DB, p.Catalog, p.Committer, log, p.Telemetry.Unswept)
	// A rollout must not find it ready, even for a moment. The next check logs the cause.
	_ = s.checkWritable(ctx)
	return s, nil
}

// Sweep applies every deadline that has passed: it ends leases and rounds, drops
// old results and purges old records. Serve does so by itself; Sweep is for
// tests that move the clock.
func (s *Server) Sweep(ctx context.Context) error { return s.sweeper.Sweep(ctx) }

// Close releases the database. Call it after Serve has returned.
func (s *Server) Close() error {
	s.release()
	s.abort()
	s.parts.Committer.Wait()
	return s.parts.DB.Close()
}
