package model

import (
	"bytes"
	"slices"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/ledger"
)

// referee keeps its own account of what the ledger was told and what it
// answered, and holds both that and the effects against the guarantees.
type referee struct {
	*world
	// began is the time of the first attempt, from which a repeatable window counts.
	began   time.Duration
	permits []*permitted
	claims  []*claimed
	// sent and received are the payloads that each side first brought.
	sent, received []byte
	// sealedThrough is the last attempt before the latest NOT_APPLIED.
	sealedThrough uint32
	// cutShort is the round that the history's pause ended, or 0.
	cutShort uint32

	outcome   pb.State
	original  *pb.Result
	settledAt time.Duration
	erased    bool

	// owed means that a caller was told UNCERTAIN, and published is the feed's last word.
	owed      bool
	published pb.State
}

type permitted struct {
	text           string
	round          uint32
	issued, closes time.Duration
	// notBefore is the end of the pause that its receiver asked for.
	notBefore time.Duration
	ended     bool
	forwarder []byte
}

type claimed struct {
	token   []byte
	attempt uint32
	// cleared means that the ledger has been given evidence that it applied nothing.
	reported, cleared bool
	// turnedAway means that it was released because its caller was not let in.
	turnedAway bool
}

func (r *referee) require(ok bool, rule, message string) {
	if !ok {
		r.fail(rule, "%s", message)
	}
}

// honest reports whether the effects must agree with the ledger.
func (r *referee) honest() bool { return r.breach == noBreach && !observed(r.agreement()) }

func (r *referee) claim(token []byte) *claimed {
	if i := slices.IndexFunc(r.claims, func(c *claimed) bool { return bytes.Equal(c.token, token) }); i >= 0 {
		return r.claims[i]
	}
	return nil
}

func (r *referee) permit(text string) *permitted {
	if i := slices.IndexFunc(r.permits, func(p *permitted) bool { return p.text == text }); i >= 0 {
		return r.permits[i]
	}
	return nil
}

func (r *referee) inDoubt() bool {
	return slices.ContainsFunc(r.claims, func(c *claimed) bool { return !c.cleared })
}

// repeatable reports whether running twice is harmless at the given time.
func (r *referee) repeatable(at time.Duration) bool {
	window := r.agreement().Repeatable
	return window.GetForever() || window != nil && at <= r.began+window.GetDuration().AsDuration()
}

func (r *referee) check(s step) {
	r.checkLog(s)
	if s.item.GetErase() != nil {
		r.erased = true
	}
	if observed(s.agreement) {
		r.checkObserved(s)
		return
	}
	r.hearEnding(s)
	r.hearReport(s)
	r.hearVerdict(s)
	r.hearPause(s)
	r.checkPayload(s)
	switch decision := s.answer.GetDecision(); {
	case decision == pb.Decision_DECISION_SEND && s.item.GetRecordAttempt().Service == hop:
		r.checkForward(s)
	case decision == pb.Decision_DECISION_SEND:
		r.checkPermit(s)
	case decision == pb.Decision_DECISION_GRANTED && s.item.GetClaim() != nil:
		r.checkGrant(s)
	case decision == pb.Decision_DECISION_NOT_APPLIED:
		r.require(s.after.Operation.GetState() == pb.State_STATE_NOT_APPLIED, "G6", "NOT_APPLIED was said of an operation that is not sealed")
	case decision == pb.Decision_DECISION_UNCERTAIN && s.answer.Round > 0 && s.item.GetRecordAttempt() != nil:
		r.owed = true
	}
	r.checkState(s)
	r.checkReplay(s)
	if settlement := ledger.Settlement(s.before, s.after); settlement != nil {
		r.published = settlement.State
	}
}

func (r *referee) hearEnding(s step) {
	ending := s.item.GetRecordAttempt().GetEnding()
	if p := r.permit(ending.GetPermit()); p != nil && !p.ended {
		p.ended, p.closes = true, min(p.closes, r.now)
		p.notBefore = max(p.notBefore, r.now+ending.RetryAfter.AsDuration())
	}
}

func (r *referee) hearReport(s step) {
	req := s.item.GetComplete()
	c := r.claim(req.GetClaimToken())
	if c == nil || c.reported {
		return
	}
	c.reported = true
	if len(r.permits) > 0 {
		p := r.permits[c.attempt-1]
		p.notBefore = max(p.notBefore, r.now+req.RetryAfter.AsDuration())
		if receiverOwns(s.agreement) {
			p.closes = min(p.closes, r.now)
		}
	}
	switch req.Outcome {
	case pb.Outcome_OUTCOME_COMPLETED:
		r.require(!c.cleared || hasFinding(s.after.Operation, pb.FindingKind_FINDING_KIND_CONTRADICTION),
			"G8", "an effect was reported after a denial, and no contradiction was logged")
		c.cleared = false
	case pb.Outcome_OUTCOME_NOT_APPLIED:
		c.cleared, c.turnedAway = true, req.Status == "PERMISSION_DENIED"
	case pb.Outcome_OUTCOME_FAILED:
		for _, other := range r.claims {
			other.cleared = other.cleared || other == c || req.Explicit && other.attempt < c.attempt && r.effects.count == 0
		}
	}
}

func (r *referee) hearVerdict(s step) {
	kind := s.item.GetResolve().GetKind()
	recorded := len(s.after.Operation.GetVerdicts()) > len(s.before.Operation.GetVerdicts())
	found := kind == pb.VerdictKind_VERDICT_KIND_COMPLETED && s.before.Operation.GetEscalated() && s.answer != nil
	if found && len(r.claims) > 0 && !r.inDoubt() && r.outcome != pb.State_STATE_COMPLETED {
		r.require(final(s.after.Operation.GetState()) && hasFinding(s.after.Operation, pb.FindingKind_FINDING_KIND_CONTRADICTION),
			"G8", "an effect was found after a denial, and the operation is not final with a contradiction")
	}
	if recorded && (kind == pb.VerdictKind_VERDICT_KIND_NOT_APPLIED || kind == pb.VerdictKind_VERDICT_KIND_FAILED) {
		r.require(!r.honest() || r.effects.count == 0, "G7", "a verdict that denies a real effect was accepted")
		for _, c := range r.claims {
			c.cleared = true
		}
	}
}

func (r *referee) checkPermit(s step) {
	req, answer, a := s.item.GetRecordAttempt(), s.answer, s.agreement
	r.require(req.Intent == pb.Intent_INTENT_SEND, "G2", "a request that was not to send got a permit")
	state := s.after.Operation.GetState()
	r.require(state == pb.State_STATE_PENDING || state == pb.State_STATE_UNCERTAIN && a.Repeatable != nil,
		"G3", "a send was permitted against the recorded state")
	if r.permit(answer.Permit) != nil {
		return
	}

	r.require(!r.paused(), "the pause", "a permit was issued")
	r.require(len(r.permits) == 0 || !r.brakes.ratioSpent.covers(r.now), "the retry ratio", "a retry was permitted")
	allowed, inRound := sender, uint32(1)
	if len(r.permits) == 0 {
		r.began = r.now
	} else {
		previous := r.permits[len(r.permits)-1]
		r.require(r.now >= previous.closes, "G2", "a permit was issued while an attempt was open")
		r.require(r.now >= previous.notBefore, "G2", "a permit was issued before Retry-After was over")
		r.require(answer.Round == previous.round || previous.round == r.cutShort || r.now >= previous.issued+cooldown<<(r.counted(previous.round)-1),
			"G2", "a round opened before the cooldown was over")
		if receiverOwns(a) && previous.round != r.cutShort {
			allowed = receiver
		}
	}
	for _, p := range r.permits {
		if p.round == answer.Round {
			inRound++
			r.require(r.now < p.issued+a.Budget.AsDuration(), "G2", "a permit was issued after the budget")
		}
	}
	r.require(req.Service == allowed, "G2", "a passive party got a permit")
	r.require(inRound <= a.MaxAttempts && r.counted(answer.Round) <= a.MaxRounds, "G2", "more attempts or rounds were permitted than agreed")
	r.require(int(answer.Attempt) == len(r.permits)+1, "G8", "attempts are not numbered in order")
	r.permits = append(r.permits, &permitted{
		text: answer.Permit, round: answer.Round, issued: r.now, closes: r.now + answer.Duration.AsDuration(),
	})
}

func (r *referee) checkForward(s step) {
	req, live := s.item.GetRecordAttempt(), r.permits[len(r.permits)-1]
	r.require(s.answer.Permit == live.text, "G2", "a hop may forward a permit that is not the live one")
	r.require(live.forwarder == nil || bytes.Equal(live.forwarder, req.Token), "G2", "a hop may forward one permit twice")
	r.require(r.outcome == pb.State_STATE_UNSPECIFIED, "G3", "a hop may forward a request whose outcome is stored")
	live.forwarder = req.Token
}

func (r *referee) checkGrant(s step) {
	req, attempt := s.item.GetClaim(), s.answer.Attempt
	if c := r.claim(req.Token); c != nil {
		r.require(!c.cleared && !c.reported, "G1", "a claim that is over was granted again")
		return
	}
	r.require(!r.paused(), "the pause", "a claim was granted")
	if len(r.permits)+len(r.claims) == 0 {
		r.began = r.now
	}
	r.require(!r.inDoubt() || r.repeatable(r.now+runTimeout), "G1", "a claim was granted with no evidence that the last applied nothing")
	r.require(r.outcome == pb.State_STATE_UNSPECIFIED, "G5", "a claim was granted though the outcome is stored")
	r.require(attempt > r.sealedThrough, "G6", "a permit from before the seal was granted")
	if s.agreement.Sender == sender {
		r.require(len(r.permits) > 0 && r.permits[len(r.permits)-1].text == req.Permit, "G2", "a claim was granted without the live permit")
	}
	r.require(len(r.claims) == 0 || r.claims[len(r.claims)-1].attempt < attempt, "G2", "one permit claimed twice")
	r.claims = append(r.claims, &claimed{token: req.Token, attempt: attempt})
}

// checkPayload compares a request with the first that its side brought.
func (r *referee) checkPayload(s step) {
	first, payload := &r.received, s.item.GetClaim().GetFingerprint().GetDigest()
	if req := s.item.GetRecordAttempt(); req != nil {
		payload = req.Fingerprint.GetDigest()
		if req.Service == sender {
			first = &r.sent
		}
	}
	known := *first
	admitted := slices.ContainsFunc(r.claims, func(c *claimed) bool { return !c.turnedAway })
	if payload != nil && s.agreement.Sender != sender && !admitted && s.before.Operation.GetState() == pb.State_STATE_PENDING {
		// The ID is free only while it rests like this. A cancellation leaves it with its last payload.
		known = nil
	}
	decision := s.answer.GetDecision()
	switch {
	case payload == nil:
	case known == nil && (decision == pb.Decision_DECISION_SEND || decision == pb.Decision_DECISION_GRANTED):
		*first = payload
	case known == nil || bytes.Equal(known, payload):
		r.require(decision != pb.Decision_DECISION_CONFLICT, "G4", "the same payload got a conflict")
	case decision != pb.Decision_DECISION_STALE && s.answer.Reason != pb.Reason_REASON_NO_PERMIT:
		r.require(decision == pb.Decision_DECISION_CONFLICT, "G4", "a different payload got no conflict")
		untouched, err := ledger.Advance(s.before, s.agreement, r.time())
		was, is := untouched.Operation, s.after.Operation
		r.require(err == nil && was.State == is.State && was.VoidThrough == is.VoidThrough && was.EvidenceVersion == is.EvidenceVersion,
			"G4", "a conflict changed the operation")
	}
}

// checkState holds the stored state against the evidence and the effects.
func (r *referee) checkState(s step) {
	state := s.after.Operation.GetState()
	if r.outcome != pb.State_STATE_UNSPECIFIED {
		r.require(state == r.outcome || s.after.Operation == nil, "G5", "a stored outcome changed")
		return
	}
	switch state {
	case pb.State_STATE_PROCESSING, pb.State_STATE_UNCERTAIN:
	case pb.State_STATE_COMPLETED:
		r.require(!r.honest() || r.effects.count > 0, "G5", "the operation is COMPLETED with no effect")
	default:
		r.require(!r.inDoubt(), "G7", "a claim in doubt was written off without evidence")
		r.require(!r.honest() || r.effects.count == 0, "G6", "the state says that nothing applied, but something has")
	}
	if state == pb.State_STATE_NOT_APPLIED {
		r.sealedThrough = uint32(max(len(r.permits), len(r.claims)))
	}
	if final(state) {
		r.outcome, r.settledAt = state, r.now
		for _, result := range []*pb.Result{
			s.item.GetComplete().GetResult(), s.item.GetResolve().GetResult(), s.item.GetRecordAttempt().GetEnding().GetResult(),
		} {
			if result != nil {
				r.original = result
			}
		}
	}
}

func (r *referee) checkReplay(s step) {
	if s.answer.GetDecision() != pb.Decision_DECISION_STORED {
		return
	}
	want := r.original.GetData()
	if r.erased || r.now >= r.settledAt+keepResult {
		want = nil
	}
	r.require(final(r.outcome) && s.answer.State == r.outcome && bytes.Equal(s.answer.Result.GetData(), want),
		"G5", "a replay is not the original outcome")
}

func (r *referee) checkEffect(attempt uint32) {
	if r.honest() {
		r.require(r.effects.count == 1 || r.repeatable(r.now), "G1", "the effect was applied twice")
		r.require(attempt > r.sealedThrough, "G6", "an attempt from before the seal applied")
		r.require(r.outcome != pb.State_STATE_FAILED, "G7", "an operation applied after it was called FAILED")
		r.require(!slices.ContainsFunc(r.claims, func(c *claimed) bool { return c.attempt == attempt && c.cleared }),
			"G7", "a claim applied after a verdict had denied it")
	}
}

func (r *referee) checkView(view *pb.Operation) {
	stored := r.record.Operation.State
	r.require(view.State == stored || stored == pb.State_STATE_PROCESSING && view.State == pb.State_STATE_UNCERTAIN,
		"G6", "Status shows a certain state that is not written")
}

func (r *referee) checkObserved(s step) {
	r.require(s.after.Operation.GetState() != pb.State_STATE_NOT_APPLIED, "G6", "an observed operation, which refuses nothing, was sealed")
	if s.item.GetClaim() != nil || s.item.GetRecordAttempt().GetIntent() == pb.Intent_INTENT_SEND {
		allowed := []pb.Decision{pb.Decision_DECISION_SEND, pb.Decision_DECISION_GRANTED, pb.Decision_DECISION_STALE}
		r.require(slices.Contains(allowed, s.answer.Decision), "observe mode", "a request was held back")
	}
}

func hasFinding(op *pb.Operation, kind pb.FindingKind) bool {
	return slices.ContainsFunc(op.GetFindings(), func(f *pb.Finding) bool { return f.Kind == kind })
}
