package ledger

import (
	"encoding/binary"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// tick is the finest time that every store keeps.
const tick = time.Microsecond

// First versions stay under 15 digits, which JSON and spreadsheets keep exact.
const firstVersions = 1 << 46

// decision is a private copy of one record, while one command changes it.
type decision struct {
	op        *pb.Operation
	result    *pb.Result
	agreement *pb.Agreement
	now       time.Time
	// stamp is now, shared by every field that this decision sets.
	stamp  *timestamppb.Timestamp
	random [24]byte
	// pausedStep is the step whose pause holds the operation back, if one does.
	pausedStep string
	// heldUnsent means that the pause kept the operation from its first attempt. "Not applied" would
	// mislead if it is a duplicate, so it is screened as if it had started.
	heldUnsent bool
	ratioSpent bool

	// loaded is the stored version, the newest that anybody can have read.
	loaded int64
	// unseen means that there was no record. op is then a new one, which is stored only if it changes.
	unseen  bool
	changed bool
}

// begin copies the record and applies what its deadlines imply.
func begin(r Record, a *pb.Agreement, key *pb.OperationKey, at Moment) (*decision, error) {
	if reader := r.Operation.GetMinReader(); reader > format {
		return nil, errorf(pb.Reason_REASON_NEWER_RECORD,
			"the operation needs record format %d, and this server knows %d: upgrade it", reader, format)
	}
	d := &decision{result: r.Result, agreement: a, now: clock(r.Operation, at.Now), random: at.Random, loaded: r.Version()}
	d.stamp = timestamppb.New(d.now)
	if r.Operation != nil {
		d.op = copyOperation(r.Operation)
		d.advance()
		return d, nil
	}
	d.unseen = true
	d.op = &pb.Operation{
		Key:        key,
		Revision:   a.GetRevision(),
		MinReader:  firstFormat,
		Version:    int64(binary.BigEndian.Uint64(at.Random[16:]) % firstVersions),
		State:      pb.State_STATE_PENDING,
		CreatedAt:  d.stamp,
		StateSince: d.stamp,
	}
	return d, nil
}

// amend is for a change that no command asks for. It applies the record's deadlines, and then change.
func amend(r Record, a *pb.Agreement, now time.Time, change func(*decision)) (Record, error) {
	d, err := begin(r, a, r.Operation.GetKey(), Moment{Now: now})
	if err != nil {
		return r, err
	}
	change(d)
	return d.record(r), nil
}

// clock keeps a record's log in order when two servers read the time slightly apart.
func clock(op *pb.Operation, now time.Time) time.Time {
	now = now.Truncate(tick)
	if op == nil {
		return now
	}
	return latest(now, op.GetUpdatedAt().AsTime())
}

// roundUp is the first time at which the clock has reached t.
func roundUp(t time.Time) time.Time {
	if t.IsZero() {
		return t
	}
	return t.Add(tick - 1).Truncate(tick)
}

// record is the copy if it changed, and otherwise the original.
func (d *decision) record(original Record) Record {
	if !d.changed {
		return original
	}
	return Record{Operation: d.op, Result: d.result}
}

// touch makes this decision a write.
func (d *decision) touch() {
	if !d.changed {
		d.changed = true
		d.op.Version++
		d.op.UpdatedAt = d.stamp
	}
}

// outdate makes this decision a write that adds evidence. A verdict whose author
// examined an earlier version is then refused.
func (d *decision) outdate() {
	d.touch()
	d.op.EvidenceVersion = d.op.Version
}

func (d *decision) enter(state pb.State) {
	if d.op.State == state {
		return
	}
	d.touch()
	d.op.State, d.op.StateSince = state, d.stamp
	if state == pb.State_STATE_UNCERTAIN {
		d.op.Escalated, d.op.Inspection = true, nil
		if instance := lastClaim(d.op).GetInstance(); instance != "" {
			d.addReferences([]*pb.Reference{{Name: "instance", Value: instance}})
		}
	}
}

// settle makes the operation COMPLETED or FAILED, for good.
func (d *decision) settle(state pb.State, result *pb.Result, tooLarge bool) {
	d.outdate()
	d.enter(state)
	d.endRound(pb.StopReason_STOP_REASON_SETTLED)
	switch {
	case d.op.Erasure != nil:
		d.op.Body = pb.Body_BODY_ERASED
	case !d.agreement.GetStoreResult() || protocol.Observed(d.agreement):
		d.op.Body = pb.Body_BODY_NOT_STORED
	case tooLarge:
		d.op.Body = pb.Body_BODY_TOO_LARGE
	case result == nil:
		d.op.Body = pb.Body_BODY_NOT_STORED
	default:
		d.op.Body, d.result = pb.Body_BODY_STORED, result
	}
}

// reopen returns the operation to PENDING, on evidence that no claim applied.
func (d *decision) reopen() {
	d.enter(pb.State_STATE_PENDING)
	if roundEnded(d.op) {
		d.seal()
	}
}

// seal voids every permit, which is what makes NOT_APPLIED certain.
func (d *decision) seal() {
	d.voidPermits()
	d.enter(pb.State_STATE_NOT_APPLIED)
}

func (d *decision) voidPermits() {
	d.outdate()
	d.op.VoidThrough = lastAttempt(d.op).GetNumber()
}

// admit refuses to open an operation on a retired step.
func (d *decision) admit() error {
	if d.unseen && d.agreement.GetRetired() {
		return errorf(pb.Reason_REASON_RETIRED, "step %s is retired and takes no new operations", d.agreement.GetStep())
	}
	return nil
}

func (d *decision) until(t time.Time) *durationpb.Duration {
	return durationpb.New(max(roundUp(t).Sub(d.now), 0))
}

func (d *decision) passed(t time.Time) bool { return !d.now.Before(t) }

func unknownOperation(key *pb.OperationKey) error {
	return errorf(pb.Reason_REASON_UNKNOWN_OPERATION,
		"step %s has no operation with this ID and scope; that does not prove that nothing applied", key.GetStep())
}

func latest(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}

// earliest takes the zero time for never.
func earliest(a, b time.Time) time.Time {
	if a.IsZero() || !b.IsZero() && b.Before(a) {
		return b
	}
	return a
}

func last[T any](list []*T) *T {
	if len(list) == 0 {
		return nil
	}
	return list[len(list)-1]
}
