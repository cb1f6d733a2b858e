package schema

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/retryledger/retryledger/internal/server/store"
)

func TestUpgradeAppliesOnlyWhatIsMissing(t *testing.T) {
	release := Release{{Version: 1}, {Version: 2}, {Version: 3}}
	for _, c := range []struct {
		database State
		applied  []int
		change   Change
		err      error
	}{
		{State{}, []int{1, 2, 3}, Change{Before: 0, After: 3}, nil},
		{State{Version: 2, Oldest: 1}, []int{3}, Change{Before: 2, After: 3}, nil},
		{State{Version: 3, Oldest: 3}, nil, Change{Before: 3, After: 3}, nil},
		{State{Version: 5, Oldest: 3}, nil, Change{Before: 5, After: 5}, nil},
		{State{Version: 5, Oldest: 4}, nil, Change{}, store.ErrNewerSchema},
	} {
		var applied []int
		change, err := release.Upgrade(c.database, func(m Migration) error {
			applied = append(applied, m.Version)
			return nil
		})
		if !slices.Equal(applied, c.applied) || change != c.change || !errors.Is(err, c.err) {
			t.Errorf("from %+v: applied %v, %+v, %v; want %v, %+v, %v", c.database, applied, change, err, c.applied, c.change, c.err)
		}
	}
}

func TestMisnumberedOrUnmarkedMigrationIsRefused(t *testing.T) {
	for _, c := range []struct{ name, text, want string }{
		{"0002_gap.sql", "-- oldest schema: 1", "must start with 0001_"},
		{"0001_bare.sql", "CREATE TABLE t ();", "first line"},
		{"0001_ahead.sql", "-- oldest schema: 2", "first line"},
	} {
		_, err := Load(fstest.MapFS{"engine/" + c.name: {Data: []byte(c.text)}}, "engine")
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s: %v, want %q", c.name, err, c.want)
		}
	}
}
