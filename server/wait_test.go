package server

import (
	"fmt"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/limits"
)

func (n *node) waitLater(key *pb.OperationKey, version int64) func() (*pb.StatusResponse, error) {
	return later(func() (*pb.StatusResponse, error) {
		return n.Status(n.t.Context(), &pb.StatusRequest{Key: key, KnownVersion: version, Wait: durationpb.New(limits.Wait), WithResult: true})
	})
}

// waitFor starts a wait for the operation's next version, and returns once the server has looked.
func (n *node) waitFor(key *pb.OperationKey) func() (*pb.StatusResponse, error) {
	version := n.operation(key).GetVersion()
	loads := n.db.loads.Load()
	wait := n.waitLater(key, version)
	eventually(n.t, "the wait has begun", func() bool { return n.db.loads.Load() > loads })
	return wait
}

// promptly fails a wait that only its own time limit ended.
func promptly[T any](t *testing.T, wait func() (T, error)) T {
	t.Helper()
	began := time.Now()
	value := must(wait())(t)
	if time.Since(began) > limits.Wait*2/3 {
		t.Fatal("nothing woke the wait")
	}
	return value
}

func TestWaitIsWokenByALocalCommitWithoutPolling(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		claim := n.claimed("a")
		wait := n.waitFor(claim.GetKey())
		n.complete(success(claim, "receipt"))
		equal(t, "result", string(promptly(t, wait).GetResult().GetData()), "receipt")
		equal(t, "polls", n.db.polls.Load(), 0)
	})
}

func TestWaitIsWokenByAnotherServersCommit(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		a, b := start(t, db, func(s *setup) { s.PollEvery = 5 * time.Millisecond }), start(t, db)
		claim := b.claimed("a")
		wait := a.waitFor(claim.GetKey())
		loads := a.db.loads.Load()
		eventually(t, "some polls have run", func() bool { return a.db.polls.Load() > 3 })
		equal(t, "loads while nothing changes", a.db.loads.Load(), loads)
		b.complete(success(claim, "receipt"))
		equal(t, "state", promptly(t, wait).GetOperation().GetState(), pb.State_STATE_COMPLETED)
	})
}

func TestWaitEndsAtOnceOrOnTimeWithTheOperationAsItIs(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	key := n.claimed("a").GetKey()
	version := promptly(t, n.waitLater(key, 0)).GetOperation().GetVersion()
	req := &pb.StatusRequest{Key: key, KnownVersion: version, Wait: durationpb.New(50 * time.Millisecond)}
	began := time.Now()
	equal(t, "version", must(n.Status(t.Context(), req))(t).GetOperation().GetVersion(), version)
	equal(t, "waited", time.Since(began) >= 50*time.Millisecond, true)

	refused(t, errOf(n.waitLater(keyOf(hook, "unseen"), 0)()), pb.Reason_REASON_UNKNOWN_OPERATION)
	req.Service, req.Wait = "depot", durationpb.New(limits.Wait)
	refused(t, promptly(t, func() ([]error, error) { return []error{errOf(n.Status(t.Context(), req))}, nil })[0], pb.Reason_REASON_NOT_A_PARTY)
	n.awaitWaiting(0)
}

func TestWaitThatRunsOutLooksAgain(t *testing.T) {
	t.Parallel()
	db := sqliteFile(t)
	a, b := start(t, db), start(t, db)
	claim := b.claimed("a")
	wait := a.waitFor(claim.GetKey())
	b.complete(success(claim, "receipt"))
	a.stop() // ends the wait, and a never polls
	equal(t, "state", promptly(t, wait).GetOperation().GetState(), pb.State_STATE_COMPLETED)
}

// Not parallel: under the race detector it takes both of a small machine's cores.
func TestTenThousandWaitersShareTheirQueries(t *testing.T) {
	const waiters, operations = 10_000, 200
	n := start(t, sqliteFile(t), func(s *setup) { s.PollEvery = limits.Default.PollEvery })
	var claims, reports []*pb.BatchItem
	for i := range operations {
		claim := claimRequest(fmt.Sprint(i))
		claims, reports = append(claims, claimItem(claim)), append(reports, completeItem(success(claim, "receipt")))
	}
	n.freeze()
	granted := n.batch(claims...)
	began := time.Now()
	var waits []func() (*pb.StatusResponse, error)
	for i := range waiters {
		req := &pb.StatusRequest{
			Key:          claims[i%operations].GetClaim().GetKey(),
			KnownVersion: granted[i%operations].GetClaim().GetAnswer().GetVersion(),
			Wait:         durationpb.New(limits.Wait),
		}
		waits = append(waits, later(func() (*pb.StatusResponse, error) {
			// Most skip the socket, which would only make the test slow.
			if i%20 > 0 {
				return n.s.api.Ledger.Status(t.Context(), req)
			}
			return n.Status(t.Context(), req)
		}))
	}
	n.awaitWaiting(waiters)
	n.batch(reports...)
	for _, wait := range waits {
		equal(t, "state", must(wait())(t).GetOperation().GetState(), pb.State_STATE_COMPLETED)
	}
	queries := n.db.loads.Load() + n.db.polls.Load()
	t.Logf("%d waiters cost %d queries in %v", waiters, queries, time.Since(began))
	if queries > waiters/5 {
		t.Errorf("%d waiters cost %d queries", waiters, queries)
	}
}

func TestWaitersAndFollowersAreBounded(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t), func(s *setup) { s.Waiters, s.Followers = 1, 1 })
	claim := n.claimed("a")
	wait := n.waitFor(claim.GetKey())
	refused(t, errOf(n.waitLater(claim.GetKey(), 0)()), pb.Reason_REASON_OVERLOADED)
	n.complete(success(claim, "receipt"))
	promptly(t, wait)
	promptly(t, n.waitLater(claim.GetKey(), 0))

	must(n.follow(0).Recv())(t)
	refused(t, errOf(n.follow(0).Recv()), pb.Reason_REASON_OVERLOADED)
}

func TestSettlementWaitIsWokenByEitherServer(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		polling, deaf := start(t, db, func(s *setup) { s.RefreshEvery = 20 * time.Millisecond }), start(t, db)
		var waits []func() (*pb.ListSettlementsResponse, error)
		for _, n := range []*node{polling, deaf} {
			waits = append(waits, later(func() (*pb.ListSettlementsResponse, error) {
				return n.ListSettlements(t.Context(), &pb.ListSettlementsRequest{Step: charge, Service: "orders", Wait: durationpb.New(limits.Wait)})
			}))
			eventually(t, "the wait has begun", func() bool { return n.db.feedReads.Load() > 0 })
		}
		must(deaf.Resolve(t.Context(), &pb.ResolveRequest{
			Key: keyOf(charge, "a"), Service: "orders", Token: token(), Kind: pb.VerdictKind_VERDICT_KIND_CANCELLED, Why: "withdrawn",
		}))(t)
		for _, wait := range waits {
			equal(t, "state", promptly(t, wait).GetSettlements()[0].GetState(), pb.State_STATE_NOT_APPLIED)
		}
	})
}
