package database

import (
	"fmt"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

// ErrCollision means that two operations have one hash, or that a row was moved.
var ErrCollision = fmt.Errorf("%w: a row holds another operation than its key names", fault.ErrDamaged)

// Decode reads a row. The zero Row is the zero Record.
func Decode(row store.Row) (ledger.Record, error) {
	if row.Version == 0 {
		return ledger.Record{}, nil
	}
	r := ledger.Record{Operation: &pb.Operation{}}
	err := proto.Unmarshal(row.Record, r.Operation)
	if err == nil && (row.Result != nil || r.Operation.GetBody() == pb.Body_BODY_STORED) {
		r.Result = &pb.Result{}
		err = proto.Unmarshal(row.Result, r.Result)
	}
	switch {
	case err != nil:
		return ledger.Record{}, fmt.Errorf("%w: row %x: %w", fault.ErrDamaged, row.Key, err)
	case r.Version() != row.Version:
		return ledger.Record{}, fmt.Errorf("%w: row %x and its record differ in version", fault.ErrDamaged, row.Key)
	}
	return r, nil
}

// Encode is the write that turns before into after.
func Encode(key store.Key, before, after ledger.Record, a *pb.Agreement) (w store.Write, err error) {
	w.Key, w.Expected = key, before.Version()
	op := after.Operation
	if op == nil {
		w.Delete = true
		return w, nil
	}
	w.Version, w.CreatedAt = op.GetVersion(), op.GetCreatedAt().AsTime()
	w.Step, w.Scope, w.State = op.GetKey().GetStep(), ScopeHash(op.GetKey().GetScope()), int32(op.GetState())
	w.InspectAt, w.Urgency = nextTurn(op, a)
	w.Terms = terms(op, a)
	w.DueAt = ledger.Due(op, a)
	for _, f := range op.GetFindings() {
		w.Findings |= FindingBit(f.GetKind())
	}
	if ledger.ObservedDoubt(op, a) {
		w.Findings |= store.Unattended
	}
	w.KeepResult = before.Operation != nil && after.Result == before.Result
	if !w.KeepResult && after.Result != nil {
		if w.Result, err = proto.Marshal(after.Result); err != nil {
			return w, err
		}
	}
	w.Record, err = proto.Marshal(op)
	return w, err
}

// RoundUp is the first time from t on that a store can hold.
func RoundUp(t time.Time) time.Time { return t.Add(time.Microsecond - 1).Truncate(time.Microsecond) }

// FindingBit is a kind's bit in a row's Findings.
func FindingBit(kind pb.FindingKind) int32 { return 1 << uint32(kind) }
