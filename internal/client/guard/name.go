package guard

import (
	"context"
	"errors"
	"fmt"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	option "github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// Request is what a transport can tell of a request, on either side.
type Request struct {
	option.Options
	// Field and Keys are as in [protocol.Clues].
	Field  func(path string) (string, error)
	Keys   func(header string) ([]string, error)
	Digest digester
}

// Clues gathers what names the operation of a request that is made, or served, with ctx.
func (r Request) Clues(ctx context.Context) protocol.Clues {
	clues := protocol.Clues{ID: r.ID, Scope: r.Scope, ChildName: r.Name, Field: r.Field, Keys: r.Keys}
	if parent := RunFrom(ctx); parent != nil {
		clues.Parent, clues.ParentKeys = parent.Key, parent.keys
	}
	return clues
}

// clues adds the Guard's scope hook to a request's.
func (g *Guard) clues(ctx context.Context, r Request) protocol.Clues {
	clues := r.Clues(ctx)
	if hook := g.config.Scope; hook != nil {
		clues.Hook = func() (string, error) { return hook(ctx) }
	}
	return clues
}

// Scope is the scope given, or else the hook's.
func (g *Guard) Scope(ctx context.Context, given *string) (string, error) {
	scope, err := g.clues(ctx, Request{Options: option.Options{Scope: given}}).OwnScope()
	return scope, nameRefusal(err)
}

// nameOn names a request's operation on step a. Observing refuses nothing, so
// there a request with no usable ID is logged under a random one.
func (g *Guard) nameOn(a *pb.Agreement, clues protocol.Clues, references []*pb.Reference) (protocol.Name, error) {
	name, err := clues.Name(a)
	if e, _ := errors.AsType[*protocol.NameError](err); e != nil && e.Reason == pb.Reason_REASON_BAD_ID && protocol.Observed(a) {
		var scope string
		scope, err = clues.OwnScope()
		name = protocol.Generate(a.GetStep(), scope)
		if err == nil {
			g.WouldRefuse(a, name.Key, e)
		}
	}
	if err == nil {
		if err = ident.CheckReferences(references); err != nil {
			err = &protocol.NameError{Reason: pb.Reason_REASON_BAD_REQUEST, Cause: err}
		}
	}
	if err != nil {
		return protocol.Name{}, err
	}
	return name, nil
}

// nameRefusal is a [protocol.NameError] as the caller gets it.
func nameRefusal(err error) error {
	e, ok := errors.AsType[*protocol.NameError](err)
	if !ok {
		return err
	}
	c := Refusal(e.Reason, "%v", err)
	c.Cause = e.Cause
	return c.Err()
}

// adviseOnID adds to the refusal of an ID what its sender should do.
func adviseOnID(err error, format string, args ...any) error {
	if e, ok := errors.AsType[*protocol.NameError](err); ok && e.Reason == pb.Reason_REASON_BAD_ID {
		err = &protocol.NameError{Reason: e.Reason, Cause: fmt.Errorf("%w: %s", e.Cause, fmt.Sprintf(format, args...))}
	}
	return nameRefusal(err)
}
