package postgres

import (
	"sync/atomic"
	"time"
)

// clock carries the database's time forward on the local monotonic clock.
type clock struct {
	local  func() time.Time
	anchor atomic.Pointer[anchor]
}

// anchor is one instant on both clocks.
type anchor struct {
	database, local time.Time
}

func (a *anchor) at(local time.Time) time.Time { return a.database.Add(local.Sub(a.local)) }

func (c *clock) now() time.Time {
	return c.anchor.Load().at(c.local()).UTC().Truncate(time.Microsecond)
}

// observe takes a reading that the database made between asked and now. The
// clock moves only as far as the reading proves it wrong, so a slow answer
// never sets it back.
func (c *clock) observe(reading, asked time.Time) {
	next := &anchor{database: reading, local: c.local()}
	if last := c.anchor.Load(); last != nil {
		latest := reading.Add(next.local.Sub(asked))
		switch believed := last.at(next.local); {
		case believed.After(latest):
			next.database = latest
		case believed.After(reading):
			next.database = believed
		}
	}
	c.anchor.Store(next)
}
