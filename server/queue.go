package server

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

// rank is how many quarters of the queue a job may fill. Under overload new
// work is refused first, and a running claim's reports last.
type rank int

const (
	rankOpening rank = 2
	rankBegun   rank = 3
	rankRunning rank = 4
)

// job is one request about one operation.
type job struct {
	key     store.Key
	item    *pb.BatchItem
	command ledger.Command
	// sweep means that there is no command: only deadlines are applied.
	sweep bool
	// lasting work is done even if its caller has gone.
	lasting bool
	rank    rank
	size    int
	call    *call

	// A job that has an error before it is queued is not queued. Afterwards
	// neither field may be read until the call is done.
	result *pb.BatchResult
	err    error
	// operation and agreement are those that the result speaks of.
	operation *pb.Operation
	agreement *pb.Agreement
}

// call is the jobs that one caller waits for.
type call struct {
	ctx     context.Context
	pending atomic.Int32
	done    chan struct{}
}

// line is the jobs that wait for one key. While a line is in the queue's map it
// is either listed as ready or held by one writer, never both.
type line struct {
	key  store.Key
	jobs []*job
	// doubted means that a guess has lost, so the record must be read.
	doubted bool
}

// queue hands jobs to writers, and each key to one writer at a time.
type queue struct {
	limits limits

	mu             sync.Mutex
	lines          map[store.Key]*line
	begun, opening []*line
	jobs, bytes    int
	cache          cache
	// writing counts the writers at work, up to writers.
	writing, writers int
	idle             sync.Cond
}

func newQueue(writers int, limits limits) *queue {
	q := &queue{limits: limits, lines: map[store.Key]*line{}, writers: writers}
	q.idle.L = &q.mu
	return q
}

// add queues the jobs that fit and refuses the others. If a writer's place is
// free, it reports that the caller now holds it.
func (q *queue) add(c *call, jobs []job) (refused int, writer bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	var added int32
	for i := range jobs {
		j := &jobs[i]
		if j.err != nil {
			continue
		}
		if q.jobs >= q.limits.queuedJobs/4*int(j.rank) || q.bytes+j.size > q.limits.queuedBytes/4*int(j.rank) {
			j.err = errQueueFull
			refused++
			continue
		}
		j.call = c
		added++
		q.jobs++
		q.bytes += j.size
		if l := q.lines[j.key]; l != nil {
			l.jobs = append(l.jobs, j)
			continue
		}
		l := &line{key: j.key, jobs: []*job{j}}
		q.lines[j.key] = l
		q.list(l)
	}
	if c.pending.Store(added); added == 0 {
		close(c.done)
		return refused, false
	}
	return refused, q.hire()
}

func (q *queue) length() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.jobs
}

func (q *queue) list(l *line) {
	if l.jobs[0].rank == rankOpening && !l.doubted {
		q.opening = append(q.opening, l)
	} else {
		q.begun = append(q.begun, l)
	}
}

// needs reports whether what is ready calls for a writer beside others. Two work
// at any load, so that one stalled commit stops nothing. Beyond that, a commit
// costs more than the wait that it saves, unless it is large.
func (q *queue) needs(others int) bool {
	ready := len(q.begun) + len(q.opening)
	return ready > 0 && (others < eagerWriters || ready > others*q.limits.linesPerWriter)
}

func (q *queue) hire() bool {
	if q.writing == q.writers || !q.needs(q.writing) {
		return false
	}
	q.writing++
	return true
}

// take gives a writer as much as one commit holds, operations already begun
// first. It reports whether it took another writer's place for what is left.
func (q *queue) take() (folds []fold, another bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	folds = make([]fold, 0, min(len(q.begun)+len(q.opening), maxPassJobs))
	var jobs, bytes int
	room := func() bool { return jobs < maxPassJobs && bytes < maxPassBytes }
	for _, ready := range []*[]*line{&q.begun, &q.opening} {
		taken := 0
		for ; taken < len(*ready) && room(); taken++ {
			l, n := (*ready)[taken], 0
			for ; n < len(l.jobs) && room(); n++ {
				jobs++
				bytes += l.jobs[n].size
			}
			folds = append(folds, fold{line: l, jobs: l.jobs[:n:n], before: q.cache.take(l.key), doubted: l.doubted})
			l.jobs, l.doubted = l.jobs[n:], false
		}
		*ready = slices.Delete(*ready, 0, taken)
	}
	return folds, q.hire()
}

// release answers the jobs of the folds, or returns them to the head of their
// line if they must be decided again, and frees the keys.
func (q *queue) release(folds []*fold) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, f := range folds {
		l := f.line
		if f.again {
			l.jobs, l.doubted = append(f.jobs, l.jobs...), true
		} else {
			q.cache.put(l.key, f.after, f.cacheSize)
			for _, j := range f.jobs {
				q.jobs--
				q.bytes -= j.size
				if j.call.pending.Add(-1) == 0 {
					close(j.call.done)
				}
			}
		}
		if len(l.jobs) == 0 {
			delete(q.lines, l.key)
		} else {
			q.list(l)
		}
	}
}

// rest gives up a writer's place, unless there is more to do.
func (q *queue) rest() bool {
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

// wait returns once every accepted job is answered.
func (q *queue) wait() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for q.writing > 0 {
		q.idle.Wait()
	}
}

// ageCache drops the records that nothing has used since the last call.
func (q *queue) ageCache() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.cache.age()
}

func (q *queue) dropCache() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.cache = cache{}
}
