package sim

import (
	"crypto/rand"
	"fmt"
	"slices"
	"sync"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

// This file has what keeps a storm of retries down: a pause, retry_ratio and refuse_duplicates.

// pauseStep is an operator who pauses a step for a part of the history.
func (w *world) pauseStep() {
	d, operator := w.dice("pause"), pb.NewRegistryClient(w.operator)
	s, length := oneOf(d, w.plan.steps()...), d.between(time.Second, 10*time.Second)
	_, err := operator.PauseStep(w.t.Context(), &pb.PauseStepRequest{Step: s.key(), Author: "operator"})
	if w.log("operator", "pauses %s: %v", s.name, err); err != nil {
		return
	}
	// Work that was granted just before may start until its lease ends, and a provider's request may be late.
	quiet := span{w.now() + lease, w.now() + length}
	if s.external {
		quiet.from += longestDelay
	}
	w.mu.Lock()
	w.paused, w.quiet = s, quiet
	w.mu.Unlock()
	time.Sleep(length)
	_, err = operator.ResumeStep(w.t.Context(), &pb.ResumeStepRequest{Step: s.key(), Author: "operator"})
	w.must(err)
	w.log("operator", "resumes %s", s.name)
}

// judgeStart holds that no work starts on a paused step.
func (w *world) judgeStart(s *step, req request) {
	w.mu.Lock()
	paused := w.paused == s && w.quiet.has(w.now()) && !req.call.order.observed
	w.mu.Unlock()
	if paused {
		w.violate("%s ran on %s, which was paused", req.call.name(), s.name)
	}
}

// freeRetries is what a retry_ratio of 0% allows in ratioWindow.
const (
	freeRetries = 100
	ratioWindow = 10 * time.Second
)

// spendRatio is other senders on the charge's step, whose every attempt fails. They want more retries than there are.
func (w *world) spendRatio() {
	var crowd sync.WaitGroup
	for n := range freeRetries * 6 / 10 {
		crowd.Go(func() {
			time.Sleep(time.Duration(n) * 3 * time.Millisecond)
			req := &pb.RecordAttemptRequest{
				Key: &pb.OperationKey{Step: w.plan.charge.key(), Id: fmt.Sprint("crowd-", n)}, Service: "shop", Revision: 1,
				Intent: pb.Intent_INTENT_SEND, Fingerprint: &pb.Fingerprint{Scheme: "v1", Digest: []byte{byte(n)}}, Understands: []string{"uncertain_on", "uncertain_as"},
			}
			for {
				req.Token = []byte(rand.Text())
				// A change of agreement may end the crowd early.
				resp, _ := pb.NewLedgerClient(w.operator).RecordAttempt(w.t.Context(), req)
				answer := resp.GetAnswer()
				switch req.Round, req.Ending = answer.GetRound(), nil; answer.GetDecision() {
				case pb.Decision_DECISION_SEND:
					req.Ending = &pb.Ending{Permit: answer.GetPermit()}
					time.Sleep(time.Millisecond)
				case pb.Decision_DECISION_WAIT:
					time.Sleep(answer.GetDuration().AsDuration())
				default:
					return
				}
			}
		})
	}
	crowd.Wait()
}

// judgeRatio holds the retries of all senders to the allowance.
func (w *world) judgeRatio() {
	page, err := pb.NewLedgerClient(w.operator).ListOperations(w.t.Context(), &pb.ListOperationsRequest{Step: w.plan.charge.key(), PageSize: 1000})
	w.must(err)
	var retries []time.Time
	for _, op := range page.GetOperations() {
		for _, attempt := range op.GetAttempts() {
			if attempt.GetNumber() > 1 {
				retries = append(retries, attempt.GetStartedAt().AsTime())
			}
		}
		denied := func(r *pb.Round) bool { return r.GetStopReason() == pb.StopReason_STOP_REASON_RETRY_RATIO }
		if slices.ContainsFunc(op.GetRounds(), denied) && slices.ContainsFunc(w.orders, func(o *order) bool { return o.id == op.GetKey().GetId() }) {
			w.reach("a retry that the ratio denied")
		}
	}
	slices.SortFunc(retries, time.Time.Compare)
	for i := freeRetries; i < len(retries); i++ {
		// The ledger counts by whole seconds.
		if took := retries[i].Sub(retries[i-freeRetries]); took < ratioWindow-time.Second {
			w.violate("%d retries were granted in %s", freeRetries+1, took)
			return
		}
	}
}

// judgeTwins takes a tenant's orders, which make the same request, for one purchase that may be retried under a new ID.
func (w *world) judgeTwins(o *order) {
	twin := func(c *call) bool { return c.order != o && c.order.tenant == o.tenant }
	for _, c := range w.calls {
		if c.order != o || c.told.reason != pb.Reason_REASON_DUPLICATE {
			continue
		}
		if w.reach("told of a duplicate"); !w.plan.charge.refusesDuplicates || !slices.ContainsFunc(w.calls, twin) {
			w.violate("%s was refused as a duplicate of nothing", c.name())
		}
	}
	// With sender "*" the guard cannot see a reply that the path loses.
	if s := w.plan.charge; !s.refusesDuplicates || s.anyone || w.changed || w.everObserved || w.plan.falseFence {
		return
	}
	own := w.effectsOf(o)
	if len(own) == 0 {
		return
	}
	for _, earlier := range w.books.find(func(e effect) bool { return twin(e.call) && e.amount == own[0].amount && e.at < own[0].at }) {
		answered := func(c *call) bool {
			return c.order == earlier.call.order && c.told.outcome == sdk.Completed && (c.end <= own[0].at || w.wasHandingOver(c, own[0].at))
		}
		if w.reach("an equal order after an answered one"); !slices.ContainsFunc(w.calls, answered) {
			w.violate("%s applied while the caller of %s had no answer", o, earlier.call.order)
		}
	}
}

// wasHandingOver reports whether, by then, c's guard had its reply and only waited to hear that the ledger knew.
func (w *world) wasHandingOver(c *call, then time.Duration) bool {
	key := &pb.OperationKey{Step: w.plan.charge.key(), Scope: c.order.tenant, Id: c.order.id}
	status, err := pb.NewLedgerClient(w.operator).Status(w.t.Context(), &pb.StatusRequest{Key: key})
	w.must(err)
	handover := status.GetOperation().GetHandover()
	heard := w.now() - time.Since(handover.GetTime().AsTime())
	return handover != nil && !handover.GetLost() && c.start <= heard && heard <= then
}
