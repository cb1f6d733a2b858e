package pgtx

import (
	"context"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/sdk"
)

const cleanEvery = 5 * time.Minute

// Setup is all that a replica must do before it serves. It calls [Migrate], gives each of
// the steps the [Verifier], and calls [Clean] every few minutes until rl is closed.
//
// Name only the steps whose handlers do all their writes in [Run]: the verifier takes
// a missing receipt for "not applied". A service that only has an outbox names none.
func Setup(ctx context.Context, rl *sdk.Client, pool *pgxpool.Pool, steps ...string) error {
	g := (*guard.Guard)(rl)
	for _, step := range steps {
		a, err := g.Step(ctx, step)
		switch {
		case err != nil:
			return fmt.Errorf("pgtx: %w", err)
		case a.GetExternal():
			return fmt.Errorf("pgtx: step %s is external, and a third party writes no receipts: give it a verifier of your own", step)
		case a.GetReceiver() != g.Service():
			return fmt.Errorf("pgtx: step %s is received by %s, so %s has no receipts of it", step, a.GetReceiver(), g.Service())
		}
	}
	if err := Migrate(ctx, pool); err != nil {
		return err
	}
	for _, step := range steps {
		if err := rl.Verify(step, Verifier(rl, pool)); err != nil {
			return fmt.Errorf("pgtx: %w", err)
		}
	}
	g.Every(cleanEvery, "cleaning up the receipts", func(ctx context.Context) error {
		_, err := Clean(ctx, rl, pool)
		return err
	})
	return nil
}
