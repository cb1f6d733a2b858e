package outbox

import (
	"context"

	"github.com/jackc/pgx/v5"
	"google.golang.org/protobuf/proto"

	core "github.com/retryledger/retryledger/internal/client/outbox"
)

// The released API declares Message and Route in this package, so they cannot be aliases. A nil function stays nil.

func shared(route Route) core.Route {
	if route == nil {
		return nil
	}
	return func(ctx context.Context, m core.Message) error { return route(ctx, Message(m)) }
}

func public(route core.Route) Route {
	if route == nil {
		return nil
	}
	return func(ctx context.Context, m Message) error { return route(ctx, core.Message(m)) }
}

func sharedOutcome[R proto.Message](outcome func(context.Context, pgx.Tx, Result[R]) error) func(context.Context, pgx.Tx, core.Result[R]) error {
	if outcome == nil {
		return nil
	}
	return func(ctx context.Context, tx pgx.Tx, r core.Result[R]) error {
		return outcome(ctx, tx, Result[R]{Message(r.Message), r.Outcome, r.Reply, r.Err})
	}
}
