package guard

import (
	"errors"
	"sync"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// findingOf names the refusals that a guard makes without asking the ledger.
var findingOf = map[pb.Reason]pb.FindingKind{
	pb.Reason_REASON_BAD_ID:        pb.FindingKind_FINDING_KIND_BAD_ID,
	pb.Reason_REASON_BAD_REQUEST:   pb.FindingKind_FINDING_KIND_BAD_REQUEST,
	pb.Reason_REASON_TOO_LARGE:     pb.FindingKind_FINDING_KIND_BAD_REQUEST,
	pb.Reason_REASON_NO_PERMIT:     pb.FindingKind_FINDING_KIND_NO_PERMIT,
	pb.Reason_REASON_PASSIVE_RETRY: pb.FindingKind_FINDING_KIND_PASSIVE_RETRY,
}

// WouldRefuse tells the ledger, in the background, of a request that goes ahead only
// because step a is observed. refusal is what enforcing would answer. If key is
// nil, the finding gets a record of its own.
func (g *Guard) WouldRefuse(a *pb.Agreement, key *pb.OperationKey, refusal error) {
	kind, known := findingOf[failure(nil, nameRefusal(refusal)).Reason]
	// A caller of a step with sender "*" is no party to it, nor may a hop attach.
	if !known || g.Service() != a.GetSender() && g.Service() != a.GetReceiver() {
		return
	}
	if errors.Is(refusal, protocol.ErrNoID) {
		kind = pb.FindingKind_FINDING_KIND_NO_ID
	}
	if key == nil {
		key = protocol.Generate(a.GetStep(), "").Key
	}
	req := &pb.AttachRequest{Key: key, Service: g.Service(), WouldRefuse: kind, Token: newToken()}
	g.deliver(&pb.BatchItem{Request: &pb.BatchItem_Attach{Attach: req}}, claimWait)
}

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
func (s *stopwatch) start(key *pb.OperationKey, sent time.Time) (stop func() time.Duration) {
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
	return func() time.Duration {
		s.mu.Lock()
		defer s.mu.Unlock()
		if r.count--; r.count == 0 {
			delete(s.running, hash)
		}
		if r.overlapped {
			began = sent
		}
		return time.Since(began)
	}
}
