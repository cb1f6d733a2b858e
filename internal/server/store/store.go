// Package store is the contract between the server and its database.
//
// A store holds no rules. It loads rows, and commits them if their versions
// are unchanged. Records are opaque to it; the other columns exist only
// because some query needs them.
package store

import (
	"context"
	"errors"
	"time"
)

var (
	// ErrStandby means that the database is a standby, whose "not found" cannot be trusted.
	ErrStandby = errors.New("the database is a standby")
	// ErrNewerSchema means that a newer release has migrated the database beyond this one's reach.
	ErrNewerSchema = errors.New("the database is from a newer release")
	// ErrTaken means that another writer reached a journal position first.
	ErrTaken = errors.New("the journal position is taken")
)

// Store is safe for concurrent use. A method that returns nil has synced its
// writes to disk; one that returns any error but ErrTaken may still have committed.
// A limit of zero means no limit.
//
// Where the database has a synchronous standby, a method returns nil only once
// the standby has what it wrote or read. Versions, Due and Backlog do not wait
// for that: they may say where to look, but no answer may rest on them.
//
// While the database holds many dead rows, three polls may lag by up to a minute:
// Backlog, and for a row that was written well after its time, Due and a List of turns.
type Store interface {
	// Now is the database's time, carried forward from the last Ping. It does no I/O.
	Now() time.Time
	// Ping checks that the database answers, is no standby and still admits this
	// release, and sets the clock.
	Ping(ctx context.Context) error
	// CheckWrite finds what would fail every Commit: a full disk, a database that is read-only,
	// a missing right, or a synchronous standby that is away. It changes nothing.
	CheckWrite(ctx context.Context) error
	// Writers is how many concurrent Commits the engine makes good use of.
	Writers() int

	// Load returns the rows that exist, in any order.
	Load(ctx context.Context, keys []Key) ([]Row, error)
	// Skim is Load in bounded memory. It leaves out each result over SmallResult, and
	// stops at the row that takes it to SkimBytes. Only fewer bytes prove a key absent.
	Skim(ctx context.Context, keys []Key) ([]Row, error)
	// Versions is Load without the records and results.
	Versions(ctx context.Context, keys []Key) (map[Key]int64, error)
	// Commit applies each write whose expected version still holds, and reports
	// which did. A key appears at most once.
	Commit(ctx context.Context, writes []Write) ([]bool, error)
	// Due returns up to limit keys whose DueAt is not after now, earliest first.
	Due(ctx context.Context, now time.Time, limit int) ([]Key, error)
	// List returns the rows that match, without their results.
	List(ctx context.Context, query Query) ([]Row, error)
	// Backlog counts the rows that have an InspectAt and are not [Unattended], by step.
	Backlog(ctx context.Context) ([]Backlog, error)
	// Settlements reads a step's feed after a position. Positions rise in commit
	// order, so a reader that resumes misses nothing.
	Settlements(ctx context.Context, step string, after uint64, limit int) ([]Entry, error)
	// FeedEnd is the last position that a step's feed has used, or 0.
	FeedEnd(ctx context.Context, step string) (uint64, error)

	// Append adds all the entries or, with ErrTaken, none.
	Append(ctx context.Context, entries []Entry) error
	// Read returns up to limit entries of a journal after a position, in order.
	Read(ctx context.Context, journal string, after uint64, limit int) ([]Entry, error)
	// Last returns a journal's newest entry, or the zero Entry if it has none.
	Last(ctx context.Context, journal string) (Entry, error)
	// Swap replaces the entry at a position with one at the next, so that a journal can
	// hold a value and no history. It fails with ErrTaken if that entry is gone.
	Swap(ctx context.Context, journal string, position uint64, data []byte) error

	// Close releases the connections.
	Close() error
}

// The bounds of Skim, in bytes.
const (
	SmallResult = 4 << 10
	SkimBytes   = 2 << 20
)

// Key is a hash of an operation's identity.
type Key [16]byte

// Row is one stored operation. Times are kept to the microsecond.
type Row struct {
	Key       Key
	Version   int64
	CreatedAt time.Time
	// DueAt is when the sweeper must look at the row. Zero: never.
	DueAt time.Time
	// InspectAt is when a verifier may next take a turn. Zero unless the row is uncertain.
	InspectAt time.Time
	// Record is the serialized operation.
	Record []byte
	// Result is the serialized result, or nil.
	Result []byte
	// Unread is the length of a result that Skim left out.
	Unread int
}

// Bytes is how much of records and results the rows hold.
func Bytes(rows ...Row) (n int) {
	for i := range rows {
		n += len(rows[i].Record) + len(rows[i].Result)
	}
	return n
}

// Unattended marks an uncertain row that waits for no person. It is the bit of
// Findings that no kind of finding has.
const Unattended int32 = 1

// Urgency sorts the verifiers' turns into queues, so that a backlog in one holds up no other.
type Urgency int32

// The urgencies. A row that is not uncertain has Low.
const (
	Low Urgency = iota
	Medium
	High
)

// Write creates, changes or deletes one row.
type Write struct {
	Row
	// Expected is the version that must be stored. 0: there must be no row.
	Expected int64
	// Delete removes the row, with its terms and settlements.
	Delete bool
	// KeepResult leaves the stored result as it is, whatever Result holds.
	KeepResult bool

	// Step and Scope, like CreatedAt, never change. Scope is a hash, or 0 for
	// the empty scope, which spares those rows an index.
	Step  string
	Scope int64
	// State is the number of a retryledger.v1.State.
	State int32
	// Findings has bit n set for each kind n of finding in the record.
	Findings int32
	// Urgency is that of the turn at InspectAt.
	Urgency Urgency
	// Terms are the hashes by which the row can be searched. Most rows have none.
	Terms []int64

	// Settlements are added to the step's feed if, and as, the write is applied.
	Settlements [][]byte
}

// Query selects rows in the order of (CreatedAt, Key). Zero fields match everything.
type Query struct {
	Step   string
	Scope  *int64
	States []int32
	// Findings matches rows that share a bit with it.
	Findings int32
	// Attended leaves out the rows that are [Unattended].
	Attended bool
	Term     *int64
	// AnyTerm matches rows that have one of them. It gives up the order, so that a term which
	// millions of rows share costs no more than the limit. It excludes Term and After.
	AnyTerm []int64
	// Unindexed matches rows whose Terms may be incomplete, as an older release wrote them last. It misses
	// one that this release had left with no terms, and neither FAILED, NOT_APPLIED nor UNCERTAIN.
	Unindexed bool
	// Scoped matches rows with any scope but the empty one.
	Scoped bool
	// From is inclusive and Before exclusive.
	From, Before time.Time
	// InspectBy matches uncertain rows whose InspectAt is not after it.
	InspectBy time.Time
	// Urgencies matches rows that have one of them, and orders by InspectAt in
	// place of CreatedAt. It needs Step and InspectBy, and excludes Term.
	Urgencies []Urgency
	// InspectFrom matches rows whose InspectAt is not before it.
	InspectFrom time.Time

	Descending bool
	// After is the last row of the previous page.
	After *Cursor
	Limit int
	// MaxBytes ends the page at the row that takes it to so many bytes.
	MaxBytes int
}

// Advance moves the query past a page that it returned, and reports whether another may follow.
func (q *Query) Advance(page []Row) bool {
	if n := len(page); n > 0 {
		q.After = new(q.CursorAt(page[n-1]))
	}
	return len(page) == q.Limit || q.MaxBytes > 0 && Bytes(page...) >= q.MaxBytes
}

// CursorAt is a row's place in the query's order.
func (q *Query) CursorAt(row Row) Cursor {
	if len(q.Urgencies) > 0 {
		return Cursor{row.InspectAt, row.Key}
	}
	return Cursor{row.CreatedAt, row.Key}
}

// Cursor is a row's place in a listing.
type Cursor struct {
	Time time.Time
	Key  Key
}

// Backlog is one step's uncertain operations.
type Backlog struct {
	Step   string
	Count  int64
	Oldest time.Time
}

// Entry is one item of an append-only sequence. The agreements, each thread and
// the tokens are journals, whose writers choose the next position: two that
// decided on the same view cannot both succeed.
type Entry struct {
	// Journal names the sequence. For a settlement it is the step.
	Journal string
	// Position counts from 1.
	Position uint64
	Data     []byte
}
