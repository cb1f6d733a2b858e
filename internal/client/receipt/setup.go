package receipt

import (
	"context"
	"time"

	"github.com/retryledger/retryledger/internal/client/appdb"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/sdk"
)

const cleanEvery = 5 * time.Minute

// Setup migrates db, gives each of the steps the [Verifier], has each of their runs
// begin by looking for a receipt, and calls [Clean] until rl is closed.
func Setup(ctx context.Context, rl *sdk.Client, db appdb.DB, steps ...string) error {
	g := (*guard.Guard)(rl)
	for _, step := range steps {
		a, err := g.Step(ctx, step)
		switch {
		case err != nil:
			return appdb.Errorf(db, "%w", err)
		case a.GetExternal():
			return appdb.Errorf(db, "step %s is external, and a third party writes no receipts: give it a verifier of your own", step)
		case a.GetReceiver() != g.Service():
			return appdb.Errorf(db, "step %s is received by %s, so %s has no receipts of it", step, a.GetReceiver(), g.Service())
		}
	}
	if err := appdb.Migrate(ctx, db); err != nil {
		return err
	}
	for _, step := range steps {
		if err := rl.Verify(step, Verifier(rl, db)); err != nil {
			return appdb.Errorf(db, "%w", err)
		}
		g.KeepsReceipts(step, receiptsIn(db))
	}
	g.Every(cleanEvery, "cleaning up the receipts", func(ctx context.Context) error {
		_, err := Clean(ctx, rl, db)
		return err
	})
	return nil
}
