package catalog

import (
	"crypto/sha256"
	"maps"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// Snapshot is every revision of every step, at one position of the journal. It never changes.
type Snapshot struct {
	// Log is in the journal's order, so its length is the position.
	Log []*pb.Agreement
	// Histories holds a digest of the log up to each position, from 0.
	Histories [][sha256.Size]byte
	// Steps holds each step's revisions, oldest first.
	Steps map[string][]*pb.Agreement
	// Outdated is closed once there is a later snapshot.
	Outdated chan struct{}
	// readAt is when this server read it, which is after its last revision was stored.
	readAt time.Time
}

func newSnapshot() *Snapshot {
	return &Snapshot{Histories: make([][sha256.Size]byte, 1), Steps: map[string][]*pb.Agreement{}, Outdated: make(chan struct{})}
}

// Current is a step's latest revision, or nil.
func (s *Snapshot) Current(step string) *pb.Agreement {
	return s.Revision(step, uint32(len(s.Steps[step])))
}

// Revision is one of a step's revisions, or nil.
func (s *Snapshot) Revision(step string, revision uint32) *pb.Agreement {
	if revisions := s.Steps[step]; revision > 0 && revision <= uint32(len(revisions)) {
		return revisions[revision-1]
	}
	return nil
}

// All is the current revision of every step, by name.
func (s *Snapshot) All() []*pb.Agreement {
	all := make([]*pb.Agreement, 0, len(s.Steps))
	for _, step := range slices.Sorted(maps.Keys(s.Steps)) {
		all = append(all, s.Current(step))
	}
	return all
}

// Require refuses a step that is not registered.
func (s *Snapshot) Require(step string) error {
	if len(s.Steps[step]) > 0 {
		return nil
	}
	return rpcerr.New(pb.Reason_REASON_UNKNOWN_STEP, "step %s is not registered: `retryledger steps` lists those that are, and `retryledger apply` adds one", step)
}
