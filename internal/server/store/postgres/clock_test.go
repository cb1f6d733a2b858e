package postgres

import (
	"testing"
	"time"

	"github.com/retryledger/retryledger/internal/testkit/pgtest"
	"github.com/retryledger/retryledger/internal/testkit/storetest"
)

func TestServerTenMinutesFastTellsTheDatabasesTime(t *testing.T) {
	t.Parallel()
	skew := 10 * time.Minute
	s, err := Open(t.Context(), pgtest.DSN(t), Options{LocalNow: func() time.Time { return time.Now().Add(skew) }})
	must(t, err)
	defer s.Close()
	agrees := func() {
		t.Helper()
		var database time.Time
		must(t, s.pool.QueryRow(t.Context(), "SELECT clock_timestamp()").Scan(&database))
		if apart := s.Now().Sub(database); apart.Abs() > time.Minute {
			t.Errorf("Now is %v from the database's time", apart)
		}
	}
	agrees()
	// Ping also corrects a local clock that jumps, as after a suspend.
	for _, skew = range []time.Duration{time.Hour, -time.Hour} {
		must(t, s.Ping(t.Context()))
		agrees()
	}
}

func TestClockMovesOnlyAsFarAsAReadingProves(t *testing.T) {
	t.Parallel()
	const skew = 600
	local := 0
	c := clock{local: func() time.Time { return storetest.At(local + skew) }}
	for _, step := range []struct {
		name                          string
		asked, reading, answered, now int
	}{
		{"first reading", 0, 0, 0, 0},
		{"slow answer", 10, 11, 19, 19},
		{"database is ahead", 20, 30, 21, 30},
		{"database is behind", 30, 20, 31, 21},
	} {
		local = step.answered
		c.observe(storetest.At(step.reading), storetest.At(step.asked+skew))
		local += 2
		if got, want := c.now(), storetest.At(step.now+2); !got.Equal(want) {
			t.Errorf("%s: two seconds later it is %v, want %v", step.name, got, want)
		}
	}
}
