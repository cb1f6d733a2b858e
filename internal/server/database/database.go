// Package database is a store as the parts of a server use it: with its health,
// and with the ledger's records in its rows.
package database

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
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
	// writable is when CheckWrite last began, or nil if anything has failed since.
	writable atomic.Pointer[time.Time]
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

// Writable checks that the database can be written, unless it did so within maxAge and nothing has failed since.
func (db *DB) Writable(ctx context.Context, maxAge time.Duration) error {
	if last := db.writable.Load(); last != nil && time.Since(*last) < maxAge {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	db.writable.Store(new(time.Now()))
	err := db.CheckWrite(ctx)
	if err != nil {
		db.writable.Store(nil)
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
		db.writable.Store(nil)
	}
	return err
}

// Unread stands for a result that is too large to be read with its record. It must reach no caller.
var Unread = &pb.Result{Scheme: "unread"}

// Loaded is what a key holds. Without a row, it is the zero value.
type Loaded struct {
	ledger.Record
	DueAt time.Time
	// Size is the length of the operation as stored, and Unread that of the result if it is [Unread].
	Size, Unread int
	Err          error
}

// Records reads as many of the first keys as one read holds, and at least one.
// If the database fails, every key has that error.
func (db *DB) Records(ctx context.Context, keys []store.Key) []Loaded {
	if len(keys) == 0 {
		return nil
	}
	var found []store.Row
	err := db.Try(func() (err error) {
		for {
			found, err = db.Skim(ctx, keys)
			if err != nil || len(found) == len(keys) || store.Bytes(found...) < store.SkimBytes {
				return err
			}
			keys = keys[:max(len(found)*3/4, 1)]
		}
	})
	if err != nil {
		return slices.Repeat([]Loaded{{Err: err}}, len(keys))
	}
	byKey := make(map[store.Key]Loaded, len(found))
	for _, row := range found {
		record, err := Decode(row)
		if row.Unread > 0 && err == nil {
			record.Result = Unread
		}
		byKey[row.Key] = Loaded{record, row.DueAt, len(row.Record), row.Unread, err}
	}
	loaded := make([]Loaded, len(keys))
	for i, key := range keys {
		loaded[i] = byKey[key]
	}
	return loaded
}

// Operations reads all the keys, and returns the operations that exist.
func (db *DB) Operations(ctx context.Context, keys []store.Key) ([]*pb.Operation, error) {
	var operations []*pb.Operation
	for len(keys) > 0 {
		for _, loaded := range db.Records(ctx, keys) {
			if loaded.Err != nil {
				return nil, loaded.Err
			}
			if keys = keys[1:]; loaded.Operation != nil {
				operations = append(operations, loaded.Operation)
			}
		}
	}
	return operations, nil
}
