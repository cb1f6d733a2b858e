package link

import (
	"context"
	"testing"
	"testing/synctest"

	"golang.org/x/time/rate"
	"google.golang.org/grpc"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// overloadedOnce is a ledger that refuses its first batch.
type overloadedOnce struct {
	pb.LedgerClient
	batches int
}

func (o *overloadedOnce) Batch(context.Context, *pb.BatchRequest, ...grpc.CallOption) (*pb.BatchResponse, error) {
	if o.batches++; o.batches == 1 {
		return nil, rpcerr.New(pb.Reason_REASON_OVERLOADED, "too much at once")
	}
	return &pb.BatchResponse{Results: []*pb.BatchResult{{}}}, nil
}

func TestOverloadShedsOnlyWorkThatHasNotBegun(t *testing.T) {
	attempt := func(req *pb.RecordAttemptRequest) *pb.BatchItem {
		req.Intent = pb.Intent_INTENT_SEND
		return &pb.BatchItem{Request: &pb.BatchItem_RecordAttempt{RecordAttempt: req}}
	}
	claim := func(permit string) *pb.BatchItem {
		return &pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: &pb.ClaimRequest{Permit: permit}}}
	}
	for name, c := range map[string]struct {
		item *pb.BatchItem
		shed bool
	}{
		"a first send":          {attempt(&pb.RecordAttemptRequest{}), true},
		"a claim, no permit":    {claim(""), true},
		"a retry":               {attempt(&pb.RecordAttemptRequest{Round: 1}), false},
		"a hop's forward":       {attempt(&pb.RecordAttemptRequest{ForwardPermit: "permit"}), false},
		"a claim with a permit": {claim("permit"), false},
	} {
		synctest.Test(t, func(t *testing.T) {
			l := start(t.Context(), &overloadedOnce{})
			defer l.loops.Wait()
			defer l.stop()
			l.retries = rate.NewLimiter(0, 0)
			if _, err := l.Do(t.Context(), c.item); (err != nil) != c.shed {
				t.Errorf("%s: got error %v, want it shed: %t", name, err, c.shed)
			}
		})
	}
}
