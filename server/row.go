package server

import (
	"context"
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/ledger"
)

// firstLoad is how many rows are read before anything is known of their size.
const firstLoad = 32

var errCollision = fmt.Errorf("%w: a row holds another operation than its key names", errDamaged)

// load reads the rows of the first keys, in their order, until it has about
// maxPassBytes. A missing row is the zero Row. Its error is public.
func (s *Server) load(ctx context.Context, keys []store.Key) ([]store.Row, error) {
	rows := make([]store.Row, 0, len(keys))
	for n, bytes, largest := firstLoad, 0, 1; len(rows) < len(keys) && n > 0; n = (maxPassBytes - bytes) / largest {
		chunk := keys[len(rows):min(len(rows)+n, len(keys))]
		var found []store.Row
		err := s.contain(func() (err error) {
			found, err = s.store.Load(ctx, chunk)
			return err
		})
		if err != nil {
			s.interrupted.Store(true)
			return nil, s.public(err)
		}
		byKey := make(map[store.Key]store.Row, len(found))
		for _, row := range found {
			byKey[row.Key] = row
			size := len(row.Record) + len(row.Result)
			bytes, largest = bytes+size, max(largest, size)
		}
		for _, key := range chunk {
			rows = append(rows, byKey[key])
		}
	}
	return rows, nil
}

// decode reads a row. The zero Row is the zero Record.
func decode(row store.Row) (ledger.Record, error) {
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
		return ledger.Record{}, fmt.Errorf("%w: row %x: %w", errDamaged, row.Key, err)
	case r.Version() != row.Version:
		return ledger.Record{}, fmt.Errorf("%w: row %x and its record differ in version", errDamaged, row.Key)
	}
	return r, nil
}

// encode is the write that turns before into after.
func encode(key store.Key, before, after ledger.Record, a *pb.Agreement) (w store.Write, err error) {
	w.Key, w.Expected = key, before.Version()
	op := after.Operation
	if op == nil {
		w.Delete = true
		return w, nil
	}
	w.Version, w.CreatedAt = op.GetVersion(), op.GetCreatedAt().AsTime()
	w.Step, w.Scope, w.State = op.GetKey().GetStep(), scopeHash(op.GetKey().GetScope()), int32(op.GetState())
	w.InspectAt, w.Terms = ledger.InspectAt(op), terms(op)
	w.DueAt = roundUp(ledger.Due(op, a)) // so that no row is due before its record
	for _, f := range op.GetFindings() {
		w.Findings |= findingBit(f.GetKind())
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

// roundUp is the first time from t on that a store can hold.
func roundUp(t time.Time) time.Time { return t.Add(time.Microsecond - 1).Truncate(time.Microsecond) }

func findingBit(kind pb.FindingKind) int32 { return 1 << uint32(kind) }

func terms(op *pb.Operation) []int64 {
	var terms []int64
	for _, ref := range op.GetReferences() {
		terms = append(terms, referenceTerm(ref))
	}
	if op.GetParent() != nil {
		terms = append(terms, parentTerm(op.GetParent()))
	}
	if op.GetKey().GetScope() == "" && len(op.GetReceiverFingerprint().GetScopeDigest()) > 0 {
		terms = append(terms, senderScopeTerm(op.GetKey().GetStep()))
	}
	if op.GetErasure() != nil {
		terms = append(terms, erasedTerm)
	}
	slices.Sort(terms)
	return slices.Compact(terms)
}

var erasedTerm = shortHash("erased")

// senderScopeTerm marks a step's operations whose scope only their sender knows.
func senderScopeTerm(step string) int64 { return shortHash("sender scope", step) }

// referenceTerm leaves out the name, which a search may not know.
func referenceTerm(ref *pb.Reference) int64 { return shortHash("reference", ref.GetValue()) }

func parentTerm(key *pb.OperationKey) int64 {
	return shortHash("parent", key.GetStep(), key.GetScope(), key.GetId())
}

func scopeHash(scope string) int64 {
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
