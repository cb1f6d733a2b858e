package server

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/testkit/storetest"
	"github.com/retryledger/retryledger/ledger"
	"github.com/retryledger/retryledger/sdk"
)

// The defaults of an agreement.
const defaultLease, defaultRunTimeout = 15 * time.Second, time.Minute

func (n *node) uncertain(id string) *pb.OperationKey {
	n.t.Helper()
	claim := n.claimed(id)
	n.complete(report(claim, pb.Outcome_OUTCOME_UNCERTAIN))
	return claim.GetKey()
}

func (n *node) inspect(key *pb.OperationKey) {
	n.t.Helper()
	turn := must(n.Inspect(n.t.Context(), &pb.InspectRequest{Key: key, Service: "payments", Token: token()}))(n.t)
	equal(n.t, "Inspect", turn.GetAnswer().GetDecision(), pb.Decision_DECISION_GRANTED)
}

// multiply stores copies of an operation, as a long outage would have left them.
func (n *node) multiply(key *pb.OperationKey, copies int) {
	n.t.Helper()
	original := n.stored(key)
	a := must(n.s.parts.Catalog.Of(n.t.Context(), original))(n.t)
	writes := make([]store.Write, copies)
	for i := range writes {
		op := proto.CloneOf(original)
		op.Key.Id, op.References = fmt.Sprint(key.GetId(), i), nil
		writes[i] = must(database.Encode(ident.Hash(op.Key), ledger.Record{}, ledger.Record{Operation: op}, a))(n.t)
	}
	for batch := range slices.Chunk(writes, 1000) {
		storetest.Apply(n.t, n.db.Store, batch...)
	}
}

func (n *node) verify(verifier sdk.Verifier, opts ...sdk.Option) {
	n.t.Helper()
	rl := must(sdk.Dial(n.t.Context(), n.address, append(opts, sdk.AsService("payments"), sdk.WithLogger(slog.New(slog.DiscardHandler)))...))(n.t)
	n.t.Cleanup(func() { rl.Close() })
	if err := rl.Verify(hook, verifier); err != nil {
		n.t.Fatal(err)
	}
}

// looks is a verifier that never knows. It counts its looks at the operation "fresh", and at the rest.
type looks struct {
	fresh, backlog atomic.Int64
	// hang makes a look at the backlog last until the test ends.
	hang <-chan struct{}
}

func (l *looks) verifier(_ context.Context, op sdk.Operation) (sdk.Verdict, error) {
	if op.ID == "fresh" {
		l.fresh.Add(1)
	} else if l.backlog.Add(1); l.hang != nil {
		<-l.hang
	}
	return sdk.Verdict{}, nil
}

func TestFreshOperationOvertakesTheBacklogAtEachOfItsTurns(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		backlog := 50_000
		if !strings.HasPrefix(db, "postgres") {
			backlog /= 10 // The race detector makes SQLite slow.
		}
		n := start(t, db)
		n.freeze()
		old := n.uncertain("old")
		n.after(time.Hour)
		n.multiply(old, backlog)
		l := looks{hang: t.Context().Done()}
		n.verify(l.verifier)
		eventually(t, "the backlog has its turns", func() bool { return l.backlog.Load() >= 8 })

		n.claimed("fresh")
		for i, turn := range []struct {
			cause string
			after time.Duration
		}{{"the sweeper ends its lease", defaultLease}, {"its pause is over", 3 * time.Second}, {"run_timeout passes", defaultRunTimeout}} {
			n.after(turn.after)
			eventually(t, "it is examined when "+turn.cause, func() bool { return l.fresh.Load() > int64(i) })
		}
		// Eight more begin whenever eight have had their 30 seconds.
		if began := l.backlog.Load(); began > 64 {
			t.Errorf("%d looks at the backlog began first", began)
		}
	})
}

func TestFreshOperationOvertakesABacklogThatIsOnlySecondsOld(t *testing.T) {
	for name, hangs := range map[string]bool{"quick looks": false, "hung looks": true} {
		t.Run(name, func(t *testing.T) {
			onBothStores(t, func(t *testing.T, db string) {
				const backlog = 2000
				n := start(t, db)
				n.freeze()
				n.multiply(n.uncertain("recent"), backlog)
				var (
					l      looks
					before atomic.Int64
				)
				if hangs {
					l.hang = t.Context().Done()
				}
				n.verify(func(ctx context.Context, op sdk.Operation) (sdk.Verdict, error) {
					if op.ID == "fresh" {
						before.Store(l.backlog.Load())
					}
					time.Sleep(50 * time.Millisecond) // What a provider takes to answer.
					return l.verifier(ctx, op)
				})
				eventually(t, "two lanes are full", func() bool { return l.backlog.Load() >= 16 })
				n.after(time.Second)
				n.uncertain("fresh")
				eventually(t, "it is examined", func() bool { return l.fresh.Load() > 0 })
				if before.Load() > backlog*3/4 {
					t.Errorf("%d of the backlog were examined first", before.Load())
				}
			})
		})
	}
}

func TestBacklogIsExaminedWhileFreshLooksHang(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		const backlog = 250
		n := start(t, db)
		n.freeze()
		old := n.uncertain("old")
		n.after(time.Hour)
		n.multiply(old, backlog-1)
		n.multiply(n.uncertain("recent"), 100)
		var examined sync.Map
		var count atomic.Int64
		n.verify(func(_ context.Context, op sdk.Operation) (sdk.Verdict, error) {
			if strings.HasPrefix(op.ID, "recent") {
				<-t.Context().Done()
			} else if _, again := examined.LoadOrStore(op.ID, nil); !again {
				count.Add(1)
			}
			return sdk.Verdict{}, nil
		})
		eventually(t, "all of the backlog is examined", func() bool { return count.Load() == backlog })
	})
}

func TestIdleVerifierMakesOneSearchThatFindsNothing(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		n.freeze()
		resting := n.uncertain("resting")
		n.inspect(resting)
		n.multiply(resting, 500)
		var searches atomic.Int64
		count := func(ctx context.Context, method string, req, reply any, cc *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
			err := invoke(ctx, method, req, reply, cc, opts...)
			if search, ok := req.(*pb.ListOperationsRequest); ok {
				if searches.Add(1); search.GetUrgency() != pb.Urgency_URGENCY_ANY || len(reply.(*pb.ListOperationsResponse).GetOperations()) > 0 {
					t.Errorf("the search %v found %v", search, reply)
				}
			}
			return err
		}
		n.verify(new(looks).verifier, sdk.WithDialOptions(grpc.WithChainUnaryInterceptor(count)))
		eventually(t, "it has searched thrice", func() bool { return searches.Load() >= 3 })
	})
}

func turns(urgency pb.Urgency) *pb.ListOperationsRequest {
	return &pb.ListOperationsRequest{Step: hook, Service: "payments", Inspectable: true, Urgency: urgency, PageSize: 1}
}

func TestTurnsAreListedByUrgency(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		n.freeze()
		want := func(when, high, medium, all string) {
			t.Helper()
			got := fmt.Sprint([]string{n.listIDs(turns(pb.Urgency_URGENCY_HIGH)), n.listIDs(turns(pb.Urgency_URGENCY_MEDIUM)), n.listIDs(turns(pb.Urgency_URGENCY_ANY))})
			equal(t, when, got, fmt.Sprint([]string{high, medium, all}))
		}
		a := n.uncertain("a")
		n.after(time.Second)
		n.uncertain("b")
		want("before any look", "ba", "", "ab")
		n.inspect(a)
		want("during a pause", "b", "", "b")
		n.after(10 * time.Second)
		want("after a pause that ended within the budget", "b", "a", "ba")
		n.inspect(a)
		n.after(10 * time.Second)
		want("after one that ended beyond it", "b", "", "ba")
		n.after(defaultRunTimeout)
		want("after run_timeout", "", "ba", "ab")
		n.after(time.Hour)
		want("much later", "", "", "ab")
	})
}

func TestListingOfTurnsEndsThoughEachTurnMakesAnother(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n := start(t, db)
		n.freeze()
		n.multiply(n.uncertain("a"), 2)
		req, listed := turns(pb.Urgency_URGENCY_ANY), 0
		for more := true; more && listed < 10; more = req.PageToken != "" {
			page := must(n.ListOperations(t.Context(), req))(t)
			for _, op := range page.GetOperations() {
				listed++
				n.inspect(op.GetKey())
			}
			n.after(10 * time.Second)
			req.PageToken = page.GetNextPageToken()
		}
		equal(t, "turns listed", listed, 3)
	})
}
