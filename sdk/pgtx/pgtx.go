// Package pgtx commits a guarded handler's work and a receipt for it in one
// transaction of the application's own PostgreSQL, so that no crash leaves an
// operation for a person to settle.
//
// Call [Setup] at start-up, and do each handler's writes in [Run]. Package outbox
// sends messages from the same transaction.
package pgtx

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
)

var (
	errUnguarded = errors.New("pgtx: Run needs the context of a guarded handler: pass the handler's own, and check that a step names it")
	errTwice     = errors.New("pgtx: a handler has one transaction, and this one's has begun or may have committed")
)

// Run calls fn in a transaction, and commits fn's writes together with a receipt
// that holds its reply. ctx must be a guarded handler's. The handler should
// return what Run returns, and have no effects but fn's writes and guarded calls.
//
// A gRPC handler's fn returns its reply. An HTTP handler's returns one from
// httpguard.Reply, and a guarded function's a *retryledgerv1.Reply with Data.
// If an earlier claim has committed, even one that a restored ledger has
// forgotten, Run returns that reply without calling fn. If the reply is not kept,
// it returns an error that leaves the operation completed.
//
// An error from fn rolls back. Unless it is a confirmed rejection, or the
// handler has made a guarded call, the claim is then released as not applied.
// After a commit, or one whose answer was lost, any error from the handler is
// uncertain until [Verifier] has looked. Run may be called again only after a rollback.
//
// fn must not end the transaction. It may begin with SET TRANSACTION to choose
// an isolation level. A serialization failure or a deadlock is Aborted, for the
// step's owner to retry.
func Run[R proto.Message](ctx context.Context, pool *pgxpool.Pool, fn func(pgx.Tx) (R, error)) (R, error) {
	var reply, none R
	work := func(tx pgx.Tx) (stored *pb.Reply, err error) {
		if reply, err = fn(tx); err != nil {
			return nil, err
		}
		return pack(reply)
	}
	earlier, err := once(ctx, pool, work)
	if earlier != nil {
		reply, err = unpack[R](earlier)
	}
	if err != nil {
		return none, err
	}
	guard.RunFrom(ctx).Committed()
	return reply, nil
}

// work is a handler's part of a transaction.
type work func(pgx.Tx) (*pb.Reply, error)

// once commits w, or returns the reply of the earlier claim that did. It keeps
// the guard told of what the handler's error could mean.
func once(ctx context.Context, pool *pgxpool.Pool, w work) (earlier *pb.Reply, err error) {
	run := guard.RunFrom(ctx)
	switch {
	case guard.Unclaimed(ctx):
		_, err := transact(ctx, pool, nil, w)
		return nil, err
	case run == nil:
		return nil, errUnguarded
	case !run.Begin():
		return nil, errTwice
	}

	c, err := claimOf(ctx, run)
	if err != nil {
		run.RolledBack()
		return nil, err
	}
	enforced := c != nil && !c.observed()
	if enforced {
		if err := c.takeOver(ctx, pool); err != nil {
			run.RolledBack()
			return nil, err
		}
		switch r, err := c.earlierReceipt(ctx, pool); {
		case err != nil:
			run.RolledBack()
			return nil, err
		case r != nil:
			return c.replay(ctx, pool)
		}
	}
	rolledBack, err := transact(ctx, pool, c, w)
	if !rolledBack {
		return nil, err
	}
	if enforced {
		// The ledger keeps the claims that it knows from speaking for each other.
		// One that it has forgotten may have committed meanwhile, and caused this error.
		switch forgotten, lookErr := c.forgottenReceipt(ctx, pool); {
		case forgotten:
			return c.replay(ctx, pool)
		case lookErr != nil && keyTaken(err):
			return nil, err
		}
	}
	run.RolledBack()
	return nil, err
}

// pack is the stored form of a reply.
func pack(reply proto.Message) (*pb.Reply, error) {
	raw, ok := reply.(*pb.Reply)
	if !ok {
		message, err := anypb.New(reply)
		if err != nil {
			return nil, fmt.Errorf("pgtx: the reply cannot be stored: %w", err)
		}
		return &pb.Reply{Kind: &pb.Reply_Message{Message: message}}, nil
	}
	// A receipt means COMPLETED, and must not hold what says otherwise.
	switch kind := raw.GetKind().(type) {
	case nil, *pb.Reply_Status:
		return nil, errors.New("pgtx: the Reply holds no success: set Http or Data, or return an error to roll back")
	case *pb.Reply_Http:
		if code := kind.Http.GetStatus(); code < http.StatusOK || code >= http.StatusBadRequest {
			return nil, fmt.Errorf("pgtx: HTTP status %d is no success: give 200 to 399, or return an error to roll back", code)
		}
	}
	return raw, nil
}

func unpack[R proto.Message](stored *pb.Reply) (R, error) {
	if reply, ok := proto.Message(stored).(R); ok {
		return reply, nil
	}
	var reply R
	message := stored.GetMessage()
	if message == nil || proto.Message(reply) == nil {
		return reply, errors.New("pgtx: an earlier attempt committed, with a reply of another type")
	}
	reply = reply.ProtoReflect().New().Interface().(R)
	if err := proto.Unmarshal(message.GetValue(), reply); err != nil {
		return reply, fmt.Errorf("pgtx: an earlier attempt committed, but its reply is not a %s", proto.MessageName(reply))
	}
	return reply, nil
}
