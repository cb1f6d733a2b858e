// Package link is the SDK's connection to the ledger. It gathers requests into
// batches, repeats those that were lost, and follows the agreements.
package link

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	_ "google.golang.org/grpc/health" // A server that is stopping gets no more calls.

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Link is safe for concurrent use.
type Link struct {
	// Ledger is for the calls that join no batch: listings and waits.
	Ledger pb.LedgerClient

	conn *grpc.ClientConn
	// tokenFile is nil unless the token is in a file.
	tokenFile *TokenFile
	// local is nil unless the server is in this process.
	local    *local
	registry pb.RegistryClient
	queue    chan *pending
	// spare has pendings that are done, as their channels and timers are most of a request's garbage.
	spare sync.Pool
	// gathering is held while a batch fills. Waiting for a mutex would stop the clock of a synctest.
	gathering *semaphore.Weighted
	// callers counts the requests under way, and batching says whether the last batch held several.
	callers  atomic.Int32
	batching atomic.Bool
	// These are the turns of large messages. answeredLarge is when the ledger last sent or announced one.
	largeRequests, largeAnswers *semaphore.Weighted
	answeredLarge               atomic.Pointer[time.Time]
	// retries paces the repeats of requests that an overloaded server refused.
	retries *rate.Limiter

	outages *outages

	service string
	// file is [Options.Agreements].
	file    []*pb.Agreement
	steps   atomic.Pointer[Steps]
	refusal atomic.Pointer[error]
	log     *slog.Logger

	life  context.Context
	stop  context.CancelFunc
	loops sync.WaitGroup
}

// Dial connects to target, which is a gRPC target or several addresses with
// commas between them. It loads the agreements, and follows them until Close.
func Dial(ctx context.Context, target string, opts Options) (*Link, error) {
	if opts.Agreements != nil {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, waitBeforeFile)
		defer cancel()
	}
	local, err := openLocal(ctx, opts)
	if err != nil {
		return nil, err
	}
	outages := new(outages)
	opts.Dial = append([]grpc.DialOption{grpc.WithChainUnaryInterceptor(outages.note)}, opts.Dial...)
	opts.Logger = cmp.Or(opts.Logger, slog.Default())
	var (
		conn      *grpc.ClientConn
		tokenFile *TokenFile
	)
	if local != nil {
		conn, err = local.connect(opts)
	} else {
		conn, tokenFile, err = connect(target, opts)
	}
	if err != nil {
		return nil, err
	}
	l := start(ctx, pb.NewLedgerClient(privateConn{conn}))
	l.log, l.tokenFile = opts.Logger, tokenFile
	l.conn, l.local, l.registry = conn, local, pb.NewRegistryClient(privateConn{conn})
	l.service, l.file, l.outages = opts.Service, opts.Agreements, outages
	l.steps.Store(fromFile(l.file))
	if err := l.load(ctx); err != nil {
		return nil, errors.Join(fmt.Errorf("load the agreements from %s: %w", target, err), l.Close())
	}
	l.loops.Go(l.follow)
	return l, nil
}

// start returns a Link that batches requests for ledger.
func start(ctx context.Context, ledger pb.LedgerClient) *Link {
	l := &Link{
		Ledger:        ledger,
		queue:         make(chan *pending, maxQueued),
		spare:         sync.Pool{New: newPending},
		gathering:     semaphore.NewWeighted(1),
		largeRequests: semaphore.NewWeighted(turnBytes),
		largeAnswers:  semaphore.NewWeighted(turnAnswers),
		retries:       rate.NewLimiter(overloadRetries, overloadRetries),
	}
	l.life, l.stop = context.WithCancel(context.WithoutCancel(ctx))
	for range batchesInFlight {
		l.loops.Go(l.sendBatches)
	}
	return l
}

// Close fails the requests still under way.
func (l *Link) Close() error {
	l.stop()
	l.loops.Wait()
	if l.local != nil {
		return errors.Join(l.conn.Close(), l.local.close())
	}
	return l.conn.Close()
}
