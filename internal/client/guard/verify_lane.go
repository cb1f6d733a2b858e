package guard

import (
	"context"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol/backoff"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

const (
	// laneWidth is how many turns a lane takes at once.
	laneWidth = 8
	lanePage  = 100
	// maxUnreturned bounds a lane's looks that have not returned, hung ones included.
	maxUnreturned = 1024
	searchPause   = time.Second
	// lanePatience is how long an urgent lane lets a look hold its place, or works from one search.
	lanePatience = time.Second
)

// lane takes a verifier's turns of one urgency. Lanes share no limit, so
// neither a backlog nor its slow looks hold up a fresh operation.
//
// The lane of URGENCY_ANY takes every turn, the longest due first. The urgent
// lanes take the latest first, and only search while that one is behind.
type lane struct {
	urgency            pb.Urgency
	places, unreturned *semaphore.Weighted
	// wake ends the pause between searches.
	wake chan struct{}
}

func newLane(urgency pb.Urgency) *lane {
	return &lane{urgency, semaphore.NewWeighted(laneWidth), semaphore.NewWeighted(maxUnreturned), make(chan struct{}, 1)}
}

func (l *lane) urgent() bool { return l.urgency != pb.Urgency_URGENCY_ANY }

// serve runs a lane until the Guard is closed. The ledger keeps each
// operation's backoff, so that survives a restart and holds across replicas.
func (v *verifier) serve(l *lane) {
	for search := !l.urgent(); v.life.Err() == nil; {
		if search && !v.search(l) {
			continue
		}
		select {
		case <-time.After(backoff.Jitter(searchPause)):
			search = !l.urgent() || v.behind.Load()
		case <-l.wake:
			search = true
		case <-v.life.Done():
		}
	}
}

// search starts the lane's turns that have come. It returns false if it left
// some, because more urgent ones may have come since.
func (v *verifier) search(l *lane) (finished bool) {
	page := v.listTurns(l, "")
	began := time.Now()
	if !l.urgent() && (len(page.GetOperations()) > 0 || page.GetNextPageToken() != "") {
		v.behind.Store(true)
		defer v.behind.Store(false)
	}
	for {
		for _, op := range page.GetOperations() {
			if l.places.Acquire(v.life, 1) != nil || l.unreturned.Acquire(v.life, 1) != nil {
				return false
			}
			v.start(l, op.GetKey())
			if l.urgent() && time.Since(began) >= lanePatience {
				return false
			}
		}
		if page.GetNextPageToken() == "" {
			return true
		}
		page = v.listTurns(l, page.GetNextPageToken())
	}
}

// listTurns returns nil if the ledger gives no page.
func (v *verifier) listTurns(l *lane, token string) *pb.ListOperationsResponse {
	ctx, cancel := context.WithTimeout(v.life, claimWait)
	defer cancel()
	page, err := v.link.Ledger.ListOperations(ctx, &pb.ListOperationsRequest{
		Service: v.Service(), Step: v.step, Inspectable: true, Urgency: l.urgency, PageSize: lanePage, PageToken: token,
	})
	if err != nil && !link.Transient(err) && v.life.Err() == nil {
		v.config.Logger.Error("the verifier cannot list its operations", "step", v.step, "error", err)
	}
	return page
}

// start takes a turn in the background, and gives back what its caller has acquired of the lane.
func (v *verifier) start(l *lane, key *pb.OperationKey) {
	leave, hash := sync.OnceFunc(func() { l.places.Release(1) }), ident.Hash(key)
	if _, examined := v.examined.LoadOrStore(hash, nil); examined {
		// A hung look is not joined by more.
		l.unreturned.Release(1)
		leave()
		return
	}
	v.loops.Go(func() {
		defer leave()
		if l.urgent() {
			defer time.AfterFunc(lanePatience, leave).Stop()
		}
		err := v.verify(key, func() {
			v.examined.Delete(hash)
			l.unreturned.Release(1)
		})
		if err != nil && v.life.Err() == nil {
			v.config.Logger.Warn("the verifier settled nothing", "step", v.step, "id", key.GetId(), "error", err)
		}
	})
}
