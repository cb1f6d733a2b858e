package link

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

func TestLargeRequestsTakeTurnsAndHoldUpNoSmallOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, g := gated(t)
		large := &pb.BatchItem{Request: &pb.BatchItem_Complete{Complete: &pb.CompleteRequest{Result: &pb.Result{Data: make([]byte, 1<<20)}}}}
		var callers sync.WaitGroup
		for range 20 {
			callers.Go(func() {
				if _, err := l.Try(t.Context(), large); err != nil {
					t.Error(err)
				}
			})
		}
		out := g.seen()
		callers.Go(func() { _ = ask(t, l, 0) })
		if out != turnBytes/ident.MaxResult || g.seen() != out+1 {
			t.Errorf("%d large requests are out, and %d small", out, g.seen()-out)
		}
		close(g.pass)
		if callers.Wait(); g.seen() != 21 {
			t.Errorf("%d requests were sent, want 21", g.seen())
		}
	})
}

// replayer is a ledger that has each request ask alone, and then takes its time over the answer.
type replayer struct {
	pb.LedgerClient
	takes time.Duration
	asked sync.Map
	// stalls, unless it is 0, is which of the answers never comes.
	stalls  int32
	answers atomic.Int32
}

func (r *replayer) Batch(ctx context.Context, req *pb.BatchRequest, _ ...grpc.CallOption) (*pb.BatchResponse, error) {
	resp := &pb.BatchResponse{}
	for _, item := range req.GetItems() {
		result := &pb.BatchResult{}
		if _, again := r.asked.LoadOrStore(item, true); !again {
			result.Response = &pb.BatchResult_Error{Error: rpcerr.ToBatch(rpcerr.New(pb.Reason_REASON_ASK_ALONE, "full"))}
		} else if r.answers.Add(1) == r.stalls && !Sleep(ctx, time.Hour) || !Sleep(ctx, r.takes) {
			return nil, status.FromContextError(ctx.Err()).Err()
		}
		resp.Results = append(resp.Results, result)
	}
	return resp, nil
}

func TestReplayOutlastsItsDeadlineOnlyWhileTheLedgerAnswers(t *testing.T) {
	const calls, deadline, pace = 10 * turnAnswers, time.Second, 700 * time.Millisecond
	claim := func() *pb.BatchItem { return &pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: &pb.ClaimRequest{}}} }
	renew := func() *pb.BatchItem { return &pb.BatchItem{Request: &pb.BatchItem_Renew{Renew: &pb.RenewRequest{}}} }
	for name, c := range map[string]struct {
		item        func() *pb.BatchItem
		takes, ends time.Duration
		answered    int32
	}{
		"claims":            {claim, pace, 10 * pace, calls},
		"a silent ledger":   {claim, time.Hour, turnSilence + callTimeout, 0},
		"renewals never do": {renew, pace, deadline, turnAnswers},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				l, began := start(t.Context(), &replayer{takes: c.takes}), time.Now()
				defer l.stop()
				var (
					callers  sync.WaitGroup
					answered atomic.Int32
				)
				for range calls {
					callers.Go(func() {
						if _, err := l.DoBy(t.Context(), began.Add(deadline), c.item()); err == nil {
							answered.Add(1)
						}
					})
				}
				if callers.Wait(); answered.Load() != c.answered || time.Since(began) != c.ends {
					t.Errorf("%d answers after %v, want %d after %v", answered.Load(), time.Since(began), c.answered, c.ends)
				}
			})
		})
	}
}

func TestSlowReplayIsRepeatedPastItsDeadlineWhileOthersAreAnswered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, deadline := start(t.Context(), &replayer{takes: time.Second, stalls: 3 * turnAnswers}), time.Now().Add(time.Second)
		defer l.stop()
		var callers sync.WaitGroup
		for range 5 * turnAnswers {
			callers.Go(func() {
				if _, err := l.DoBy(t.Context(), deadline, &pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: &pb.ClaimRequest{}}}); err != nil {
					t.Error(err)
				}
			})
		}
		callers.Wait()
	})
}
