package server

import (
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

func TestStrangerOpensNothingAndCannotTellWhichIDsExist(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	payments, depot := n.as("payments", pb.Role_ROLE_SERVICE), n.as("depot", pb.Role_ROLE_SERVICE)
	held := claimRequest("known")
	must(n.Claim(payments, held))(t)
	must(n.RecordAttempt(n.as("orders", pb.Role_ROLE_SERVICE), sendRequest("known")))(t)
	commits := n.db.commits.Load()

	for _, id := range []string{"known", "unseen"} {
		send, claim, key := sendRequest(id), claimRequest(id), keyOf(hook, id)
		send.Service, claim.Service = "", ""
		renew := &pb.RenewRequest{Key: key, ClaimToken: held.GetToken(), Token: token()}
		inspect := &pb.InspectRequest{Key: key, Token: token()}
		attach := &pb.AttachRequest{Key: key, References: []*pb.Reference{{Name: "invoice", Value: "1"}}}
		read := &pb.StatusRequest{Key: key}
		errs := []error{
			errOf(n.RecordAttempt(depot, send)), errOf(n.Claim(depot, claim)), errOf(n.Renew(depot, renew)),
			errOf(n.Inspect(depot, inspect)), errOf(n.Attach(depot, attach)), errOf(n.Status(depot, read)),
		}
		items := []*pb.BatchItem{
			{Request: &pb.BatchItem_RecordAttempt{RecordAttempt: send}}, claimItem(claim), {Request: &pb.BatchItem_Renew{Renew: renew}},
			{Request: &pb.BatchItem_Inspect{Inspect: inspect}}, {Request: &pb.BatchItem_Attach{Attach: attach}}, statusItem(read),
		}
		for _, result := range must(n.Batch(depot, &pb.BatchRequest{Items: items}))(t).GetResults() {
			errs = append(errs, rpcerr.FromBatch(result.GetError()))
		}
		for _, err := range errs {
			refused(t, err, pb.Reason_REASON_NOT_A_PARTY)
		}
	}
	equal(t, "commits", n.db.commits.Load(), commits)
}
