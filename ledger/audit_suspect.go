package ledger

import (
	"cmp"
	"container/heap"
	"encoding/binary"
	"slices"
	"strings"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// A suspect is an operation that started while a twin was unanswered. The audit goes through
// the starts in the order of time. It may have to remember a million unanswered operations,
// so it keeps 24 bytes of each and no ID, and has the few that it lists read again.

const (
	maxSuspects = 100
	// maxBases is for each step. Callers choose the keys' names, so they could be countless.
	maxBases = 16
)

// start is an operation as it starts one of its spans.
type start struct {
	footprint
	at   int64
	step *stepTally
	// hashes are shortened. Later twins find it by the first.
	hashes []uint64
	// bases says, for each hash, how it was made. It is empty if a twin may have other hashes.
	bases []string
	// listed means that the ledger took it for a duplicate, so that it is a suspect already.
	listed bool
}

// suspectSearch is the state of the search over all steps.
type suspectSearch struct {
	unanswered footprints
	// later holds the starts that come after the operations read so far.
	later   startHeap
	unnamed []unnamedSuspect
}

type unnamedSuspect struct {
	suspect        *pb.AuditSuspect
	step           string
	hash           uint64
	later, earlier footprint
}

// Lookback is the time from which operations should be added, so that the period's
// suspects can be matched with earlier ones whose replies were lost.
func (au *Audit) Lookback() time.Time {
	var longest time.Duration
	for _, step := range au.steps {
		for _, revision := range step.revisions {
			a := revision.agreement
			longest = max(longest, capped(a.GetKeepResult())+a.GetBudget().AsDuration()+a.GetRunTimeout().AsDuration())
		}
	}
	return au.from.Add(-longest).Truncate(tick)
}

// startsOf lists op's starts, oldest first.
func startsOf(op *pb.Operation, a *pb.Agreement) []start {
	likenesses, exact := likenessesOf(op, a)
	s := start{listed: op.DuplicateOf != "" && !protocol.Observed(a)}
	s.began = op.GetCreatedAt().AsTime().UnixMicro()
	for i, hash := range requestHashes(op.Key, likenesses) {
		if s.hashes = append(s.hashes, binary.BigEndian.Uint64(hash[:])); exact {
			s.bases = append(s.bases, basis(a, likenesses[i]))
		}
	}
	var starts []start
	for _, span := range unansweredSpans(op, a) {
		s.at, s.until = span.from.UnixMicro(), span.until.UnixMicro()
		starts = append(starts, s)
	}
	return starts
}

// basis is all that a likeness depends on beside the request. Only those with one basis can be compared.
func basis(a *pb.Agreement, l *pb.Likeness) string {
	return strings.Join(slices.Concat([]string{l.KeyId, protocol.Opener(a), a.GetIdField()}, a.GetIgnoreFields(), a.GetMatchHeaders()), " ")
}

// addStarts queues op's starts, and goes through all that came before op began.
func (au *Audit) addStarts(step *stepTally, op *pb.Operation, a *pb.Agreement) {
	began := op.GetCreatedAt().AsTime()
	if op.DuplicateOf != "" && !protocol.Observed(a) && !began.Before(au.from) {
		step.countSuspect(&pb.AuditSuspect{Key: op.Key, Earlier: protocol.TwinKey(op), Refused: findClaim(op, protocol.InDoubt) == nil})
	}
	for _, s := range startsOf(op, a) {
		s.step = step
		heap.Push(&au.search.later, s)
	}
	au.searchBefore(began)
}

func (au *Audit) searchBefore(t time.Time) {
	for search := &au.search; len(search.later) > 0 && search.later[0].at < t.UnixMicro(); {
		s := heap.Pop(&search.later).(start)
		if !s.listed && s.began >= au.from.UnixMicro() {
			search.check(s)
		}
		search.remember(s)
	}
}

// check counts a start that is a suspect, or that may be one for all the audit can tell.
func (search *suspectSearch) check(s start) {
	for _, hash := range s.hashes {
		if earlier := search.unanswered.get(hash); earlier.until > s.at {
			if suspect := new(pb.AuditSuspect); s.step.countSuspect(suspect) {
				search.unnamed = append(search.unnamed, unnamedSuspect{suspect, s.step.revisions[0].agreement.GetStep(), hash, s.footprint, earlier})
			}
			return
		}
	}
	for basis, until := range s.step.unansweredBases {
		if until > s.at && !slices.Contains(s.bases, basis) {
			s.step.suspects.Uncompared++
			return
		}
	}
}

func (search *suspectSearch) remember(s start) {
	if len(s.hashes) > 0 {
		search.unanswered.put(s.hashes[0], s.footprint, s.at)
	}
	bases, basis := s.step.unansweredBases, "" // No start has the empty basis.
	if len(s.bases) > 0 && (len(bases) < maxBases || bases[s.bases[0]] > 0) {
		basis = s.bases[0]
	}
	bases[basis] = max(bases[basis], s.until)
}

// countSuspect reports whether there was room to list it too.
func (s *stepTally) countSuspect(suspect *pb.AuditSuspect) bool {
	if s.suspects.Count++; s.suspects.Count > maxSuspects {
		return false
	}
	s.suspects.Listed = append(s.suspects.Listed, suspect)
	return true
}

// NameSuspects gives the listed suspects their IDs. Call it after the last operation
// is added. read returns a step's operations that began at exactly that time.
func (au *Audit) NameSuspects(read func(step string, began time.Time) ([]*pb.Operation, error)) error {
	au.searchBefore(stillUnanswered)
	for _, u := range au.search.unnamed {
		find := func(t footprint, other *pb.OperationKey) (key *pb.OperationKey, err error) {
			ops, err := read(u.step, time.UnixMicro(t.began))
			for _, op := range ops {
				revision := au.revision(u.step, op.GetRevision())
				if revision == nil || op.GetKey().GetId() == other.GetId() {
					continue
				}
				// Twins may have begun together. The span tells them apart, unless the record has changed since.
				for _, s := range startsOf(op, revision.agreement) {
					if slices.Contains(s.hashes, u.hash) && (key == nil || s.footprint == t && !au.search.names(op.Key, other)) {
						key = op.Key
					}
				}
			}
			return key, err
		}
		var err error
		if u.suspect.Earlier, err = find(u.earlier, nil); err != nil {
			return err
		}
		if u.suspect.Key, err = find(u.later, u.suspect.Earlier); err != nil {
			return err
		}
	}
	return nil
}

// names reports whether a pair has been listed.
func (search *suspectSearch) names(key, earlier *pb.OperationKey) bool {
	return slices.ContainsFunc(search.unnamed, func(u unnamedSuspect) bool {
		return ident.SameKey(u.suspect.Key, key) && ident.SameKey(u.suspect.Earlier, earlier)
	})
}

// startHeap is a [heap.Interface] with the earliest start on top. Of those at one time, it is the first to be answered.
type startHeap []start

func (h *startHeap) Len() int { return len(*h) }
func (h *startHeap) Less(i, j int) bool {
	return cmp.Or(cmp.Compare((*h)[i].at, (*h)[j].at), cmp.Compare((*h)[i].until, (*h)[j].until)) < 0
}
func (h *startHeap) Swap(i, j int) { (*h)[i], (*h)[j] = (*h)[j], (*h)[i] }
func (h *startHeap) Push(s any)    { *h = append(*h, s.(start)) }

func (h *startHeap) Pop() any {
	top := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return top
}
