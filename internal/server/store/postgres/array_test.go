package postgres

import (
	"fmt"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/statement"
)

// pgxUpdateArgs is updateArgs in the fastest arrays that pgx has.
func pgxUpdateArgs(writes []*store.Write) []any {
	return []any{
		column(writes, func(w *store.Write) pgtype.UUID { return uuid(w.Key) }),
		column(writes, func(w *store.Write) int64 { return w.Version }),
		column(writes, func(w *store.Write) pgtype.Timestamptz { return nullTime(w.DueAt) }),
		column(writes, func(w *store.Write) pgtype.Timestamptz { return nullTime(w.InspectAt) }),
		column(writes, func(w *store.Write) int32 { return w.Findings }),
		column(writes, func(w *store.Write) int32 { return w.State }),
		column(writes, rareStateOf),
		column(writes, func(w *store.Write) bool { return statement.InFlight(w.State) }),
		column(writes, func(w *store.Write) pgtype.Text { return pgtype.Text{String: termsOf(w), Valid: statement.Stamped(w)} }),
		column(writes, func(w *store.Write) int32 { return int32(w.Urgency) }),
		column(writes, func(w *store.Write) bool { return w.KeepResult }),
		column(writes, expectedOf),
		column(writes, resultOf),
		column(writes, func(w *store.Write) []byte { return w.Record }),
	}
}

// BenchmarkArrays encodes the arguments of one commit's update, with our arrays and with pgx's.
func BenchmarkArrays(b *testing.B) {
	update := &pgconn.StatementDescription{ParamOIDs: []uint32{
		pgtype.UUIDArrayOID, pgtype.Int8ArrayOID, pgtype.TimestamptzArrayOID, pgtype.TimestamptzArrayOID,
		pgtype.Int4ArrayOID, pgtype.Int4ArrayOID, pgtype.Int4ArrayOID, pgtype.BoolArrayOID,
		pgtype.TextArrayOID, pgtype.Int4ArrayOID, pgtype.BoolArrayOID, pgtype.Int8ArrayOID, pgtype.ByteaArrayOID, pgtype.ByteaArrayOID,
	}}
	for _, size := range []int{8, 128} {
		var writes []*store.Write
		for i := range size {
			row := store.Row{Key: store.Key{byte(i)}, Version: 3, DueAt: time.Now(), Record: make([]byte, 400), Result: make([]byte, 100)}
			writes = append(writes, &store.Write{Row: row, Expected: 2, State: 3})
		}
		run := func(name string, types *pgtype.Map, args func([]*store.Write) []any) {
			b.Run(fmt.Sprintf("writes=%d/%s", size, name), func(b *testing.B) {
				b.ReportAllocs()
				var builder pgx.ExtendedQueryBuilder
				for b.Loop() {
					if err := builder.Build(types, update, args(writes)); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
		ours := pgtype.NewMap()
		if err := acceptArrays(ours); err != nil {
			b.Fatal(err)
		}
		run("ours", ours, updateArgs)
		run("pgx", pgtype.NewMap(), pgxUpdateArgs)
	}
}
