package web_test

import (
	"crypto/rand"
	"net/http"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func TestNoPageShowsNotAppliedWithoutTheSuccessor(t *testing.T) {
	t.Parallel()
	s := start(t)
	ask := func(intent pb.Intent, round uint32) *pb.Answer {
		return must(s.ledger.RecordAttempt(t.Context(), &pb.RecordAttemptRequest{
			Key: &pb.OperationKey{Step: "shop/capture", Id: "a"}, Service: "payments", Revision: 1, Token: []byte(rand.Text()),
			Intent: intent, Round: round, Fingerprint: &pb.Fingerprint{Scheme: "v1", Digest: []byte("a")},
		})).GetAnswer()
	}
	ask(pb.Intent_INTENT_SEND, 0)
	s.after(time.Hour)
	successor := ask(pb.Intent_INTENT_SUPERSEDE, 1).GetSuccessor()
	for _, path := range []string{"/operations?state=any", "/operation?step=shop/capture&id=a"} {
		link := s.get(path).want(http.StatusOK, "NOT_APPLIED continued as successor-").find(`href="[^"]*id=(successor-\w+)`)
		equal(t, "the link's ID", link, successor)
	}
}
