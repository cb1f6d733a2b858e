package watch

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/retryledger/retryledger/internal/server/limits"
)

// readPause is the least time between a watcher's reads. However many callers
// arrive or wake meanwhile, they share the next one.
const readPause = 5 * time.Millisecond

// watcher reads for everybody who waits, so that its queries grow with time and
// not with their number.
type watcher[K comparable, V any] struct {
	// read returns what the first keys hold: at least one of them.
	read func(context.Context, []K) []sighting[V]
	// versions tells more cheaply which keys changed. If it is nil, each poll reads every key.
	versions func(context.Context, []K) (map[K]int64, error)
	maxKeys  int

	mu      sync.Mutex
	watches map[K]*watch[V]
	stale   map[K]*watch[V]
	kick    chan struct{}
}

// sighting is what one read found under a key.
type sighting[V any] struct {
	value   V
	version int64
	err     error
}

// reading is one read of a key. Its other fields are set before done is closed.
type reading[V any] struct {
	sighting[V]
	next *reading[V]
	done chan struct{}
}

func newReading[V any]() *reading[V] { return &reading[V]{done: make(chan struct{})} }

type watch[V any] struct {
	waiters int
	// version is the last one read. Only the watcher's goroutine uses it.
	version int64
	// next has not begun, so it will see all that is committed by now.
	next *reading[V]
}

func newWatcher[K comparable, V any](maxKeys int, read func(context.Context, []K) []sighting[V]) *watcher[K, V] {
	return &watcher[K, V]{read: read, maxKeys: maxKeys, watches: map[K]*watch[V]{}, stale: map[K]*watch[V]{}, kick: make(chan struct{}, 1)}
}

// await calls see with what the key holds, now and after each change, until see
// returns true. When the context enough ends, it reads and calls see one last time.
func (w *watcher[K, V]) await(ctx, enough context.Context, key K, see func(value V, last bool) (bool, error)) error {
	if !w.join(key) {
		return errWaitersFull
	}
	defer w.leave(key)
	r, over := w.reread(key), enough.Done()
	for {
		select {
		case <-r.done:
			if r.err != nil {
				return r.err
			}
			if satisfied, err := see(r.value, over == nil); satisfied || err != nil || over == nil {
				return err
			}
			r = r.next
		case <-over:
			r, over = w.reread(key), nil
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (w *watcher[K, V]) join(key K) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.watches[key] == nil {
		if len(w.watches) == w.maxKeys {
			return false
		}
		w.watches[key] = &watch[V]{next: newReading[V]()}
	}
	w.watches[key].waiters++
	return true
}

func (w *watcher[K, V]) leave(key K) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.watches[key].waiters--; w.watches[key].waiters == 0 {
		delete(w.watches, key)
		delete(w.stale, key)
	}
	if len(w.watches) == 0 {
		w.watches = map[K]*watch[V]{} // a map never shrinks
	}
}

// reread has a key read again and returns that read, or nil if nobody waits for the key.
func (w *watcher[K, V]) reread(key K) *reading[V] {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.markStale(key)
}

func (w *watcher[K, V]) rereadWhere(match func(K) bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for key := range w.watches {
		if match(key) {
			w.markStale(key)
		}
	}
}

func (w *watcher[K, V]) markStale(key K) *reading[V] {
	watch := w.watches[key]
	if watch == nil {
		return nil
	}
	w.stale[key] = watch
	select {
	case w.kick <- struct{}{}:
	default:
	}
	return watch.next
}

// run serves the waiters until ctx ends.
func (w *watcher[K, V]) run(ctx context.Context, pollEvery time.Duration) {
	poll := time.NewTicker(pollEvery)
	defer poll.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-poll.C:
			w.poll(ctx)
		case <-w.kick:
			w.readStale(ctx)
			time.Sleep(readPause)
		}
	}
}

// poll looks for other servers' commits.
func (w *watcher[K, V]) poll(ctx context.Context) {
	w.mu.Lock()
	watches := maps.Clone(w.watches)
	w.mu.Unlock()
	if len(watches) == 0 {
		return
	}
	var versions map[K]int64
	if w.versions != nil {
		ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
		defer cancel()
		// After a failure every key looks changed, and the read reports it.
		versions, _ = w.versions(ctx, slices.Collect(maps.Keys(watches)))
	}
	for key, watch := range watches {
		if version, ok := versions[key]; !ok || version != watch.version {
			w.reread(key)
		}
	}
}

func (w *watcher[K, V]) readStale(ctx context.Context) {
	w.mu.Lock()
	stale := w.stale
	w.stale = map[K]*watch[V]{}
	keys, readings := make([]K, 0, len(stale)), make([]*reading[V], 0, len(stale))
	for key, watch := range stale {
		keys, readings = append(keys, key), append(readings, watch.next)
		watch.next.next = newReading[V]()
		watch.next = watch.next.next
	}
	w.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	for i := 0; i < len(keys); {
		for _, seen := range w.read(ctx, keys[i:]) {
			stale[keys[i]].version, readings[i].sighting = seen.version, seen
			close(readings[i].done)
			readings[i] = nil
			i++
		}
	}
}
