package link

import (
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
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

func connect(target string, opts Options) (*grpc.ClientConn, *TokenFile, error) {
	withToken, tokenFile, err := tokenOptions(opts)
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
		if withToken != nil && opts.TLS == nil && !opts.Insecure && !loopback(address) {
			return nil, nil, fmt.Errorf("the token would reach %s in the clear: use TLS, or allow it explicitly", address)
		}
		addresses = append(addresses, resolver.Address{Addr: address, ServerName: address})
	}
	if len(addresses) > 1 {
		list := manual.NewBuilderWithScheme("retryledger")
		list.InitialState(resolver.State{Addresses: addresses})
		target, dial = "retryledger:///ledger", append(dial, grpc.WithResolvers(list))
	}
	conn, err := grpc.NewClient(target, slices.Concat(dial, opts.Dial, withToken)...)
	return conn, tokenFile, err
}

// tokenOptions returns the options that send the token, if there is one.
func tokenOptions(opts Options) ([]grpc.DialOption, *TokenFile, error) {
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

func loopback(address string) bool {
	host, _, _ := net.SplitHostPort(address)
	ip, _ := netip.ParseAddr(host)
	return host == "localhost" || ip.IsLoopback()
}
