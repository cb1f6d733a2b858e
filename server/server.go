// Package server serves the ledger and the registry over gRPC, from SQLite or
// PostgreSQL. A server holds no state that matters, so any number may share one
// PostgreSQL database.
package server

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/health"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/servemux"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/open"
	"github.com/retryledger/retryledger/internal/server/store/sqlite"
	"github.com/retryledger/retryledger/ledger"
)

// Config is the settings of a Server.
type Config struct {
	// DB is a postgres:// URL, the path of a SQLite file, or ":memory:" for a
	// SQLite database that lasts until Close. It is migrated on opening.
	DB string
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
}

// Server is a ledger on an open database.
type Server struct {
	store  store.Store
	log    *slog.Logger
	limits limits
	// outageLog keeps an outage from logging a line for every request.
	outageLog rate.Sometimes

	insecure bool
	// certificates is nil without TLS.
	certificates *certificates
	tokens       *tokens
	metrics      *metrics

	agreements *agreements
	queue      *queue
	operations *watcher[store.Key, ledger.Record]
	feeds      *watcher[feedPage, *pb.ListSettlementsResponse]
	sweeper    sweeper
	// waiters, followers and listings each hold one item for every call under way.
	waiters, followers, listings, audits, threadCalls chan struct{}

	health *health.Server
	ready  atomic.Bool
	// unfit is set while the database answers, but must not be believed.
	unfit atomic.Bool
	// interrupted is set by a failure of the database, and cleared by catchUp.
	interrupted atomic.Bool

	served atomic.Bool
	// running ends when a graceful stop begins.
	running context.Context
	stop    context.CancelFunc
	// life outlasts every caller, and ends when accepted work must be given up.
	life  context.Context
	abort context.CancelFunc
}

// Open opens the database and reads the agreements. Nothing runs until Serve.
func Open(ctx context.Context, config Config) (*Server, error) {
	if err := servemux.Check(); err != nil {
		return nil, err
	}
	db, err := openStore(ctx, config)
	if err != nil {
		return nil, err
	}
	s, err := newServer(ctx, db, config, defaultLimits)
	if err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return s, nil
}

func openStore(ctx context.Context, config Config) (store.Store, error) {
	switch {
	case config.DB == "":
		return nil, errors.New("the database is missing: give a file's path or a postgres:// URL")
	case config.Now == nil && config.DB != sqlite.Memory:
		return open.Open(ctx, config.DB)
	case config.DB != sqlite.Memory:
		// Only open can tell a path from a connection string, which no error may quote.
		db, err := open.Open(ctx, config.DB)
		if err != nil {
			return nil, err
		}
		_, embedded := db.(*sqlite.Store)
		if err := db.Close(); err != nil {
			return nil, err
		}
		if !embedded {
			return nil, errors.New("only SQLite takes another clock: servers on PostgreSQL use the database's")
		}
	}
	return sqlite.Open(ctx, config.DB, sqlite.Options{Now: config.Now})
}

func newServer(ctx context.Context, db store.Store, config Config, limits limits) (*Server, error) {
	s := &Server{
		store:       db,
		log:         config.Logger,
		limits:      limits,
		outageLog:   rate.Sometimes{Interval: time.Second},
		insecure:    config.Insecure,
		tokens:      newTokens(db),
		agreements:  newAgreements(db),
		queue:       newQueue(db.Writers(), limits),
		waiters:     make(chan struct{}, limits.waiters),
		followers:   make(chan struct{}, limits.followers),
		listings:    make(chan struct{}, maxListings),
		audits:      make(chan struct{}, maxAudits),
		threadCalls: make(chan struct{}, maxThreadCalls),
		health:      health.NewServer(),
	}
	if s.log == nil {
		s.log = slog.New(slog.DiscardHandler)
	}
	s.operations = newWatcher(limits.waiters, s.readOperations, s.store.Versions)
	s.feeds = newWatcher(maxFeedPages, s.readFeeds, nil)
	s.metrics = newMetrics(s)
	var err error
	if s.certificates, err = loadCertificates(ctx, config); err != nil {
		return nil, err
	}
	if err := cmp.Or(s.tokens.refresh(ctx), s.agreements.refresh(ctx)); err != nil {
		return nil, err
	}
	if err := s.seed(ctx, config.Agreements); err != nil {
		return nil, err
	}
	s.life, s.abort = context.WithCancel(context.Background())
	s.running, s.stop = context.WithCancel(s.life)
	s.setReady(true)
	return s, nil
}

// Close releases the database. Call it after Serve has returned.
func (s *Server) Close() error {
	s.abort()
	s.queue.wait()
	return s.store.Close()
}
