package postgres

import (
	"encoding/binary"
	"fmt"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/retryledger/retryledger/internal/server/store"
)

// An array appends one column of many writes, in PostgreSQL's binary format.
// pgx's own arrays box and plan every element: BenchmarkArrays compares the two.
type array func(buf []byte) []byte

// An element is a type that arrays hold. Its put appends a length and a value.
type element[T any] struct {
	oid uint32
	put func(buf []byte, value T) []byte
}

var (
	uuids = element[store.Key]{pgtype.UUIDOID, func(buf []byte, key store.Key) []byte { return putBytes(buf, key[:]) }}
	int4s = element[pgtype.Int4]{pgtype.Int4OID, func(buf []byte, n pgtype.Int4) []byte {
		if !n.Valid {
			return putNull(buf)
		}
		return put32(put32(buf, 4), n.Int32)
	}}
	int8s = element[int64]{pgtype.Int8OID, putInt8}
	bools = element[bool]{pgtype.BoolOID, func(buf []byte, b bool) []byte {
		if b {
			return append(put32(buf, 1), 1)
		}
		return append(put32(buf, 1), 0)
	}}
	// In the next three, the zero value is NULL.
	byteas = element[[]byte]{pgtype.ByteaOID, putBytes}
	texts  = element[string]{pgtype.TextOID, func(buf []byte, s string) []byte {
		if s == "" {
			return putNull(buf)
		}
		return putBytes(buf, []byte(s))
	}}
	times = element[time.Time]{pgtype.TimestamptzOID, func(buf []byte, t time.Time) []byte {
		if t.IsZero() {
			return putNull(buf)
		}
		return putInt8(buf, t.UnixMicro()-epoch)
	}}
)

// epoch is where PostgreSQL counts microseconds from.
var epoch = time.Date(2000, time.January, 1, 0, 0, 0, 0, time.UTC).UnixMicro()

func (e element[T]) of(writes []*store.Write, field func(*store.Write) T) array {
	return func(buf []byte) []byte {
		const dimensions, mayHoldNull, lowerBound = 1, 1, 1
		for _, n := range [...]int32{dimensions, mayHoldNull, int32(e.oid), int32(len(writes)), lowerBound} {
			buf = put32(buf, n)
		}
		for _, w := range writes {
			buf = e.put(buf, field(w))
		}
		return buf
	}
}

// reserving makes room for a statement's arguments first, so that they are not copied as they grow.
func (a array) reserving(writes []*store.Write) array {
	const smallColumns = 192
	size := 2 * smallColumns
	for _, w := range writes {
		size += smallColumns + len(w.Record) + len(w.Result)
	}
	return func(buf []byte) []byte { return a(slices.Grow(buf, size)) }
}

func put32(buf []byte, n int32) []byte { return binary.BigEndian.AppendUint32(buf, uint32(n)) }

func putNull(buf []byte) []byte { return put32(buf, -1) }

func putInt8(buf []byte, n int64) []byte {
	return binary.BigEndian.AppendUint64(put32(buf, 8), uint64(n))
}

func putBytes(buf, value []byte) []byte {
	if value == nil {
		return putNull(buf)
	}
	return append(put32(buf, int32(len(value))), value...)
}

// acceptArrays lets a connection take an array as an argument.
func acceptArrays(types *pgtype.Map) error {
	for _, name := range []string{"_uuid", "_int4", "_int8", "_bool", "_bytea", "_text", "_timestamptz"} {
		t, ok := types.TypeForName(name)
		if !ok {
			return fmt.Errorf("pgx does not know the type %s", name)
		}
		types.RegisterType(&pgtype.Type{Name: t.Name, OID: t.OID, Codec: arrayCodec{t.Codec}})
	}
	return nil
}

type arrayCodec struct{ pgtype.Codec }

func (c arrayCodec) PlanEncode(types *pgtype.Map, oid uint32, format int16, value any) pgtype.EncodePlan {
	if _, ok := value.(array); ok && format == pgtype.BinaryFormatCode {
		return arrayPlan{}
	}
	return c.Codec.PlanEncode(types, oid, format, value)
}

type arrayPlan struct{}

func (arrayPlan) Encode(value any, buf []byte) ([]byte, error) { return value.(array)(buf), nil }
