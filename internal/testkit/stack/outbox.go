package stack

import (
	"context"
	"database/sql"
	"errors"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"

	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
	pgxoutbox "github.com/retryledger/retryledger/sdk/pgtx/outbox"
	"github.com/retryledger/retryledger/sdk/sqltx/outbox"
)

// This file is the functions of both outbox packages, in the types of sqltx's.

// Publish is the outbox's.
func (tx Tx) Publish(ctx context.Context, destination string, payload []byte, opts ...sdk.CallOption) error {
	if tx.pgx != nil {
		return pgxoutbox.Publish(ctx, tx.pgx, destination, payload, opts...)
	}
	return outbox.Publish(ctx, tx.app.DB, tx.sql, destination, payload, opts...)
}

// Call is the outbox's.
func (tx Tx) Call(ctx context.Context, method string, req proto.Message, opts ...sdk.CallOption) error {
	if tx.pgx != nil {
		return pgxoutbox.Call(ctx, tx.pgx, method, req, opts...)
	}
	return outbox.Call(ctx, tx.app.DB, tx.sql, method, req, opts...)
}

// List collects the outbox's.
func (a *App) List(ctx context.Context) (all []outbox.Message, failure error) {
	if a.Kind == Pgx {
		for m, err := range pgxoutbox.List(ctx, a.Pool) {
			all, failure = append(all, outbox.Message(m)), errors.Join(failure, err)
		}
		return all, failure
	}
	for m, err := range outbox.List(ctx, a.DB) {
		all, failure = append(all, m), errors.Join(failure, err)
	}
	return all, failure
}

// Requeue is the outbox's.
func (a *App) Requeue(ctx context.Context, serial int64) error {
	if a.Kind == Pgx {
		return pgxoutbox.Requeue(ctx, a.Pool, serial)
	}
	return outbox.Requeue(ctx, a.DB, serial)
}

// Discard is the outbox's.
func (a *App) Discard(ctx context.Context, serial int64) error {
	if a.Kind == Pgx {
		return pgxoutbox.Discard(ctx, a.Pool, serial)
	}
	return outbox.Discard(ctx, a.DB, serial)
}

// Then is the outbox's.
func Then[R proto.Message](a *App, route outbox.Route, outcome func(context.Context, Tx, outbox.Result[R]) error) outbox.Route {
	if a.Kind != Pgx {
		return outbox.Then(route, func(ctx context.Context, tx *sql.Tx, r outbox.Result[R]) error {
			return outcome(ctx, Tx{app: a, sql: tx}, r)
		})
	}
	return sqlRoute(pgxoutbox.Then(pgxRoute(route), func(ctx context.Context, tx pgx.Tx, r pgxoutbox.Result[R]) error {
		return outcome(ctx, Tx{app: a, pgx: tx}, outbox.Result[R]{Message: outbox.Message(r.Message), Outcome: r.Outcome, Reply: r.Reply, Err: r.Err})
	}))
}

// HTTP is the outbox's.
func (a *App) HTTP(rl *sdk.Client, url, contentType string, opts ...httpguard.Option) outbox.Route {
	if a.Kind != Pgx {
		return outbox.HTTP(rl, nil, url, contentType, opts...)
	}
	return sqlRoute(pgxoutbox.HTTP(rl, nil, url, contentType, opts...))
}

func sqlRoute(route pgxoutbox.Route) outbox.Route {
	return func(ctx context.Context, m outbox.Message) error { return route(ctx, pgxoutbox.Message(m)) }
}

func pgxRoute(route outbox.Route) pgxoutbox.Route {
	if route == nil {
		return nil
	}
	return func(ctx context.Context, m pgxoutbox.Message) error { return route(ctx, outbox.Message(m)) }
}

// Relay runs r on the application's database.
func (a *App) Relay(ctx context.Context, r outbox.Relay) error {
	if r.DB = a.DB; a.Kind != Pgx {
		return r.Run(ctx)
	}
	routes := map[string]pgxoutbox.Route{}
	for destination, route := range r.Routes {
		routes[destination] = pgxRoute(route)
	}
	return pgxoutbox.Relay{
		Pool: a.Pool, Routes: routes, Workers: r.Workers, Interval: r.Interval, Timeout: r.Timeout, MaxTries: r.MaxTries, Logger: r.Logger, Metrics: r.Metrics,
	}.Run(ctx)
}
