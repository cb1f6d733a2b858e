package ledger

import (
	"cmp"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// With refuse_duplicates, an operation may not start while a twin is unanswered.
// No transaction spans two records, so it is screened first:
//
//  1. It commits a screening, which lets twins find it, in place of its permit or claim.
//  2. The server reads its twins. An unanswered one refuses it. One that is being screened
//     too is waited for, or else has its screening withdrawn by a write to its record.
//  3. It starts, if its own screening still stands.
//
// Of two twins, the later to commit step 1 sees the other in step 2, so at most one starts.
// A crash leaves only a screening, which the next twin withdraws.
//
// A refusal outlasts the twin's answer. The refused caller was told uncertain, so it may well call again.
// If the twin applies nothing, one ID that it refused may run in its place, and then refuses the twin and the others for good.

// screeningPatience is how long a screening goes before those that began after it.
const screeningPatience = time.Second

// mustScreen reports whether the command may not start the operation, or not yet.
func (d *decision) mustScreen(c Command) bool {
	cleared := d.op.Screening != nil && d.op.Screening.Version == c.screened && c.duplicateOf == ""
	return d.agreement.GetRefuseDuplicates() && !protocol.Observed(d.agreement) && !cleared
}

// noteStart keeps what a twin will know the operation by.
func (d *decision) noteStart(c Command) {
	d.op.Screening = nil
	if likenesses := c.likenesses(); len(likenesses) > 0 {
		d.op.Likenesses = likenesses
	}
	if c.duplicateOf != "" {
		d.logDuplicate(c)
	}
}

func (d *decision) logDuplicate(c Command) {
	token := c.item.GetRecordAttempt().GetToken()
	if claim := c.item.GetClaim(); claim != nil {
		token = claim.GetToken()
	}
	d.logFinding(pb.FindingKind_FINDING_KIND_DUPLICATE, d.agreement.GetSender(), 0, token)
	if d.op.DuplicateOf != c.duplicateOf {
		d.touch()
		d.op.DuplicateOf = c.duplicateOf
	}
}

// screen decides, in place of a start, that the command is a duplicate or that its twins must be read.
func screen(r Record, a *pb.Agreement, c Command, at Moment) (Record, *pb.BatchResult, error) {
	likenesses := c.likenesses()
	if len(likenesses) == 0 {
		return r, nil, badRequest("step %s refuses duplicates, but this request cannot be compared with others apart from its ID", a.GetStep())
	}
	d, err := begin(r, a, c.key, at)
	if err != nil {
		return r, nil, err
	}
	answer := &pb.Answer{Decision: pb.Decision_DECISION_WAIT, Reason: pb.Reason_REASON_DUPLICATE}
	switch same := slices.EqualFunc(d.op.Likenesses, likenesses, func(a, b *pb.Likeness) bool { return proto.Equal(a, b) }); {
	case c.duplicateOf != "":
		d.logDuplicate(c)
		d.withdraw()
		// The state is left out, so that no client takes the work for not applied.
		answer.Decision, answer.DuplicateOf = pb.Decision_DECISION_UNCERTAIN, c.duplicateOf
	case d.op.Screening == nil || !same:
		d.touch()
		if !overlap(RequestHashesOf(d.op), c.RequestHashes()) {
			d.op.DuplicateOf = "" // It was another request that was refused.
		}
		d.op.Likenesses, d.op.Screening = likenesses, &pb.Screening{Since: d.stamp, Version: d.op.Version}
		// An older server would rewrite the row without what its twins find it by.
		d.op.MinReader = max(d.op.MinReader, screenedFormat)
	}
	answer.Version, answer.Attempt = d.op.Version, lastAttempt(d.op).GetNumber()
	if c.item.GetClaim() != nil {
		return d.record(r), &pb.BatchResult{Response: &pb.BatchResult_Claim{Claim: &pb.ClaimResponse{Answer: answer}}}, nil
	}
	return d.record(r), &pb.BatchResult{Response: &pb.BatchResult_RecordAttempt{RecordAttempt: &pb.RecordAttemptResponse{Answer: answer}}}, nil
}

func (d *decision) withdraw() {
	if d.op.Screening != nil {
		d.touch()
		d.op.Screening = nil
	}
}

// AwaitsScreening reports a result that is no answer yet. Once the record is committed, the
// caller must read the operation's twins and decide the command again: see [Command.Screened].
func AwaitsScreening(result *pb.BatchResult) bool {
	answer := cmp.Or(result.GetRecordAttempt().GetAnswer(), result.GetClaim().GetAnswer())
	return answer.GetDecision() == pb.Decision_DECISION_WAIT && answer.GetReason() == pb.Reason_REASON_DUPLICATE
}

// RequestHashes are those by which the command's twins are found.
func (c Command) RequestHashes() []RequestHash { return requestHashes(c.key, c.likenesses()) }

// RequestHashesOf are those by which op's twins are found.
func RequestHashesOf(op *pb.Operation) []RequestHash { return requestHashes(op.Key, op.Likenesses) }

// FoundBy are the hashes by which twins must be able to find op. There are none once it can refuse no twin.
func FoundBy(op *pb.Operation, a *pb.Agreement) []RequestHash {
	if !a.GetRefuseDuplicates() || op.Screening == nil && !replacesTwin(op) && !unansweredUntil(op, a).After(op.GetUpdatedAt().AsTime()) {
		return nil
	}
	return RequestHashesOf(op)
}

// replacesTwin reports an operation that was refused as a duplicate, and has started since.
func replacesTwin(op *pb.Operation) bool { return op.DuplicateOf != "" && protocol.MayHaveEffect(op) }

// TookPlaceOf reports whether the twin other has started in place of op, or of the twin that refused them both.
func TookPlaceOf(other, op *pb.Operation) bool {
	return replacesTwin(other) && (other.DuplicateOf == op.GetKey().GetId() || other.DuplicateOf == op.GetDuplicateOf())
}

// Standing is what another operation means for one that is being screened.
type Standing int

const (
	// Harmless is no twin, or one that is idle or answered.
	Harmless Standing = iota
	// Unanswered is a twin of which the operation is a duplicate.
	Unanswered
	// Ahead is a twin whose own screening must be waited for.
	Ahead
	// Behind is a twin to which [Withdraw] must be applied.
	Behind
)

// StandingOf judges other, which began under a, for a command whose operation is own. That is nil in observe mode.
func (c Command) StandingOf(other *pb.Operation, a *pb.Agreement, own *pb.Operation, now time.Time) Standing {
	twin := overlap(FoundBy(other, a), c.RequestHashes())
	since := other.GetScreening().GetSince().AsTime()
	switch {
	case !twin || other.Key.GetId() == c.key.GetId():
		return Harmless
	case unansweredUntil(other, a).After(clock(other, now)), TookPlaceOf(other, own):
		return Unanswered
	case other.Screening == nil:
		return Harmless
	case now.Sub(since) < screeningPatience && cmp.Or(since.Compare(own.GetScreening().GetSince().AsTime()), cmp.Compare(other.Key.GetId(), c.key.GetId())) < 0:
		return Ahead
	}
	return Behind
}

// Withdraw ends a record's screening, so that it cannot start without another.
func Withdraw(r Record, a *pb.Agreement, now time.Time) (Record, error) {
	return amend(r, a, now, (*decision).withdraw)
}

// Screened gives a command what was found after the screening own was committed: the ID of a twin that is
// [Unanswered], or that refused it before and may have applied. It is "" if none is [Ahead] and all [Behind] were withdrawn.
func (c Command) Screened(own *pb.Screening, duplicateOf string) Command {
	c.screened, c.duplicateOf = own.GetVersion(), duplicateOf
	return c
}
