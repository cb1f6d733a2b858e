// Package embedded runs the ledger's server inside the application, so that there is no server to deploy.
//
// It is the server of `retryledger serve`, with no port. Any number of replicas and of stand-alone
// servers may share a PostgreSQL database, and the command line and the pages work through one of the latter.
package embedded

import (
	"context"
	"errors"
	"log/slog"
	"slices"

	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol/inprocess"
	"github.com/retryledger/retryledger/internal/server/store/postgres"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/server"
)

// Open starts a server on config.DB and returns its client, as [sdk.Dial] would. It needs
// [sdk.AsService]. Closing the client delivers the reports that wait, and then stops the server.
// It registers those of config.Agreements that the ledger lacks.
//
// A database that is out of reach is an error, unless there is [sdk.WithAgreements]: the
// server is then opened as soon as it can be. [sdk.WithMetrics] gets the server's metrics too.
// Without config.Logger, the server's warnings and errors go to the client's log.
//
// The client needs no access token, even on a ledger that has them. Tokens, and the settings for ports, have no effect.
// Even an idle server queries the database several times a second, so for many replicas
// use PgBouncer or a stand-alone server.
func Open(ctx context.Context, config server.Config, opts ...sdk.Option) (*sdk.Client, error) {
	start := func(ctx context.Context, client link.Options) (inprocess.Server, error) {
		if config.Logger == nil {
			config.Logger = slog.New(warnings{client.Logger.Handler()})
		}
		open := func(ctx context.Context) (inprocess.Server, error) {
			return inprocess.Open(ctx, config, inprocess.Host{Service: client.Service, Metrics: client.Metrics})
		}
		s, err := open(ctx)
		if client.Agreements != nil && err != nil && (postgres.Unreachable(err) || errors.Is(ctx.Err(), context.DeadlineExceeded)) {
			return openLate(open, err, config.Logger), nil
		}
		return s, err
	}
	return sdk.Dial(ctx, "the embedded server", append(slices.Clip(opts), sdk.WithDialOptions(link.InProcess{Open: start}))...)
}

// warnings keeps the server's line for each attempt out of the application's log.
type warnings struct{ slog.Handler }

func (w warnings) Enabled(ctx context.Context, level slog.Level) bool {
	return level >= slog.LevelWarn && w.Handler.Enabled(ctx, level)
}

func (w warnings) WithAttrs(attrs []slog.Attr) slog.Handler {
	return warnings{w.Handler.WithAttrs(attrs)}
}

func (w warnings) WithGroup(name string) slog.Handler { return warnings{w.Handler.WithGroup(name)} }
