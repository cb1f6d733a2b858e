package guard

import (
	"context"
	"time"

	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol/backoff"
)

// Every runs a chore now and then again after each pause, which is at most
// period, until the Guard is closed. It logs the chore's errors.
func (g *Guard) Every(period time.Duration, name string, chore func(context.Context) error) {
	g.loops.Go(func() {
		for again := true; again; again = link.Sleep(g.life, backoff.Jitter(period)) {
			if err := chore(g.life); err != nil && g.life.Err() == nil {
				g.config.Logger.Warn(name+" failed, and will be tried again", "error", err)
			}
		}
	})
}
