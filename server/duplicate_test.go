package server

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/store"
)

func refusingDuplicates(set *setup) {
	for _, a := range set.Agreements {
		a.RefuseDuplicates = true
	}
}

func likenesses(request int) []*pb.Likeness {
	return []*pb.Likeness{{Digest: fmt.Appendf(nil, "%16d", request)}}
}

func twinClaim(id string, request int) *pb.ClaimRequest {
	req := claimRequest(id)
	req.Understands, req.Likenesses = []string{"refuse_duplicates"}, likenesses(request)
	return req
}

func TestOneOfManyTwinsRacingThroughTwoServersStarts(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		nodes := []*node{start(t, db, refusingDuplicates), start(t, db, refusingDuplicates)}
		for request := range 20 {
			calls := map[string]func() (*pb.Answer, error){}
			for i := range 6 {
				id, n := fmt.Sprint(request, "-", i), nodes[i%2]
				calls[id] = later(func() (*pb.Answer, error) {
					if request%2 == 0 {
						resp, err := n.Claim(t.Context(), twinClaim(id, request))
						return resp.GetAnswer(), err
					}
					req := sendRequest(id)
					req.Understands, req.Likenesses = []string{"refuse_duplicates"}, likenesses(request)
					resp, err := n.RecordAttempt(t.Context(), req)
					return resp.GetAnswer(), err
				})
			}
			var started []string
			named := map[string]int{}
			for id, call := range calls {
				if answer := must(call())(t); answer.GetDecision() == pb.Decision_DECISION_UNCERTAIN {
					named[answer.GetDuplicateOf()]++
				} else {
					started = append(started, id)
				}
			}
			equal(t, "started", len(started), 1)
			equal(t, "refusals that name it", named[started[0]], 5)
		}
	})
}

func TestCrashAtEitherWriteOfAStartLetsExactlyOneTwinRun(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		dying, other := start(t, db, refusingDuplicates), start(t, db, refusingDuplicates)
		for request, c := range []struct {
			write     int
			committed bool
			twinRuns  bool
		}{{1, false, true}, {1, true, true}, {2, false, true}, {2, true, false}} {
			writes := 0
			dying.db.onCommit(func(_ []store.Write, commit func() ([]bool, error)) ([]bool, error) {
				if writes++; writes < c.write {
					return commit()
				}
				if c.committed {
					must(commit())(t)
				}
				return nil, errors.New("the server is gone")
			})
			first := twinClaim(fmt.Sprint("first ", request), request)
			refused(t, errOf(dying.Claim(t.Context(), first)), pb.Reason_REASON_LEDGER_UNAVAILABLE)

			other.after(time.Second)
			twin, again := pb.Decision_DECISION_UNCERTAIN, pb.Decision_DECISION_GRANTED
			if c.twinRuns {
				twin, again = again, twin
			}
			other.claim(twinClaim(fmt.Sprint("twin ", request), request), twin)
			other.claim(first, again)
		}
	})
}

func TestServerThatStallsAfterItsSearchLosesToALaterTwin(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		slow, other := start(t, db, refusingDuplicates), start(t, db, refusingDuplicates)
		writes, stalled, resume := 0, make(chan struct{}), make(chan struct{})
		slow.db.onCommit(func(_ []store.Write, commit func() ([]bool, error)) ([]bool, error) {
			if writes++; writes == 2 {
				close(stalled)
				select {
				case <-resume:
				case <-t.Context().Done():
				}
			}
			return commit()
		})
		first := slow.claimLater(t.Context(), twinClaim("first", 0))
		<-stalled
		other.after(time.Second)
		other.claim(twinClaim("twin", 0), pb.Decision_DECISION_GRANTED)
		close(resume)
		equal(t, "the stalled one repeats", must(first())(t).GetAnswer().GetDuplicateOf(), "twin")
	})
}

func TestOnlyTheOpenerMustUnderstandRefuseDuplicates(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t), refusingDuplicates)
	send := sendRequest("a")
	refused(t, errOf(n.RecordAttempt(t.Context(), send)), pb.Reason_REASON_CLIENT_TOO_OLD)
	send.Understands = []string{"refuse_duplicates"}
	refused(t, errOf(n.RecordAttempt(t.Context(), send)), pb.Reason_REASON_BAD_REQUEST)
	send.Likenesses = likenesses(0)
	claim := claimRequest("a")
	claim.Key, claim.Permit = send.GetKey(), must(n.RecordAttempt(t.Context(), send))(t).GetAnswer().GetPermit()
	n.claim(claim, pb.Decision_DECISION_GRANTED)
}

// These claims have no likenesses, like those of the first release.
func TestAuditComparesFingerprintsWhereItCanAndSaysWhereItCannot(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	lost := n.claimed("lost before the period")
	n.complete(success(lost, "ok"))
	must(n.Attach(t.Context(), &pb.AttachRequest{Key: lost.GetKey(), Service: "payments", Handover: &pb.Handover{Lost: true, Token: token()}}))(t)
	n.after(time.Hour)
	from := n.db.Now()
	n.complete(success(n.claimed("retry"), "ok"))
	n.after(time.Second)
	afterRetry := n.db.Now()
	keyed := claimRequest("keyed")
	keyed.Fingerprint.KeyId = "k"
	n.claim(keyed, pb.Decision_DECISION_GRANTED)
	n.after(time.Second)

	step := must(n.auditReport(&pb.AuditRequest{Step: hook, Start: &pb.AuditRequest_From{From: timestamppb.New(from)}}))(t).GetSteps()[0]
	suspects := step.GetSuspects()
	equal(t, "suspects and uncompared", fmt.Sprint(suspects.GetCount(), suspects.GetUncompared(), step.GetResult()), "1 1 AUDIT_RESULT_PARTIAL")
	equal(t, "the pair", suspects.GetListed()[0].GetKey().GetId()+", "+suspects.GetListed()[0].GetEarlier().GetId(), "retry, lost before the period")

	step = must(n.auditReport(&pb.AuditRequest{Step: hook, Start: &pb.AuditRequest_From{From: timestamppb.New(afterRetry)}}))(t).GetSteps()[0]
	suspects = step.GetSuspects()
	equal(t, "with no suspect", fmt.Sprint(suspects.GetCount(), suspects.GetUncompared(), step.GetResult()), "0 1 AUDIT_RESULT_PARTIAL")
}
