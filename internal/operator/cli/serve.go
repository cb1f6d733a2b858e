package cli

import (
	"errors"
	"io"
	"net"
	"time"

	"github.com/spf13/cobra"

	"github.com/retryledger/retryledger/internal/server/memory"
	"github.com/retryledger/retryledger/server"
)

const (
	defaultHTTPAddress = "127.0.0.1:7412"
	drainHelp          = "how long to go on serving after SIGINT or SIGTERM, while /readyz fails"
)

type serveFlags struct {
	listen, http        string
	metrics             string
	drain               time.Duration
	db                  *databaseFlags
	agreements          []string
	log                 *logFlags
	cert, key, clientCA string
	insecure, noMigrate bool
}

func newServeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run the server",
		Long: "Run the server until SIGINT or SIGTERM, then finish the work under way.\n" +
			"Port 0 picks a free port, which the log's \"serving\" line names.\n\n" + variablesHelp + "\n" +
			"An empty variable counts as unset, but RETRYLEDGER_DB or RETRYLEDGER_DB_URL_FILE may\n" +
			"be empty only if the other, or a flag, names the database.",
		Args: arguments(),
	}
	f := &serveFlags{db: addDatabaseFlags(cmd.Flags(), defaultDatabase)}
	flags := cmd.Flags()
	flags.StringVar(&f.listen, "listen", defaultServer, "serve gRPC at `HOST:PORT`")
	flags.StringVar(&f.http, "http", defaultHTTPAddress, "serve pages, metrics and health checks at `HOST:PORT`, or \"off\"")
	flags.StringVar(&f.metrics, "metrics", "off", "also serve /metrics, /healthz and /readyz at `HOST:PORT`, without TLS")
	flags.DurationVar(&f.drain, "drain", 0, drainHelp)
	flags.StringArrayVar(&f.agreements, "agreements", nil, "register the steps in this `FILE` or folder that are missing, unless one could run a recorded ID again; may be repeated")
	flags.BoolVar(&f.noMigrate, "no-migrate", false, "refuse a database that is not up to date, and leave it to the migrate command")
	f.log = addLogFlags(flags)
	flags.StringVar(&f.cert, "tls-cert", "", "serve TLS on both ports, with the certificate chain in this PEM `FILE`")
	flags.StringVar(&f.key, "tls-key", "", "the certificate's key, a PEM `FILE`")
	flags.StringVar(&f.clientCA, "tls-client-ca", "", "require client certificates signed by an authority in this PEM `FILE`")
	flags.BoolVar(&f.insecure, "insecure", false, "listen beyond loopback even without TLS or access tokens")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := flagsFromEnvironment(flags, emptyIsUnset); err != nil {
			return err
		}
		return f.serve(cmd)
	}
	return cmd
}

func (f *serveFlags) serve(cmd *cobra.Command) (err error) {
	log := &logBuffer{out: cmd.ErrOrStderr()}
	defer log.flush()
	config, err := f.config(log)
	if err != nil {
		return err
	}
	// The ports come first, so that a clash leaves no database behind.
	rpc, err := listenAt("--listen", f.listen)
	if err != nil {
		return err
	}
	defer rpc.Close()
	var web net.Listener
	if !off(f.http) {
		if web, err = listenAt("--http", f.http); err != nil {
			return err
		}
		defer web.Close()
	}
	if !off(f.metrics) {
		if config.Metrics, err = listenAt("--metrics", f.metrics); err != nil {
			return err
		}
		defer config.Metrics.Close()
	}
	s, err := server.Open(cmd.Context(), config)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.Close()) }()
	memory.PaceCollector()
	return s.Serve(cmd.Context(), rpc, web)
}

func (f *serveFlags) config(stderr io.Writer) (config server.Config, err error) {
	if (f.cert == "") != (f.key == "") || f.cert == "" && f.clientCA != "" {
		return config, wrongCall("TLS needs both --tls-cert and --tls-key")
	}
	if f.drain < 0 {
		return config, wrongCall("--drain must not be negative")
	}
	config = server.Config{NoMigrate: f.noMigrate, TLSCert: f.cert, TLSKey: f.key, TLSClientCA: f.clientCA, Insecure: f.insecure, Drain: f.drain}
	if config.Logger, err = f.log.logger(stderr); err != nil {
		return config, err
	}
	if config.DB, err = f.db.name(); err != nil {
		return config, err
	}
	files, err := readAgreementsFlag(f.agreements)
	config.Agreements = files.agreements
	return config, err
}
