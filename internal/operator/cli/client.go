package cli

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
)

const (
	defaultServer = "127.0.0.1:7411"
	// maxReplyBytes leaves room for a full page of operations with long logs.
	maxReplyBytes = 64 << 20
)

// clientFlags say how to reach a server and whom to act as.
type clientFlags struct {
	server           string
	token, tokenFile string
	tls, insecure    bool
	ca, cert, key    string
	timeout          time.Duration
}

// addClientFlags gives cmd and its subcommands the flags that reach a server.
func addClientFlags(cmd *cobra.Command) *clientFlags {
	f := new(clientFlags)
	flags := cmd.PersistentFlags()
	flags.StringVar(&f.server, "server", "", "the server's `HOST:PORT` (default $RETRYLEDGER_SERVER, or "+defaultServer+")")
	flags.StringVar(&f.token, "token", "", "access `TOKEN`, which the process list shows to other users (default $RETRYLEDGER_TOKEN)")
	flags.StringVar(&f.tokenFile, "token-file", "", "read the access token from `FILE`")
	flags.BoolVar(&f.tls, "tls", false, "connect with TLS (implied by the other --tls flags)")
	flags.StringVar(&f.ca, "tls-ca", "", "trust the authorities in this PEM `FILE` instead of the system's")
	flags.StringVar(&f.cert, "tls-cert", "", "client certificate, a PEM `FILE`")
	flags.StringVar(&f.key, "tls-key", "", "the client certificate's key, a PEM `FILE`")
	flags.BoolVar(&f.insecure, "insecure", false, "allow an access token to be sent to another machine without TLS")
	flags.DurationVar(&f.timeout, "timeout", time.Minute, "longest wait for one answer from the server")
	return f
}

// address is the server to reach: from the flag, the environment or the default.
func (f *clientFlags) address() string {
	return cmp.Or(f.server, strings.TrimSpace(os.Getenv("RETRYLEDGER_SERVER")), defaultServer)
}

// repeatable lists the flags that a suggested command needs to reach the same
// server. It leaves out --token, which must not be printed.
func (f *clientFlags) repeatable() []string {
	var words []string
	for _, flag := range [][2]string{
		{"--server", f.server}, {"--token-file", f.tokenFile}, {"--tls-ca", f.ca}, {"--tls-cert", f.cert}, {"--tls-key", f.key},
	} {
		if flag[1] != "" {
			words = append(words, flag[:]...)
		}
	}
	if f.tls {
		words = append(words, "--tls")
	}
	if f.insecure {
		words = append(words, "--insecure")
	}
	return words
}

// transport returns the connection's TLS settings, if it has any, and the token unless that is
// in a file. It refuses to let a token leave this machine unencrypted by accident.
func (f *clientFlags) transport() (*tls.Config, link.Bearer, error) {
	host, _, err := net.SplitHostPort(f.address())
	if err != nil || strings.Contains(f.address(), "/") {
		return nil, "", wrongCall("the server's address must be HOST:PORT, such as %s, not %q", defaultServer, f.address())
	}
	var token link.Bearer
	if f.tokenFile == "" {
		token, err = link.ParseToken(cmp.Or(f.token, os.Getenv("RETRYLEDGER_TOKEN")))
	} else if f.token != "" {
		err = wrongCall("give --token or --token-file, not both")
	}
	if err != nil {
		return nil, "", err
	}
	if f.tls || f.ca != "" || f.cert != "" || f.key != "" {
		config, err := f.tlsConfig()
		return config, token, err
	}
	local := host == "" || strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback()
	if (token != "" || f.tokenFile != "") && !local && !f.insecure {
		return nil, "", wrongCall("the token would travel to %s unencrypted: add --tls, or --insecure if the network is trusted", f.address())
	}
	return nil, token, nil
}

func (f *clientFlags) tlsConfig() (*tls.Config, error) {
	if (f.cert == "") != (f.key == "") {
		return nil, wrongCall("--tls-cert and --tls-key go together")
	}
	return link.ReadTLS(link.File{Setting: "--tls-ca", Path: f.ca}, link.File{Setting: "--tls-cert", Path: f.cert}, link.File{Setting: "--tls-key", Path: f.key})
}

// client is a connection to a server. The errors of its unary calls read as
// sentences and keep their gRPC status.
type client struct {
	*grpc.ClientConn
	ledger   pb.LedgerClient
	registry pb.RegistryClient
}

// dial prepares a connection, which the caller closes. The first call finds
// out whether the server is there.
func (f *clientFlags) dial() (*client, error) {
	if f.timeout <= 0 {
		return nil, wrongCall("--timeout must be above zero")
	}
	config, token, err := f.transport()
	if err != nil {
		return nil, err
	}
	creds := insecure.NewCredentials()
	if config != nil {
		creds = credentials.NewTLS(config)
	}
	options := []grpc.DialOption{
		grpc.WithTransportCredentials(creds),
		grpc.WithUnaryInterceptor(f.intercept),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxReplyBytes)),
	}
	if token != "" {
		options = append(options, grpc.WithPerRPCCredentials(token))
	} else if f.tokenFile != "" {
		file, err := link.OpenTokenFile(link.File{Setting: "--token-file", Path: f.tokenFile}, slog.New(slog.DiscardHandler))
		if err != nil {
			return nil, err
		}
		options = append(options, file.DialOptions()...)
	}
	conn, err := grpc.NewClient("passthrough:///"+f.address(), options...)
	if err != nil {
		return nil, fmt.Errorf("connect to %s: %w", f.address(), err)
	}
	return &client{conn, pb.NewLedgerClient(conn), pb.NewRegistryClient(conn)}, nil
}

// connected makes a command's RunE from a function that needs a server.
func (f *clientFlags) connected(run func(*cobra.Command, *client, []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		c, err := f.dial()
		if err != nil {
			return err
		}
		defer c.Close()
		return run(cmd, c, args)
	}
}

func (f *clientFlags) intercept(ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	ctx, cancel := context.WithTimeout(ctx, f.timeout)
	defer cancel()
	err := invoke(ctx, method, req, reply, conn, opts...)
	if err == nil {
		return nil
	}
	st := status.Convert(err)
	return callError{st, f.describe(st)}
}
