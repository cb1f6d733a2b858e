// Package demo shows the guarantees at work on a small shop. The server, the
// sockets and the crash are real, and effects are counted by the receivers.
package demo

import (
	"context"
	_ "embed" // for the agreements
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/retryledger/retryledger/registry"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/server"
)

//go:embed checkout.yaml
var checkout []byte

const (
	chargeStep  = "checkout/charge"
	receiptStep = "checkout/send-receipt"
)

// AnyPort is the loopback address on which the system picks a free port.
const AnyPort = "127.0.0.1:0"

// Config is the settings of a Demo.
type Config struct {
	// GRPC and HTTP are the server's listeners. HTTP may be nil.
	GRPC, HTTP net.Listener
	// Payments is the command line of a process that calls [ServePayments] with
	// the two arguments that are added to it.
	Payments []string
}

// Demo is a running server, with a database in a temporary folder.
type Demo struct {
	config  Config
	journal journal
	// closers are called last first.
	closers []func() error
}

// Start starts the server. It runs until Close.
func Start(ctx context.Context, config Config) (*Demo, error) { return start(ctx, config, checkout) }

func start(ctx context.Context, config Config, agreementFile []byte) (_ *Demo, err error) {
	agreements, err := registry.Parse("checkout.yaml", agreementFile)
	if err != nil {
		return nil, err
	}
	folder, err := os.MkdirTemp("", "retryledger-demo-")
	if err != nil {
		return nil, fmt.Errorf("make a temporary folder: %w", err)
	}
	d := &Demo{config: config, journal: journal(filepath.Join(folder, "journal"))}
	d.onClose(func() error { return os.RemoveAll(folder) })
	s, err := server.Open(ctx, server.Config{DB: filepath.Join(folder, "ledger.db"), Agreements: agreements})
	if err != nil {
		return nil, errors.Join(err, d.Close())
	}
	d.onClose(s.Close)

	// The server outlasts the services, which report to it as they stop.
	serving, stop := context.WithCancel(context.WithoutCancel(ctx))
	served := make(chan error, 1)
	go func() { served <- s.Serve(serving, config.GRPC, config.HTTP) }()
	d.onClose(func() error {
		stop()
		return <-served
	})
	return d, nil
}

func (d *Demo) onClose(closer func() error) { d.closers = append(d.closers, closer) }

// Close stops all that the demo started, and deletes its folder.
func (d *Demo) Close() error {
	var errs []error
	for _, closer := range slices.Backward(d.closers) {
		errs = append(errs, closer())
	}
	d.closers = nil
	return errors.Join(errs...)
}

// Play runs the scenes, and tells each to w as it ends. An error means that a
// scene could not be staged; [Report.Broken] says whether the guarantees held.
func (d *Demo) Play(ctx context.Context, w io.Writer) (Report, error) {
	var r Report
	orders, err := dial(ctx, d.addr(), "orders", "orders-1")
	if err != nil {
		return r, err
	}
	d.onClose(orders.Close)
	s := stage{Demo: d, orders: orders}
	if s.payments, err = d.startPayments(ctx); err != nil {
		return r, err
	}

	fmt.Fprint(w, introduction)
	for i, scene := range []struct {
		play   func(context.Context, *Report) error
		result result
	}{
		{s.loseReplies, &r.LostReplies},
		{s.retryPassively, &r.PassiveRetry},
		{s.changePayload, &r.ChangedPayload},
		{s.outlastOutage, &r.Outage},
		{s.retryUnderNewKey, &r.NewKey},
		{s.crash, &r.Crash},
	} {
		if err := errors.Join(scene.play(ctx, &r), ctx.Err()); err != nil {
			return r, fmt.Errorf("scene %d: %w", i+1, err)
		}
		fmt.Fprintf(w, "\n%d. %s", i+1, scene.result.story())
		broken := scene.result.broken()
		for _, guarantee := range broken {
			fmt.Fprintf(w, "   BROKEN: %s\n", guarantee)
		}
		r.Broken = append(r.Broken, broken...)
	}
	r.Held = len(r.Broken) == 0
	return r, nil
}

func (d *Demo) addr() string { return d.config.GRPC.Addr().String() }

func dial(ctx context.Context, ledger, service, instance string) (*sdk.Client, error) {
	return sdk.Dial(ctx, ledger, sdk.AsService(service), sdk.WithInstance(instance), sdk.WithLogger(slog.New(slog.DiscardHandler)))
}

// connect opens a connection that lasts until Close.
func (d *Demo) connect(addr string, opts ...grpc.DialOption) (*grpc.ClientConn, error) {
	conn, err := grpc.NewClient(addr, append(opts, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	if err == nil {
		d.onClose(conn.Close)
	}
	return conn, err
}

// serveHTTP serves until Close, and returns the server's URL.
func (d *Demo) serveHTTP(handler http.Handler) (string, error) {
	listener, err := net.Listen("tcp", AnyPort)
	if err != nil {
		return "", err
	}
	srv := &http.Server{Handler: handler, ReadHeaderTimeout: patience}
	go srv.Serve(listener) //nolint:errcheck // callers notice if it fails
	d.onClose(srv.Close)
	return "http://" + listener.Addr().String(), nil
}
