package server

import "time"

// Bounds on one message.
const (
	maxMessageBytes = 4 << 20
	maxBatchItems   = 512
	maxProposals    = 1000
	// maxPageBytes ends a page of a listing early.
	maxPageBytes = 1 << 20
	maxWait      = 30 * time.Second
)

// Bounds on the work under way.
const (
	// One commit takes at most this many requests, and stops at this many bytes.
	maxPassJobs  = 1024
	maxPassBytes = 8 << 20
	// eagerWriters commit whatever is ready, however little.
	eagerWriters = 2
	// maxListings leaves database connections for commits.
	maxListings = 2
	// maxFeedPages bounds the places in feeds that are waited at, as each costs a query.
	maxFeedPages = 1024
	// maxCacheBytes bounds each of the cache's two generations.
	maxCacheBytes = 12 << 20

	storeTimeout = 10 * time.Second
	stopTimeout  = 20 * time.Second
)

// limits are the bounds and paces that tests change.
type limits struct {
	// queuedJobs and queuedBytes bound the requests accepted and not yet answered.
	queuedJobs, queuedBytes int
	waiters, followers      int
	// linesPerWriter is how many operations must wait, for each writer at work, before a further one starts.
	linesPerWriter int

	// refreshEvery paces pings, and the search for what other servers added to the tokens or a feed.
	refreshEvery time.Duration
	// agreementsEvery paces the search for revisions that other servers stored, and
	// agreementsFor is how long the copy from one search decides requests.
	agreementsEvery, agreementsFor time.Duration
	// spreadFor is how long a registration waits for every server and client to learn of
	// it. It exceeds agreementsFor, so no server decides on an older copy afterwards.
	spreadFor time.Duration
	// searchFor bounds the search for the records that a change of agreement puts at risk.
	searchFor time.Duration
	// pollEvery paces the search for other servers' commits, while anybody waits.
	pollEvery  time.Duration
	sweepEvery time.Duration
	// cacheFor is the least time that a record stays cached, and half the most.
	cacheFor time.Duration
	// trustFor is how long a copy of the tokens admits callers, and so the most that a revocation takes.
	trustFor time.Duration
	// backlogFor is how long one count of the uncertain operations serves scrapes.
	backlogFor time.Duration
}

var defaultLimits = limits{
	queuedJobs:      8192,
	queuedBytes:     64 << 20,
	waiters:         12000,
	followers:       4096,
	linesPerWriter:  24,
	refreshEvery:    time.Second,
	agreementsEvery: 200 * time.Millisecond,
	agreementsFor:   500 * time.Millisecond,
	spreadFor:       750 * time.Millisecond,
	searchFor:       10 * time.Second,
	pollEvery:       100 * time.Millisecond,
	sweepEvery:      250 * time.Millisecond,
	cacheFor:        10 * time.Second,
	trustFor:        5 * time.Second,
	backlogFor:      time.Second,
}

// streams bounds the calls on one connection. Waits alone can never fill it, or
// they would hold up the Complete that they wait for.
func (l limits) streams() uint32 { return uint32(l.waiters + l.followers + l.queuedJobs) }
