// Package database is a store as the parts of a server use it: with its health,
// and with the ledger's records in its rows.
package database

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

// DB is a store, with what the server has learnt of its health.
type DB struct {
	store.Store
	Faults *fault.Reporter
	// Interrupted is set by a failure. The database may come back as an older one, so
	// the committer drops its copies in memory before it clears this.
	Interrupted atomic.Bool
	unusable    atomic.Bool
}

// Ping also notes a database that answers but must not be believed. One that only
// fails to answer stays usable, so that requests resume the moment it does.
func (db *DB) Ping(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, limits.PingTimeout)
	defer cancel()
	err := db.Store.Ping(ctx)
	if err == nil || errors.Is(err, store.ErrStandby) || errors.Is(err, store.ErrNewerSchema) {
		db.unusable.Store(err != nil)
	}
	return err
}

// Usable returns an error while the database is a standby, or from a newer release.
func (db *DB) Usable() error {
	if db.unusable.Load() {
		return fault.ErrUnavailable
	}
	return nil
}

// Try runs a query that many callers share, and notes its failure.
func (db *DB) Try(query func() error) error {
	err := db.Faults.Contain(query)
	if err != nil {
		db.Interrupted.Store(true)
	}
	return err
}

// Loaded is what a key holds. Without a row, it is the zero value.
type Loaded struct {
	ledger.Record
	DueAt time.Time
	// Size is the length of the operation as stored.
	Size int
	Err  error
}

// Records reads the first keys, in their order, until it has about as many bytes as
// one commit takes. If the database fails, every key has that error.
func (db *DB) Records(ctx context.Context, keys []store.Key) []Loaded {
	loaded := make([]Loaded, 0, len(keys))
	for n, bytes, largest := limits.FirstLoad, 0, 1; len(loaded) < len(keys) && n > 0; n = (limits.CommitBytes - bytes) / largest {
		chunk := keys[len(loaded):min(len(loaded)+n, len(keys))]
		var found []store.Row
		err := db.Try(func() (err error) {
			found, err = db.Load(ctx, chunk)
			return err
		})
		if err != nil {
			return slices.Repeat([]Loaded{{Err: err}}, len(keys))
		}
		byKey := make(map[store.Key]Loaded, len(found))
		for _, row := range found {
			record, err := Decode(row)
			byKey[row.Key] = Loaded{record, row.DueAt, len(row.Record), err}
			size := len(row.Record) + len(row.Result)
			bytes, largest = bytes+size, max(largest, size)
		}
		for _, key := range chunk {
			loaded = append(loaded, byKey[key])
		}
	}
	return loaded
}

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
	w.InspectAt, w.Terms = ledger.InspectAt(op), terms(op)
	w.DueAt = RoundUp(ledger.Due(op, a)) // so that no row is due before its record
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

func terms(op *pb.Operation) []int64 {
	var terms []int64
	for _, ref := range op.GetReferences() {
		terms = append(terms, ReferenceTerm(ref))
	}
	if op.GetParent() != nil {
		terms = append(terms, ParentTerm(op.GetParent()))
	}
	if op.GetKey().GetScope() == "" && len(op.GetReceiverFingerprint().GetScopeDigest()) > 0 {
		terms = append(terms, SenderScopeTerm(op.GetKey().GetStep()))
	}
	if op.GetErasure() != nil {
		terms = append(terms, ErasedTerm)
	}
	slices.Sort(terms)
	return slices.Compact(terms)
}

// ErasedTerm marks the operations that were erased.
var ErasedTerm = shortHash("erased")

// SenderScopeTerm marks a step's operations whose scope only their sender knows.
func SenderScopeTerm(step string) int64 { return shortHash("sender scope", step) }

// ReferenceTerm leaves out the name, which a search may not know.
func ReferenceTerm(ref *pb.Reference) int64 { return shortHash("reference", ref.GetValue()) }

// ParentTerm marks an operation's children.
func ParentTerm(key *pb.OperationKey) int64 {
	return shortHash("parent", key.GetStep(), key.GetScope(), key.GetId())
}

// ScopeHash is a scope as a row holds it.
func ScopeHash(scope string) int64 {
	if scope == "" {
		return 0
	}
	return shortHash("scope", scope)
}

// shortHash is never 0. Whatever it finds must be compared again in full.
func shortHash(parts ...string) int64 {
	sum := ident.Sum(parts...)
	return int64(binary.BigEndian.Uint64(sum[:]) | 1)
}
