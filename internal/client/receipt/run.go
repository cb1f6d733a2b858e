// Package receipt commits a guarded handler's work and a receipt for it in one transaction of the
// application's own database, and settles operations by those receipts. Packages pgtx and sqltx
// are its public faces, and document it.
package receipt

import (
	"context"
	"net/http"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/client/grpcwire"
	"github.com/retryledger/retryledger/internal/client/guard"
)

// Run calls fn in a transaction of db, whose handle is an H.
func Run[R proto.Message, H any](ctx context.Context, db appdb.DB, fn func(H) (R, error)) (R, error) {
	var reply, none R
	work := func(tx appdb.Tx) (stored *pb.Reply, err error) {
		handle, _ := appdb.Handle[H](tx)
		if reply, err = fn(handle); err != nil {
			return nil, err
		}
		stored, err = pack(db, reply)
		grpcwire.KeepMetadata(ctx, stored)
		return stored, err
	}
	earlier, err := once(ctx, db, work)
	if earlier != nil {
		grpcwire.RestoreMetadata(ctx, earlier)
		reply, err = unpack[R](db, earlier)
	}
	if err != nil {
		return none, err
	}
	guard.RunFrom(ctx).Committed()
	return reply, nil
}

// work is a handler's part of a transaction.
type work func(appdb.Tx) (*pb.Reply, error)

// once commits w, or returns the reply of the earlier claim that did. It keeps
// the guard told of what the handler's error could mean.
func once(ctx context.Context, db appdb.DB, w work) (earlier *pb.Reply, err error) {
	run := guard.RunFrom(ctx)
	switch {
	case guard.Unclaimed(ctx):
		_, err := transact(ctx, db, nil, w)
		return nil, err
	case run == nil:
		return nil, appdb.Errorf(db, "Run needs the context of a guarded handler: pass the handler's own, and check that a step names it")
	case !run.Begin():
		return nil, appdb.Errorf(db, "a handler has one transaction, and this one's has begun or may have committed")
	}

	c, err := claimOf(ctx, db, run)
	if err != nil {
		run.RolledBack()
		return nil, err
	}
	enforced := c != nil && !c.observed()
	if enforced {
		if err := c.takeOver(ctx); err != nil {
			run.RolledBack()
			return nil, err
		}
		switch r, err := c.earlierReceipt(ctx); {
		case err != nil:
			run.RolledBack()
			return nil, err
		case r != nil:
			return c.replay(ctx)
		}
	}
	rolledBack, err := transact(ctx, db, c, w)
	if !rolledBack {
		return nil, err
	}
	if enforced {
		// The ledger keeps the claims that it knows from speaking for each other.
		// One that it has forgotten may have committed meanwhile, and caused this error.
		switch forgotten, lookErr := c.forgottenReceipt(ctx); {
		case forgotten:
			return c.replay(ctx)
		case lookErr != nil && db.Fault(err) == appdb.KeyTaken:
			return nil, err
		}
	}
	run.RolledBack()
	return nil, err
}

// pack is the stored form of a reply.
func pack(db appdb.DB, reply proto.Message) (*pb.Reply, error) {
	raw, ok := reply.(*pb.Reply)
	if !ok {
		message, err := anypb.New(reply)
		if err != nil {
			return nil, appdb.Errorf(db, "the reply cannot be stored: %w", err)
		}
		return &pb.Reply{Kind: &pb.Reply_Message{Message: message}}, nil
	}
	// A receipt means COMPLETED, and must not hold what says otherwise.
	switch kind := raw.GetKind().(type) {
	case nil, *pb.Reply_Status:
		return nil, appdb.Errorf(db, "the Reply holds no success: set Http or Data, or return an error to roll back")
	case *pb.Reply_Http:
		if code := kind.Http.GetStatus(); code < http.StatusOK || code >= http.StatusBadRequest {
			return nil, appdb.Errorf(db, "HTTP status %d is no success: give 200 to 399, or return an error to roll back", code)
		}
	}
	return raw, nil
}

func unpack[R proto.Message](db appdb.DB, stored *pb.Reply) (R, error) {
	if reply, ok := proto.Message(stored).(R); ok {
		return reply, nil
	}
	var reply R
	message := stored.GetMessage()
	if message == nil || proto.Message(reply) == nil {
		return reply, appdb.Errorf(db, "an earlier attempt committed, with a reply of another type")
	}
	reply = reply.ProtoReflect().New().Interface().(R)
	if err := proto.Unmarshal(message.GetValue(), reply); err != nil {
		return reply, appdb.Errorf(db, "an earlier attempt committed, but its reply is not a %s", proto.MessageName(reply))
	}
	return reply, nil
}
