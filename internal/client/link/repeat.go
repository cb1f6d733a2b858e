package link

import (
	"context"
	"errors"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/backoff"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

const (
	firstPause   = 20 * time.Millisecond
	longestPause = time.Second
	// overloadRetries is how many refused requests a second may be repeated, so
	// that the SDK cannot feed the overload. Work already claimed is exempt.
	overloadRetries = 100
	// MaxWait is the longest that the ledger holds a waiting call.
	MaxWait = 30 * time.Second
)

// Transient reports whether the ledger may answer the same request later.
func Transient(err error) bool {
	switch status.Code(err) {
	case codes.Unavailable, codes.DeadlineExceeded:
		return true
	case codes.OK:
		return false
	default:
		return rpcerr.Reason(err) == pb.Reason_REASON_OVERLOADED || brokeOff(err) ||
			errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)
	}
}

// RefusesToken reports the refusal of a token, which may yet be replaced.
func RefusesToken(err error) bool { return status.Code(err) == codes.Unauthenticated }

// Mendable is [Transient] or [RefusesToken]. A report is worth keeping through either.
func Mendable(err error) bool { return Transient(err) || RefusesToken(err) }

// brokeOff reports a call that something on the way ended before the ledger's status came. gRPC
// gives such a call the code of a real failure, such as Internal, so only its text tells them apart.
func brokeOff(err error) bool {
	e := rpcerr.From(err)
	says := func(text string) bool { return strings.Contains(e.Message, text) }
	return e.Reason == pb.Reason_REASON_UNSPECIFIED &&
		(says("terminated by RST_STREAM") || says("without sending trailers") || says("unexpected HTTP status code received from server: 5"))
}

// Do sends one request until the ledger answers it or ctx ends. Repeating is
// safe, because every write carries its token.
func (l *Link) Do(ctx context.Context, item *pb.BatchItem) (*pb.BatchResult, error) {
	return l.DoBy(ctx, time.Time{}, item)
}

// DoBy is Do, but also ends at the deadline, unless that is zero.
func (l *Link) DoBy(ctx context.Context, deadline time.Time, item *pb.BatchItem) (*pb.BatchResult, error) {
	var (
		result *pb.BatchResult
		shed   error
	)
	err := l.repeat(ctx, deadline, func() (err error) {
		result, err = l.TryBy(ctx, deadline, item)
		if err != nil && rpcerr.Reason(err) == pb.Reason_REASON_OVERLOADED && protocol.Opens(item) && !l.retries.Allow() {
			shed, err = err, nil
		}
		return err
	})
	if shed != nil {
		return nil, shed
	}
	return result, err
}

// repeat calls try until it gets past transient errors, ctx ends or the deadline passes.
// The error then is the ledger's last, which says more than the context's.
func (l *Link) repeat(ctx context.Context, deadline time.Time, try func() error) error {
	cause := try()
	if !Transient(cause) {
		return cause
	}
	ctx, cancel := withDeadline(ctx, deadline)
	defer cancel()
	for n := uint32(0); BackOff(ctx, n, cause) && l.life.Err() == nil; n++ {
		err := try()
		if !Transient(err) {
			return err
		}
		if ctx.Err() == nil && timeLeft(deadline) > 0 {
			cause = err
		}
	}
	return cause
}

// BackOff pauses after a transient error that n others came before. It reports false if ctx ends first.
func BackOff(ctx context.Context, n uint32, err error) bool {
	return Sleep(ctx, rpcerr.From(err).RetryAfter+backoff.Jitter(backoff.Doubled(firstPause, n, longestPause)))
}

// Wait returns once the operation's version differs from version, or after d at most.
func (l *Link) Wait(ctx context.Context, key *pb.OperationKey, service string, version int64, d time.Duration) {
	if d <= 0 {
		return
	}
	d = min(d, MaxWait)
	call, cancel := context.WithTimeout(ctx, d+callTimeout)
	defer cancel()
	req := &pb.StatusRequest{Key: key, Service: service, KnownVersion: version, Wait: durationpb.New(d)}
	if _, err := l.Ledger.Status(call, req); err != nil {
		// The caller asks again next, and that must not become a busy loop.
		Sleep(ctx, min(d, backoff.Jitter(longestPause/2)))
	}
}

// Sleep pauses for d, and reports false if ctx ends first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Pause sleeps for about a second, differently on each replica.
func Pause(ctx context.Context) bool { return Sleep(ctx, backoff.Jitter(longestPause)) }
