package watch

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestWaitThatEndsLeavesNoWatchBehind(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWatcher(1, func(_ context.Context, keys []string) []sighting[string] { return []sighting[string]{{value: keys[0]}} })
		go w.run(t.Context(), time.Hour)
		for key, want := range map[string]error{"found": nil, "refused": errWaitersFull} {
			err := w.await(t.Context(), t.Context(), key, func(seen string, _ bool) (bool, error) { return seen == key, want })
			if !errors.Is(err, want) || len(w.watches) > 0 {
				t.Errorf("%s: got %v and %d watches, want %v and none", key, err, len(w.watches), want)
			}
		}
		time.Sleep(readPause) // so that run is idle when the test ends
	})
}
