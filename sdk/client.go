// Package sdk guards calls between services, so that a lost reply cannot make
// work happen twice and only one side ever retries.
//
// A sender adds [Client.DialOptions] to its connection, and a receiver adds
// [Client.UnaryServerInterceptor] to its server. Every call on an enforced
// step then ends in the original result, in certainly not applied, or in
// uncertain; [OutcomeOf] says which. Methods that no step names, and streams,
// pass through untouched.
package sdk

import (
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/keyring"
	"github.com/retryledger/retryledger/registry"
)

// Client is one service's connection to the ledger. It is safe for concurrent
// use, and calls made at the same time share round trips, so a process needs only one.
type Client guard.Guard

func (c *Client) guard() *guard.Guard { return (*guard.Guard)(c) }

// Dial connects to the ledger, loads the agreements, and follows their changes
// until Close. It needs [AsService].
//
// The target is an address, a DNS name with a port, or several addresses with
// commas between them; calls go to whichever servers are healthy. Dial waits
// for one until ctx ends, or for 10 seconds if ctx has no deadline. But see [WithAgreements].
// A request that a server leaves unanswered is repeated on the next. gRPC looks a name up
// again only when a connection fails, and at most every 30 seconds, so do not replace
// every address faster than that.
//
// With an empty target, the address is $RETRYLEDGER_SERVER, and these variables
// give what no option has: RETRYLEDGER_TOKEN or RETRYLEDGER_TOKEN_FILE; RETRYLEDGER_TLS=true,
// RETRYLEDGER_TLS_CA, RETRYLEDGER_TLS_CERT and RETRYLEDGER_TLS_KEY; RETRYLEDGER_INSECURE=true;
// and RETRYLEDGER_KEY_RING. One that is set but empty is an error. With a target, none is read.
func Dial(ctx context.Context, target string, opts ...Option) (*Client, error) {
	var s settings
	s.guard.Logger = slog.Default()
	if host, _ := os.Hostname(); ident.CheckText("", host) == nil {
		s.guard.Instance = host
	}
	for _, opt := range opts {
		opt(&s)
	}
	if err := ident.CheckName(s.guard.Service); err != nil {
		return nil, fmt.Errorf("retryledger: sdk.AsService must name this service as its agreements do: %w", err)
	}
	err := ident.CheckText("the instance", s.guard.Instance)
	if err == nil && target == "" {
		target, err = s.fromEnvironment()
	}
	if err == nil {
		s.link.Agreements, err = parseAgreements(s.agreements)
	}
	if err == nil && s.link.Metrics != nil {
		s.guard.Metrics, err = guard.NewMetrics(s.link.Metrics)
	}
	if err != nil {
		return nil, fmt.Errorf("retryledger: %w", err)
	}
	s.link.Service, s.link.Logger = s.guard.Service, s.guard.Logger
	l, err := link.Dial(ctx, target, s.link)
	if err != nil {
		return nil, fmt.Errorf("retryledger: %w", err)
	}
	return (*Client)(guard.New(l, s.guard)), nil
}

func parseAgreements(files [][]byte) ([]*pb.Agreement, error) {
	var all []*pb.Agreement
	for _, text := range files {
		agreements, err := registry.Parse("sdk.WithAgreements", text)
		if err != nil {
			return nil, err
		}
		for _, a := range agreements {
			if slices.ContainsFunc(all, func(b *pb.Agreement) bool { return b.GetStep() == a.GetStep() }) {
				return nil, fmt.Errorf("step %s is in two agreement files", a.GetStep())
			}
		}
		all = append(all, agreements...)
	}
	return all, nil
}

// Close stops the verifiers and disconnects, or stops the embedded server.
// Stop the servers that use the client first: an outcome that the ledger does not take
// within 2 seconds is only logged, and leaves its operation uncertain.
func (c *Client) Close() error { return c.guard().Close() }

// Ready returns an error while the ledger refuses the client's access token. Every
// guarded request is refused then, observed ones too, so call it from a readiness check.
// It does no I/O, and a ledger that is only out of reach leaves the client ready,
// even one that has never answered: the routes that are not enforced still work.
func (c *Client) Ready() error { return c.guard().Ready() }

// ReadyHandler is [Client.Ready] as an HTTP probe. It answers 200, or 503 with the reason.
func (c *Client) ReadyHandler() http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if err := c.Ready(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
}

// Option configures [Dial].
type Option func(*settings)

type settings struct {
	guard      guard.Config
	link       link.Options
	agreements [][]byte
}

// AsService gives the name by which agreements know this service.
func AsService(name string) Option { return func(s *settings) { s.guard.Service = name } }

// WithAgreements lets the service start while the ledger is down. yaml is the text of
// an agreement file, and the option may be repeated. It registers nothing.
//
// Dial then waits 2 seconds at most. Until the ledger answers, the steps that the file
// enforces are refused, as is any request with a permit. All else runs, so the file must enforce every
// step that the ledger enforces for this service. From then on the ledger's agreements rule, though a
// step that only the file enforces stays refused. A ledger that refuses the token
// fails Dial or, if it answers later, [Client.Ready].
func WithAgreements[Text string | []byte](yaml Text) Option {
	return func(s *settings) { s.agreements = append(s.agreements, []byte(yaml)) }
}

// WithInstance names this process in the log of each claim it holds. The default is the host name.
func WithInstance(name string) Option { return func(s *settings) { s.guard.Instance = name } }

// WithScope supplies the tenant or end user of an operation, from the context
// of a call, or of an arrival that has no permit. Equal IDs in two scopes are
// two operations, so the scope must be the same for every attempt. An error
// refuses the request, so return one if there is no identity: all callers with the
// empty scope, which is the default, can get each other's replies.
func WithScope(scope func(context.Context) (string, error)) Option {
	return func(s *settings) { s.guard.Scope = scope }
}

// WithToken authenticates with a service's access token. Off loopback it needs
// [WithTLS] or [WithInsecure].
func WithToken(token string) Option { return func(s *settings) { s.link.Token = token } }

// WithTokenFile is [WithToken] for a token in a file, which is read again when it changes.
// While the file is missing or empty, the last token stays in use.
func WithTokenFile(path string) Option {
	return func(s *settings) { s.link.TokenFile = link.File{Setting: "the token's file", Path: path} }
}

// WithTLS connects over TLS. The config holds the client certificate, if the server asks for one.
func WithTLS(config *tls.Config) Option { return func(s *settings) { s.link.TLS = config } }

// WithInsecure lets a token cross a network without TLS, as where a mesh encrypts it.
func WithInsecure() Option { return func(s *settings) { s.link.Insecure = true } }

// WithDialOptions adds options to the connection to the ledger.
func WithDialOptions(opts ...grpc.DialOption) Option {
	return func(s *settings) { s.link.Dial = append(s.link.Dial, opts...) }
}

// WithLogger takes a line for each attempt, at the debug level, and for each
// failure that no caller hears of. The default is [slog.Default].
func WithLogger(logger *slog.Logger) Option {
	return func(s *settings) {
		if logger != nil {
			s.guard.Logger = logger
		}
	}
}

// WithMetrics registers the client's Prometheus metrics. By default there are none.
func WithMetrics(reg prometheus.Registerer) Option {
	return func(s *settings) { s.link.Metrics = reg }
}

// WithKeyRing encrypts results and keys fingerprints before they leave the
// process. Every party of a step needs the same keys, hops included, as each may be
// handed the stored reply. One that lacks an operation's key gets MISSING_KEY, and
// the work does not run again. Results that were stored in the clear stay readable.
func WithKeyRing(ring *KeyRing) Option {
	return func(s *settings) { s.guard.Keys = (*keyring.Ring)(ring) }
}

// KeyRing holds the keys for [WithKeyRing].
type KeyRing keyring.Ring

// ParseKeyRing reads one key a line, as a name, "=" and 32 bytes in base64.
// The first is used for all that is new; the others only for operations that
// were stored under them. Lines that start with "#" are skipped.
func ParseKeyRing(text []byte) (*KeyRing, error) {
	ring, err := keyring.Parse(text)
	return (*KeyRing)(ring), err
}
