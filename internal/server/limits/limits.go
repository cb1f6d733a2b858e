// Package limits holds the bounds and paces that the parts of a server share.
package limits

import (
	"time"

	"google.golang.org/protobuf/proto"
)

// Bounds on one message.
const (
	MessageBytes   = 4 << 20
	BatchItems     = 512
	Proposals      = 2000 // as many as a file may have
	DefaultPage    = 100
	OperationsPage = 1000
	AgreementsPage = 500
	PageBytes      = 1 << 20 // ends a page of a listing early
	Wait           = 30 * time.Second
)

// Bounds on the work under way. Listings and audits are few, to leave database connections for commits.
const (
	CommitJobs     = 1024
	CommitBytes    = 2 << 20  // of small requests, and as much again of large ones
	UnsentBytes    = 16 << 20 // of replies on one connection, past which its calls are refused
	SmallFleet     = 1000     // SDK clients that fit in the allowance
	ResultReads    = 2
	FirstAuditPage = 32 // few, so that an audit soon shows progress
	SweepPage      = 256
	ReindexPages   = 16 // each RefreshEvery
	Listings       = 2
	Audits         = 2
	AuthorPosts    = 10 // from one author to a thread, in any PostWindow
	ThreadPosts    = 60 // from all authors together
	PostWindow     = time.Minute
	StoreTimeout   = 10 * time.Second
	PingTimeout    = 3 * time.Second
)

// Set is the bounds and paces that tests change.
type Set struct {
	// QueuedJobs and QueuedBytes bound the requests accepted and not yet answered.
	QueuedJobs, QueuedBytes int
	Waiters, Followers      int
	// AllowanceBytes bounds connections, calls and small messages together. RoomBytes
	// bounds the large requests, and again the large replies.
	AllowanceBytes, RoomBytes int64
	// TransferFor is how long a client may take over one message while memory is short.
	TransferFor time.Duration
	// KeysPerWriter is how many operations must wait, for each writer at work, before a further one starts.
	KeysPerWriter int

	// RefreshEvery paces pings, and the search for what other servers added to the tokens or a feed.
	RefreshEvery time.Duration
	// WritableFor is how long one check shows that the database can be written, if nothing fails meanwhile.
	WritableFor time.Duration
	// AgreementsEvery paces the search for revisions that other servers stored, and
	// AgreementsFor is how long the copy from one search decides requests.
	AgreementsEvery, AgreementsFor time.Duration
	// SpreadFor is how long a registration waits for every server and client to learn of
	// it. It exceeds AgreementsFor, so no server decides on an older copy afterwards.
	SpreadFor time.Duration
	// SearchFor bounds the search for the records that a change of agreement puts at risk.
	SearchFor time.Duration
	// PollEvery paces the search for other servers' commits, while anybody waits.
	PollEvery  time.Duration
	SweepEvery time.Duration
	// CacheFor is the least time that a record stays cached, and half the most.
	CacheFor time.Duration
	// TrustFor is how long a copy of the tokens admits callers, and so the most that a revocation takes.
	TrustFor time.Duration
	// BacklogFor is how long one count of the uncertain operations serves scrapes.
	BacklogFor time.Duration
}

// Default is the Set of every server outside tests.
var Default = Set{
	QueuedJobs:      8192,
	QueuedBytes:     64 << 20,
	Waiters:         12000,
	Followers:       16384,
	AllowanceBytes:  144 << 20,
	RoomBytes:       12 << 20,
	TransferFor:     10 * time.Second,
	KeysPerWriter:   24,
	RefreshEvery:    time.Second,
	WritableFor:     5 * time.Second,
	AgreementsEvery: 200 * time.Millisecond,
	AgreementsFor:   500 * time.Millisecond,
	SpreadFor:       750 * time.Millisecond,
	SearchFor:       10 * time.Second,
	PollEvery:       100 * time.Millisecond,
	SweepEvery:      250 * time.Millisecond,
	CacheFor:        10 * time.Second,
	TrustFor:        5 * time.Second,
	BacklogFor:      time.Second,
}

// FitPage is the first items: at most size, and few more bytes than PageBytes.
func FitPage[M proto.Message](items []M, size int) []M {
	n := 0
	for bytes := 0; n < min(size, len(items)) && bytes < PageBytes; n++ {
		bytes += proto.Size(items[n])
	}
	return items[:n:n]
}
