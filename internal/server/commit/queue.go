package commit

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

// eagerWriters commit whatever is ready, however little.
const eagerWriters = 2

// largeBytes is the size from which a write queues apart from the others.
const largeBytes = 64 << 10

// ErrQueueFull is the error of a job that was shed.
var ErrQueueFull = fault.Overloaded("requests")

// priority orders load shedding: new work is refused first, and a running claim's reports last.
type priority int

const (
	priorityOpening priority = iota - 1
	priorityBegun
	priorityRunning
)

// share is how much of a bound jobs of this priority may fill: a half, three quarters, or all.
func (p priority) share(bound int) int { return bound / 4 * (3 + int(p)) }

// Job is one request about one operation. One that has only a Key applies that operation's deadlines.
type Job struct {
	Key     store.Key
	Command ledger.Command
	// A job that has an error before it is run is not queued. Afterwards neither
	// field may be read unless Run has returned nil.
	Result *pb.BatchResult
	Err    error

	item           *pb.BatchItem
	outlivesCaller bool
	// counted means that the step's retry_ratio has granted or denied the job a retry.
	counted  bool
	priority priority
	size     int
	// unread is the length of the result that the answer lacks.
	unread int
	call   *call
	// operation and agreement are those that the result speaks of.
	operation *pb.Operation
	agreement *pb.Agreement
}

// sweeps reports a job that has no request, and only applies its operation's deadlines.
func (j *Job) sweeps() bool { return j.item == nil }

// call is the jobs that one caller waits for.
type call struct {
	ctx     context.Context
	pending atomic.Int32
	done    chan struct{}
}

// keyQueue is the jobs that wait for one key. While it is in the queue's map it
// is either listed as ready or held by one writer, never both.
type keyQueue struct {
	key  store.Key
	jobs []*Job
	// mustRead means that a write has lost to another, so the record must be read.
	mustRead bool
	// unread is the length of the record's result, if that is known to be large.
	unread int
}

// large reports whether the key's next write moves enough bytes to hold up others.
func (k *keyQueue) large() bool { return k.unread+k.jobs[0].size > largeBytes }

// queue hands jobs to writers, and each key to one writer at a time.
type queue struct {
	limits limits.Set

	mu                    sync.Mutex
	keys                  map[store.Key]*keyQueue
	large, begun, opening []*keyQueue
	jobs, bytes           int
	cache                 cache
	// writing counts the writers at work, up to writers.
	writing, writers int
	idle             sync.Cond
}

func newQueue(writers int, set limits.Set) *queue {
	q := &queue{limits: set, keys: map[store.Key]*keyQueue{}, writers: writers}
	q.idle.L = &q.mu
	return q
}

// add queues the jobs that fit and refuses the others. If a writer's place is
// free, it reports that the caller now holds it.
func (q *queue) add(c *call, jobs []Job) (refused int, writer bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	var added int32
	for i := range jobs {
		j := &jobs[i]
		if j.Err != nil {
			continue
		}
		if q.jobs >= j.priority.share(q.limits.QueuedJobs) || q.bytes+j.size > j.priority.share(q.limits.QueuedBytes) {
			j.Err = ErrQueueFull
			refused++
			continue
		}
		j.call = c
		added++
		q.jobs++
		q.bytes += j.size
		if k := q.keys[j.Key]; k != nil {
			k.jobs = append(k.jobs, j)
			continue
		}
		k := &keyQueue{key: j.Key, jobs: []*Job{j}}
		q.keys[j.Key] = k
		q.list(k)
	}
	if c.pending.Store(added); added == 0 {
		close(c.done)
		return refused, false
	}
	return refused, q.startWriter()
}

// Len is how many jobs are accepted and not yet answered.
func (q *queue) Len() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.jobs
}

func (q *queue) list(k *keyQueue) {
	switch {
	case k.large():
		q.large = append(q.large, k)
	case k.jobs[0].priority == priorityOpening && !k.mustRead:
		q.opening = append(q.opening, k)
	default:
		q.begun = append(q.begun, k)
	}
}

// needs reports whether what is ready calls for a writer beside others. Two work
// at any load, so that one stalled commit stops nothing. Beyond that, a commit
// costs more than the wait that it saves, unless it is large.
func (q *queue) needs(others int) bool {
	ready := len(q.begun) + len(q.opening)
	return ready+len(q.large) > 0 && others < eagerWriters || ready > others*q.limits.KeysPerWriter
}

func (q *queue) startWriter() bool {
	if q.writing == q.writers || !q.needs(q.writing) {
		return false
	}
	q.writing++
	return true
}

// take appends as much as one commit holds, operations already begun
// first. A few large ones join each commit, so neither size waits for the other.
// It reports whether it took another writer's place for what is left.
func (q *queue) take(updates []update) (_ []update, another bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	var jobs, bytes int
	room := func() bool { return jobs < limits.CommitJobs && bytes < limits.CommitBytes }
	for _, ready := range []*[]*keyQueue{&q.large, &q.begun, &q.opening} {
		if ready == &q.begun {
			bytes = 0 // small writes have room of their own
		}
		taken := 0
		for ; taken < len(*ready) && room(); taken++ {
			k, n := (*ready)[taken], 0
			for ; n < len(k.jobs) && room(); n++ {
				jobs++
				bytes += k.jobs[n].size
			}
			bytes += k.unread
			updates = append(updates, update{waiting: k, jobs: k.jobs[:n:n], before: q.cache.take(k.key), mustRead: k.mustRead})
			k.jobs, k.mustRead = k.jobs[n:], false
		}
		*ready = slices.Delete(*ready, 0, taken)
	}
	return updates, q.startWriter()
}

// release answers the jobs of the updates, or returns them to the head of their
// key's queue if they must be decided again, and frees the keys.
func (q *queue) release(updates []*update) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, u := range updates {
		k := u.waiting
		if k.unread = u.unread; len(u.later) > 0 {
			k.jobs, k.mustRead = append(u.later, k.jobs...), true
		}
		if u.again {
			k.jobs, k.mustRead = append(u.jobs, k.jobs...), true
		} else {
			q.cache.put(k.key, u.after, u.cacheSize)
			for _, j := range u.jobs {
				q.jobs--
				q.bytes -= j.size
				if j.call.pending.Add(-1) == 0 {
					close(j.call.done)
				}
			}
		}
		if len(k.jobs) == 0 {
			delete(q.keys, k.key)
		} else {
			q.list(k)
		}
	}
}

// stopWriter gives up a writer's place, unless there is more to do.
func (q *queue) stopWriter() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.needs(q.writing - 1) {
		return false
	}
	if q.writing--; q.writing == 0 {
		q.idle.Broadcast()
	}
	return true
}

// Wait returns once every accepted job is answered.
func (q *queue) Wait() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.writing > 0 {
		q.idle.Wait()
	}
}

// AgeCache drops the records that nothing has used since the last call.
func (q *queue) AgeCache() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.cache.age()
}

func (q *queue) dropCache() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.cache = cache{}
}
