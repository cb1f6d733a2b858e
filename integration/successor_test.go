package integration

import (
	"crypto/rand"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/integration/internal/harness"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

func TestReleasedProgramsNeitherMakeNorHideASuccessor(t *testing.T) {
	t.Parallel()
	var requests atomic.Int32
	provider := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		requests.Add(1)
		w.WriteHeader(http.StatusTooManyRequests)
	}))
	defer provider.Close()
	db, released := pgtest.DSN(t), harness.Released(t, "retryledger")
	current := harness.Serve(t, db, harness.Agreements(t, `{workflow: shop, steps: {pay: {`+outgoingParties+`, http: POST /pay, max_attempts: 1, max_rounds: 1}}}`))
	old := harness.Start(t, released, "serve", "--db="+db, "--listen="+harness.AnyPort, "--http=off").Await(`msg=serving grpc=(\S+).*\n`)[1]
	ask := func(addr string, intent pb.Intent) (*pb.RecordAttemptResponse, error) {
		return pb.NewLedgerClient(harness.Conn(t, addr)).RecordAttempt(t.Context(), &pb.RecordAttemptRequest{
			Key: &pb.OperationKey{Step: "shop/pay", Id: "k"}, Service: "orders", Revision: 1, Token: []byte(rand.Text()), Intent: intent, Round: 1,
		})
	}
	if got := releasedSend(t, current, provider.URL+"/pay", "k"); got.Stdout != "not applied\n" {
		t.Fatalf("the sender got %+v", got)
	}

	if resp, err := ask(old, pb.Intent_INTENT_SUPERSEDE); rpcerr.Reason(err) != pb.Reason_REASON_BAD_REQUEST {
		t.Errorf("asked for a successor, the old server answered %v, %v", resp, err)
	}
	resp, err := ask(current.Addr, pb.Intent_INTENT_SUPERSEDE)
	successor := resp.GetAnswer().GetSuccessor()
	if successor == "" {
		t.Fatalf("got %v, %v", resp, err)
	}
	if resp, err := ask(old, pb.Intent_INTENT_WATCH); rpcerr.Reason(err) != pb.Reason_REASON_NEWER_RECORD {
		t.Errorf("asked for the outcome, the old server answered %v, %v", resp, err)
	}
	if got := releasedSend(t, current, provider.URL+"/pay", "k"); got.Stdout != "uncertain\n" || requests.Load() != 1 {
		t.Errorf("the old sender got %+v, after %d requests in all", got, requests.Load())
	}
	if got := harness.Start(t, harness.Released(t, "reader"), current.Addr, "shop/pay", "k").Wait(); got.Stdout != "uncertain\nSTATE_UNCERTAIN\n" {
		t.Errorf("the old SDK reads %+v", got)
	}
	if got := harness.Start(t, released, "ops", "show", "--server="+old, "shop/pay", "k").Wait(); !strings.Contains(got.Stdout, successor) {
		t.Errorf("the old command shows %+v", got)
	}
}
