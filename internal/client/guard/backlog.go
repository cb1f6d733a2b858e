package guard

import (
	"context"
	"sync"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

const (
	// maxBacklog bounds the bytes of the reports that wait for the ledger.
	maxBacklog = 64 << 20
	// reportOverhead is about what a report takes in memory beyond its encoded size.
	reportOverhead = 512
)

// worth is what is lost with a report. A full backlog sheds the least first.
type worth int

const (
	// A note is a line in the log of an observed step.
	worthNote worth = iota
	// A release frees a claim whose request went unanswered. In an outage most such claims were never granted.
	worthRelease
	// A result is an outcome that still has its body, and sheds only that. A repeat is then told that there is none.
	worthResult
	// An outcome's loss leaves work that ran uncertain.
	worthOutcome
	worths
)

func (w worth) String() string { return [...]string{"note", "release", "result", "outcome"}[w] }

// report is a request that nobody has to wait for, and that is safe to deliver however late.
type report struct {
	item  *pb.BatchItem
	worth worth
	// delivered, if set, is given the ledger's answer. It must not block.
	delivered func(*pb.Answer)
	size      int
}

// backlog holds reports until they are delivered, in one queue for each worth.
type backlog struct {
	limit int
	// shed is told of each loss, and resized of each change in the bytes held.
	shed    func(report)
	resized func(by int)
	// added has a value when a report has come since the last take.
	added chan struct{}

	mu     sync.Mutex
	queues [worths][]report
	// bytes and count include the reports that are taken and not yet done.
	bytes, count int
	// drained is closed when count falls to 0.
	drained chan struct{}
}

func newBacklog(limit int, shed func(report), resized func(by int)) *backlog {
	return &backlog{limit: limit, shed: shed, resized: resized, added: make(chan struct{}, 1)}
}

func (b *backlog) add(r report) {
	b.mu.Lock()
	b.push(r)
	var lost []report
	for b.bytes > b.limit {
		least, ok := b.popLeast()
		if !ok {
			break
		}
		if least.worth == worthResult {
			b.push(withoutResult(least))
		}
		b.release(least)
		lost = append(lost, least)
	}
	b.mu.Unlock()
	for _, r := range lost {
		b.shed(r)
	}
	select {
	case b.added <- struct{}{}:
	default:
	}
}

func (b *backlog) push(r report) {
	if b.count++; b.count == 1 {
		b.drained = make(chan struct{})
	}
	r.size = proto.Size(r.item) + reportOverhead
	b.bytes += r.size
	b.resized(r.size)
	b.queues[r.worth] = append(b.queues[r.worth], r)
}

func (b *backlog) release(r report) {
	b.bytes -= r.size
	b.resized(-r.size)
	if b.count--; b.count == 0 {
		close(b.drained)
	}
}

// popLeast takes the newest report of the least worth. The oldest are from when the
// outage began, so theirs are the claims that the ledger is likeliest to have granted.
func (b *backlog) popLeast() (report, bool) {
	for w, queue := range b.queues {
		if last := len(queue) - 1; last >= 0 {
			r := queue[last]
			queue[last], b.queues[w] = report{}, queue[:last]
			return r, true
		}
	}
	return report{}, false
}

// withoutResult copies the request, as the original may still be on its way.
func withoutResult(r report) report {
	req := proto.CloneOf(r.item.GetComplete())
	req.Result = nil
	r.item, r.worth = completeItem(req), worthOutcome
	return r
}

// take returns up to n reports of each worth, so that none can hold up another. Each must be
// given to done or putBack. Until then it cannot be shed, so only a part of the limit is taken.
func (b *backlog) take(n int) []report {
	b.mu.Lock()
	defer b.mu.Unlock()
	var taken []report
	for w, queue := range b.queues {
		end := 0
		for size := 0; end < min(n, len(queue)) && size <= b.limit/8; end++ {
			size += queue[end].size
		}
		taken, b.queues[w] = append(taken, queue[:end]...), queue[end:]
		clear(queue[:end])
	}
	return taken
}

func (b *backlog) done(r report) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.release(r)
}

// putBack queues a report behind the others, in case it is the only one that the ledger cannot take.
func (b *backlog) putBack(r report) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.queues[r.worth] = append(b.queues[r.worth], r)
}

// drain waits until every report is done, or ctx ends.
func (b *backlog) drain(ctx context.Context) {
	b.mu.Lock()
	drained, empty := b.drained, b.count == 0
	b.mu.Unlock()
	if empty {
		return
	}
	select {
	case <-drained:
	case <-ctx.Done():
	}
}
