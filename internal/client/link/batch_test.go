package link

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// gate is a ledger that holds each batch until it is let through, and answers each item with its own key.
type gate struct {
	pb.LedgerClient
	pass chan struct{}

	mu    sync.Mutex
	items int
}

func (g *gate) Batch(ctx context.Context, req *pb.BatchRequest, _ ...grpc.CallOption) (*pb.BatchResponse, error) {
	g.mu.Lock()
	g.items += len(req.GetItems())
	g.mu.Unlock()
	select {
	case <-g.pass:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	resp := &pb.BatchResponse{}
	for _, item := range req.GetItems() {
		answer := &pb.ClaimResponse{Key: item.GetClaim().GetKey()}
		resp.Results = append(resp.Results, &pb.BatchResult{Response: &pb.BatchResult_Claim{Claim: answer}})
	}
	return resp, nil
}

// seen is how many items have reached the gate, once nothing more will.
func (g *gate) seen() int {
	synctest.Wait()
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.items
}

func gated(t *testing.T) (*Link, *gate) {
	t.Helper()
	g := &gate{pass: make(chan struct{})}
	l := start(t.Context(), g)
	t.Cleanup(func() {
		l.stop()
		l.loops.Wait()
	})
	return l, g
}

// ask fails the test if it gets another request's answer. Its limit is too short for a request to go alone.
func ask(t *testing.T, l *Link, id int) error {
	t.Helper()
	key := &pb.OperationKey{Id: strconv.Itoa(id)}
	result, err := l.DoBy(t.Context(), time.Now().Add(time.Second), &pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: &pb.ClaimRequest{Key: key}}})
	if got := result.GetClaim().GetKey(); err == nil && got != key {
		t.Errorf("request %d got the answer to %v", id, got)
	}
	return err
}

func TestDeadlineEndsTheWaitAndALateAnswerReachesNobodyElse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, g := gated(t)
		began := time.Now()
		if err := ask(t, l, 0); !errors.Is(err, context.DeadlineExceeded) || time.Since(began) != time.Second {
			t.Errorf("got %v after %v, want the deadline after 1s", err, time.Since(began))
		}
		close(g.pass)
		for id := 1; id < 10; id++ {
			if err := ask(t, l, id); err != nil {
				t.Error(err)
			}
		}
	})
}

func TestRequestWhoseDeadlinePassedInTheQueueIsNotSent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, g := gated(t)
		var callers sync.WaitGroup
		for id := range batchesInFlight + 1 {
			callers.Go(func() { _ = ask(t, l, id) })
			synctest.Wait()
		}
		callers.Wait()
		close(g.pass)
		if seen := g.seen(); seen != batchesInFlight {
			t.Errorf("%d requests were sent, want only the %d that found a batch in time", seen, batchesInFlight)
		}
	})
}
