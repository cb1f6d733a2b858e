package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/spf13/cobra"
	"golang.org/x/net/http/httpguts"

	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/client/proxy"
	"github.com/retryledger/retryledger/internal/client/proxy/schema"
	"github.com/retryledger/retryledger/internal/protocol/keyring"
	"github.com/retryledger/retryledger/internal/protocol/servemux"
	"github.com/retryledger/retryledger/internal/server/memory"
	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
)

const (
	// proxyDialTime is how long the proxy waits for the server at its start, by default.
	proxyDialTime = 10 * time.Second
	// These are for --max-body: a guarded request is in memory while it is hashed.
	defaultProxyBody, largestProxyBody = 4 << 20, 1 << 30
	// mostProxyRequests keeps the windows of all streams within their connection's.
	mostProxyRequests = 16_000
)

type proxyFlags struct {
	server                         *clientFlags
	listen, metrics                string
	upstream, service, scopeHeader string
	outgoing                       bool
	agreements                     []string
	verifyURL                      string
	descriptors, upstreamCA        string
	origins                        proxy.Origins
	keyRing, maxBody               string
	maxRequests                    int
	clientTimeout, stopTimeout     time.Duration
	drain                          time.Duration
	log                            *logFlags
}

func newProxyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "proxy --listen ADDR --upstream URL --as SERVICE --scope-header NAME|none",
		Short: "Guard an HTTP or gRPC service that does not run the SDK",
		Long: "Stand before an HTTP service and deduplicate requests by Idempotency-Key, on the\n" +
			"routes that the service's steps name. Other requests pass through. Put the proxy\n" +
			"behind whatever authenticates, which must set the scope header.\n\n" +
			"With a grpc:// or grpcs:// upstream, guard the unary methods that the steps name.\n" +
			"Their schemas come from the upstream's reflection, or from --descriptors.\n\n" +
			"With --outgoing, guard the service's own calls to the upstream instead, and report\n" +
			"how each ended in the Retryledger-Outcome header.\n\n" + variablesHelp + "\n" +
			"An empty variable is refused, except RETRYLEDGER_SERVER and RETRYLEDGER_TOKEN. Keep a\n" +
			"server's variables out of the proxy's environment, as some have the same names.",
		Example: "  retryledger proxy --listen 127.0.0.1:8080 --upstream http://127.0.0.1:3000 --as payments --scope-header X-Account",
		Args:    arguments(),
	}
	f := &proxyFlags{server: addClientFlags(cmd)}
	f.server.timeout = proxyDialTime
	timeout := cmd.PersistentFlags().Lookup("timeout")
	timeout.DefValue, timeout.Usage = proxyDialTime.String(), "how long to wait for the server at the start; with --agreements, 2s at most"
	flags := cmd.Flags()
	flags.StringVar(&f.listen, "listen", "", "take requests at `HOST:PORT`; port 0 picks a free one")
	flags.StringVar(&f.upstream, "upstream", "", "send every request to this `URL`: http, https, grpc or grpcs, and a host")
	flags.StringVar(&f.upstreamCA, "upstream-tls-ca", "", "for a grpcs upstream, trust the authorities in this PEM `FILE` instead of the system's")
	flags.StringVar(&f.descriptors, "descriptors", "", "read a gRPC upstream's schema from this FileDescriptorSet `FILE`, and not by reflection")
	flags.StringVar(&f.service, "as", "", "the `SERVICE` to act for, as its agreements name it")
	flags.StringVar(&f.scopeHeader, "scope-header", "", "the header `NAME` that holds the caller's stable identity, or \"none\" if all callers are one")
	flags.BoolVar(&f.outgoing, "outgoing", false, "guard the service's outgoing calls, as their sender")
	flags.StringArrayVar(&f.agreements, "agreements", nil, "start even while the server is down, refusing the routes that this `FILE` or folder enforces; may be repeated")
	flags.StringVar(&f.verifyURL, "verify-url", "", "ask this `URL` what became of each uncertain operation; clients cannot reach its path")
	flags.Var(&f.origins, "allow-origin", "let pages from `ORIGIN`, such as https://shop.example, call and read every reply; may be repeated")
	flags.StringVar(&f.keyRing, "key-ring", "", "encrypt replies, and make fingerprints keyed, with the encryption keys in `FILE`")
	flags.StringVar(&f.maxBody, "max-body", fmt.Sprint(defaultProxyBody>>20, "MiB"), "the largest `SIZE` of a guarded request's body, which is in memory while it is hashed; up to 1GiB")
	flags.IntVar(&f.maxRequests, "max-requests", proxy.DefaultMaxRequests, "how many requests and streams to serve at once; more take more memory")
	flags.StringVar(&f.metrics, "metrics", "off", "serve /metrics, /healthz and /readyz at `HOST:PORT`")
	flags.DurationVar(&f.clientTimeout, "client-timeout", 30*time.Second, "how long a client may stall, sending or receiving")
	flags.DurationVar(&f.drain, "drain", 0, drainHelp)
	flags.DurationVar(&f.stopTimeout, "stop-timeout", time.Minute, "how long a stop waits for the requests under way; keep it at least the steps' run_timeout")
	f.log = addLogFlags(flags)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return f.run(cmd) }
	return cmd
}

func (f *proxyFlags) run(cmd *cobra.Command) error {
	unread := leftToServer(cmd.Flags())
	if err := flagsFromEnvironment(cmd.Flags(), emptyIsRefused, unread...); err != nil {
		return err
	}
	for _, name := range []string{"agreements", "verify-url", "descriptors", "upstream-tls-ca"} {
		// A script's unset variable must not switch one off in silence.
		if flag := cmd.Flag(name); flag.Changed && blank(strings.Trim(flag.Value.String(), "[]")) {
			return emptyFlag(name)
		}
	}
	config, err := f.config()
	if err != nil {
		return err
	}
	grpcConfig, err := f.grpcConfig(config.Upstream.Scheme)
	if err != nil {
		return err
	}
	if config.Logger, err = f.log.logger(cmd.ErrOrStderr()); err != nil {
		return err
	}
	for _, flag := range unread {
		config.Logger.Warn("a variable is left to the server, as the proxy has its required flags on the command line", "variable", flagVariable(flag), "give", "--"+flag)
	}
	if err := servemux.Check(); err != nil {
		return err
	}
	// Whoever raises a limit wants the proxy to take more memory.
	if config.MaxRequests <= proxy.DefaultMaxRequests && config.MaxBody <= defaultProxyBody {
		memory.PaceCollector()
	}
	l, err := listenAt("--listen", f.listen)
	if err != nil {
		return err
	}
	defer l.Close()
	var monitor net.Listener
	if !off(f.metrics) {
		if monitor, err = listenAt("--metrics", f.metrics); err != nil {
			return err
		}
		defer monitor.Close()
	}

	metrics := prometheus.NewRegistry()
	metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	client, err := f.dial(cmd.Context(), config.Logger, metrics)
	if err != nil {
		return err
	}
	defer client.Close()
	if grpcConfig != nil {
		return proxy.NewGRPC(client, config, *grpcConfig).Serve(cmd.Context(), l, monitor, metrics)
	}
	return proxy.New(client, config).Serve(cmd.Context(), l, monitor, metrics)
}

func (f *proxyFlags) config() (config proxy.Config, err error) {
	for _, required := range [][2]string{
		{f.listen, "--listen HOST:PORT"}, {f.upstream, "--upstream URL"}, {f.service, "--as SERVICE"},
		{f.scopeHeader, "--scope-header: name the header that tells callers apart, or say none if any caller may get another's reply"},
	} {
		if required[0] == "" {
			return config, wrongCall("missing %s", required[1])
		}
	}
	if err := registry.CheckName(f.service); err != nil {
		return config, wrongCall("--as: %v", err)
	}
	config = proxy.Config{Outgoing: f.outgoing, Origins: f.origins, MaxRequests: f.maxRequests, ClientTimeout: f.clientTimeout, Drain: f.drain, StopTimeout: f.stopTimeout}
	if f.scopeHeader != "none" {
		config.ScopeHeader = f.scopeHeader
	}
	size, err := humanize.ParseBytes(f.maxBody)
	config.MaxBody = int64(size)
	switch {
	case !httpguts.ValidHeaderFieldName(f.scopeHeader):
		return config, wrongCall("--scope-header must be a header's name, or none, not %q", f.scopeHeader)
	case err != nil || size == 0 || size > largestProxyBody:
		return config, wrongCall("--max-body must be a size from 1 byte to 1GiB, such as 65536 or 4MiB, not %q", f.maxBody)
	case f.maxRequests < 1 || f.maxRequests > mostProxyRequests:
		return config, wrongCall("--max-requests must be from 1 to %d, not %d", mostProxyRequests, f.maxRequests)
	case f.clientTimeout <= 0 || f.stopTimeout <= 0 || f.server.timeout <= 0:
		return config, wrongCall("--client-timeout, --stop-timeout and --timeout must be above zero")
	case f.drain < 0:
		return config, wrongCall("--drain must not be negative")
	}
	if f.verifyURL != "" {
		if config.VerifyURL = parseURL(f.verifyURL, "http", "https"); config.VerifyURL == nil {
			return config, wrongCall("--verify-url must be an http or https URL, such as http://127.0.0.1:3000/internal/verify")
		}
	}
	config.Upstream, err = parseUpstream(f.upstream)
	return config, err
}

// grpcConfig is nil for an HTTP upstream.
func (f *proxyFlags) grpcConfig(scheme string) (_ *proxy.GRPCConfig, err error) {
	switch isGRPC := strings.HasPrefix(scheme, "grpc"); {
	case f.upstreamCA != "" && scheme != "grpcs":
		return nil, wrongCall("--upstream-tls-ca needs an --upstream of grpcs://")
	case !isGRPC && f.descriptors != "":
		return nil, wrongCall("--descriptors needs an --upstream of grpc:// or grpcs://")
	case !isGRPC:
		return nil, nil
	case len(f.origins) > 0:
		return nil, wrongCall("--allow-origin needs an HTTP upstream: browsers do not speak gRPC")
	}
	config := new(proxy.GRPCConfig)
	if scheme == "grpcs" {
		if config.TLS, err = link.ReadTLS(link.File{Setting: "--upstream-tls-ca", Path: f.upstreamCA}, link.File{}, link.File{}); err != nil {
			return nil, err
		}
	}
	if f.descriptors != "" {
		if config.Descriptors, err = schema.ReadFile(f.descriptors); err != nil {
			return nil, fmt.Errorf("--descriptors: %w", err)
		}
	}
	return config, nil
}

// parseURL returns nil unless the text has a host and one of the schemes.
func parseURL(text string, schemes ...string) *url.URL {
	u, err := url.Parse(text)
	if err != nil || !slices.Contains(schemes, u.Scheme) || u.Hostname() == "" {
		return nil
	}
	return u
}

// parseUpstream never quotes the URL, which may hold a password.
func parseUpstream(text string) (*url.URL, error) {
	u := parseURL(text, "http", "https", "grpc", "grpcs")
	switch {
	case u == nil:
		return nil, wrongCall("--upstream must be an http or https URL, such as http://127.0.0.1:3000, or a grpc or grpcs one")
	case strings.HasPrefix(u.Scheme, "grpc") && u.Port() == "":
		return nil, wrongCall("--upstream needs a port for gRPC, as in grpc://127.0.0.1:50051")
	case u.User != nil || u.Path != "" && u.Path != "/" || u.RawQuery != "" || u.Fragment != "":
		return nil, wrongCall("--upstream takes only a scheme, a host and a port: each request keeps its own path, query and login")
	}
	return &url.URL{Scheme: u.Scheme, Host: u.Host}, nil
}

func (f *proxyFlags) dial(ctx context.Context, logger *slog.Logger, metrics prometheus.Registerer) (*sdk.Client, error) {
	config, token, err := f.server.transport()
	if err != nil {
		return nil, err
	}
	opts := []sdk.Option{
		sdk.AsService(f.service), sdk.WithScope(proxy.Scope), sdk.WithLogger(logger), sdk.WithMetrics(metrics), sdk.WithToken(string(token)),
	}
	if f.server.tokenFile != "" {
		opts = append(opts, sdk.WithTokenFile(f.server.tokenFile))
	}
	if config != nil {
		opts = append(opts, sdk.WithTLS(config))
	} else if f.server.insecure {
		opts = append(opts, sdk.WithInsecure())
	}
	if f.keyRing != "" {
		ring, err := keyring.Read(f.keyRing)
		if err != nil {
			return nil, fmt.Errorf("--key-ring: %w", err)
		}
		opts = append(opts, sdk.WithKeyRing((*sdk.KeyRing)(ring)))
	}
	files, err := readAgreementsFlag(f.agreements)
	if err := errors.Join(err, files.conflicts()); err != nil {
		return nil, err
	}
	for _, text := range files.texts {
		opts = append(opts, sdk.WithAgreements(text))
	}

	ctx, cancel := context.WithTimeout(ctx, f.server.timeout)
	defer cancel()
	client, err := sdk.Dial(ctx, f.server.address(), opts...)
	if err == nil && len(files.texts) == 0 {
		// With agreements, Dial has made this check.
		if refusal := (*guard.Guard)(client).CheckAccess(ctx); link.RefusesAccess(refusal) {
			err = errors.Join(refusal, client.Close())
		}
	}
	switch {
	case link.RefusesAccess(err):
		return nil, fmt.Errorf("the server does not let the proxy act as %s (%s): give that service's token with --token-file, --token or RETRYLEDGER_TOKEN",
			f.service, statusMessage(err))
	case err != nil:
		// The SDK's own prefix would be printed twice.
		return nil, cmp.Or(errors.Unwrap(err), err)
	}
	return client, nil
}
