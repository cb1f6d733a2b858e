package commit

import (
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

// maxCacheBytes bounds each of the cache's two generations.
const maxCacheBytes = 12 << 20

// cache holds unfinished operations as this server last wrote them, to save the
// read before their next write. Another server may have changed one since, so only
// a write that succeeds under its version confirms it.
type cache struct {
	young, old map[store.Key]*pb.Operation
	// bytes estimates all that was put in young, whether or not it is still there.
	bytes int
}

// take removes a record, so that a failed commit leaves none behind.
func (c *cache) take(key store.Key) ledger.Record {
	op, ok := c.young[key]
	if ok {
		delete(c.young, key)
	} else if op, ok = c.old[key]; ok {
		delete(c.old, key)
	}
	return ledger.Record{Operation: op}
}

// put keeps a record that is stored in so many bytes, if it is unfinished.
func (c *cache) put(key store.Key, r ledger.Record, size int) {
	state := r.Operation.GetState()
	if size == 0 || state != pb.State_STATE_PENDING && state != pb.State_STATE_PROCESSING {
		return
	}
	if c.bytes >= maxCacheBytes {
		c.age()
	}
	if c.young == nil {
		c.young = map[store.Key]*pb.Operation{}
	}
	c.young[key] = r.Operation
	c.bytes += 6 * size // a decoded record is about this much larger
}

func (c *cache) age() { *c = cache{old: c.young} }
