package guard

import (
	"sync"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// stopwatch times observed work, whose report comes too late to show when it ended.
// The ledger adds that time to the claim's.
type stopwatch struct {
	mu      sync.Mutex
	running map[[16]byte]*runs
}

// runs are those of one operation that are under way in this process.
type runs struct {
	count      int
	overlapped bool
}

// start begins a run whose Claim was sent at the given time. The ledger granted it
// somewhere between then and now. Counting from now can never fake an overlap,
// and counting from then can never hide one that was seen here.
func (s *stopwatch) start(key *pb.OperationKey, sent time.Time) (stop func() *durationpb.Duration) {
	hash, began := ident.Hash(key), time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	r := s.running[hash]
	if r == nil {
		r = &runs{}
		s.running[hash] = r
	}
	r.count++
	r.overlapped = r.count > 1
	return func() *durationpb.Duration {
		s.mu.Lock()
		defer s.mu.Unlock()
		if r.count--; r.count == 0 {
			delete(s.running, hash)
		}
		if r.overlapped {
			began = sent
		}
		return durationpb.New(time.Since(began))
	}
}
