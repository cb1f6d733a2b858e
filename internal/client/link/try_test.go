package link

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// lateEcho answers each request with its key, after a second.
type lateEcho struct {
	pb.LedgerClient
	mu  sync.Mutex
	ids []string
}

func (e *lateEcho) Batch(_ context.Context, req *pb.BatchRequest, _ ...grpc.CallOption) (*pb.BatchResponse, error) {
	resp := &pb.BatchResponse{}
	e.mu.Lock()
	for _, item := range req.GetItems() {
		key := item.GetStatus().GetKey()
		e.ids = append(e.ids, key.GetId())
		resp.Results = append(resp.Results, &pb.BatchResult{Response: &pb.BatchResult_Status{Status: &pb.StatusResponse{Operation: &pb.Operation{Key: key}}}})
	}
	e.mu.Unlock()
	time.Sleep(time.Second)
	return resp, nil
}

func TestOverdueRequestIsNotSentAndALateAnswerReachesNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ledger := new(lateEcho)
		l := start(t.Context(), ledger)
		defer l.loops.Wait()
		defer l.stop()
		ask := func(id string, within time.Duration) (string, error) {
			req := &pb.StatusRequest{Key: &pb.OperationKey{Id: id}}
			result, err := l.TryBy(t.Context(), time.Now().Add(within), &pb.BatchItem{Request: &pb.BatchItem_Status{Status: req}})
			return result.GetStatus().GetOperation().GetKey().GetId(), err
		}
		// The first take every batch, so the last is still queued at its deadline.
		for _, id := range append(slices.Repeat([]string{"late"}, batchesInFlight), "overdue") {
			if _, err := ask(id, time.Millisecond); !errors.Is(err, context.DeadlineExceeded) {
				t.Fatalf("%s: got %v", id, err)
			}
		}
		for i := range 8 {
			if got, err := ask(strconv.Itoa(i), callTimeout); got != strconv.Itoa(i) || err != nil {
				t.Errorf("request %d got the answer %q, %v", i, got, err)
			}
		}
		if slices.Contains(ledger.ids, "overdue") {
			t.Errorf("the ledger got %q", ledger.ids)
		}
	})
}
