// Package link is the SDK's connection to the ledger. It gathers requests into
// batches, repeats those that were lost, and follows the agreements.
package link

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	_ "google.golang.org/grpc/health" // A server that is stopping gets no more calls.
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

const (
	// serviceConfig spreads calls over the healthy servers.
	serviceConfig = `{"loadBalancingConfig":[{"round_robin":{}}],"healthCheckConfig":{"serviceName":""}}`
	// window is large enough for any batch, which spares both ends the pings that tune it.
	window = 8 << 20
)

var reconnect = grpc.WithConnectParams(grpc.ConnectParams{
	Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
	MinConnectTimeout: 5 * time.Second,
})

// Options says how to reach the ledger.
type Options struct {
	// Service is the name that the link's requests are made under.
	Service string
	// Agreements, if there are any, stand in for the ledger's until it has answered.
	Agreements []*pb.Agreement

	Token string
	// TokenFile, if it has a Setting, takes the place of Token.
	TokenFile File
	TLS       *tls.Config
	// Insecure allows a token to cross a network without TLS.
	Insecure bool
	Dial     []grpc.DialOption
	// Logger may be nil.
	Logger *slog.Logger
	// Metrics, which may be nil, is for a server in this process.
	Metrics prometheus.Registerer
}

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
		ctx, cancel = context.WithTimeout(ctx, fileAfter)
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

// bear returns the options that send the token, if there is one.
func bear(opts Options) ([]grpc.DialOption, *TokenFile, error) {
	token, err := ParseToken(opts.Token)
	switch inFile := opts.TokenFile.Setting != ""; {
	case err != nil, token == "" && !inFile:
		return nil, nil, err
	case !inFile:
		return []grpc.DialOption{grpc.WithPerRPCCredentials(token)}, nil, nil
	case token != "":
		return nil, nil, errors.New("give an access token or its file, not both")
	}
	file, err := OpenTokenFile(opts.TokenFile, opts.Logger)
	if err != nil {
		return nil, nil, err
	}
	return file.DialOptions(), file, nil
}

func connect(target string, opts Options) (*grpc.ClientConn, *TokenFile, error) {
	bearing, tokenFile, err := bear(opts)
	if err != nil {
		return nil, nil, err
	}
	creds := insecure.NewCredentials()
	if opts.TLS != nil {
		creds = credentials.NewTLS(opts.TLS)
	}
	dial := []grpc.DialOption{
		grpc.WithTransportCredentials(watchedCredentials{creds}),
		grpc.WithDefaultServiceConfig(serviceConfig),
		grpc.WithDisableServiceConfig(),
		grpc.WithStaticStreamWindowSize(window),
		grpc.WithStaticConnWindowSize(window),
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 15 * time.Second, Timeout: 5 * time.Second, PermitWithoutStream: true}),
		reconnect,
	}

	var addresses []resolver.Address
	for address := range strings.SplitSeq(target, ",") {
		address = strings.TrimSpace(address)
		if address == "" {
			return nil, nil, fmt.Errorf("the ledger's address %q is empty, or has an empty part", target)
		}
		if bearing != nil && opts.TLS == nil && !opts.Insecure && !loopback(address) {
			return nil, nil, fmt.Errorf("the token would reach %s in the clear: use TLS, or allow it explicitly", address)
		}
		addresses = append(addresses, resolver.Address{Addr: address, ServerName: address})
	}
	if len(addresses) > 1 {
		list := manual.NewBuilderWithScheme("retryledger")
		list.InitialState(resolver.State{Addresses: addresses})
		target, dial = "retryledger:///ledger", append(dial, grpc.WithResolvers(list))
	}
	conn, err := grpc.NewClient(target, slices.Concat(dial, opts.Dial, bearing)...)
	return conn, tokenFile, err
}

func loopback(address string) bool {
	host, _, _ := net.SplitHostPort(address)
	ip, _ := netip.ParseAddr(host)
	return host == "localhost" || ip.IsLoopback()
}
