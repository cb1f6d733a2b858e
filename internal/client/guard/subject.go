package guard

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/trace"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
)

const (
	// maxStale bounds the corrections of one request: its revision, then its key.
	maxStale = 3
	// ObserveWait is how long observe mode waits for the ledger, and observeSkip
	// how long it then does without.
	ObserveWait = 500 * time.Millisecond
	observeSkip = time.Second
)

var errSkipped = errors.New("the ledger failed a moment ago")

// digester hashes a request under an agreement. The digest is empty if the request cannot be read.
type digester func(*pb.Agreement) fingerprint.Digest

// subject is one request as this side presents it to the ledger. The ledger
// may correct its agreement and its key, to those that the operation began under.
type subject struct {
	*Guard
	key *pb.OperationKey
	// agreement is nil until the ledger names it, if a permit is of an unknown revision.
	agreement   *pb.Agreement
	digest      digester
	keyID       string
	fingerprint *pb.Fingerprint
	references  []*pb.Reference
	// sends means that this side is the sender.
	sends      bool
	likenesses []*pb.Likeness
	// field is as in [protocol.Clues].
	field func(path string) (string, error)
	// scopeDigest is what the sender of an arrival said of its scope.
	scopeDigest []byte
	// enforcedRoute means that the request has a permit, and may not run without a claim even if that is of an observed step.
	enforcedRoute bool
	// accept, if set, may refuse the request under an agreement that the ledger names.
	accept func(*pb.Agreement) error
}

func (g *Guard) subject(key *pb.OperationKey, a *pb.Agreement, r Request) *subject {
	return &subject{Guard: g, key: key, agreement: a, digest: r.Digest, field: r.Field, keyID: g.config.Keys.Primary()}
}

func (s *subject) observed() bool { return protocol.Observed(s.agreement) }

// opens reports whether this side is the step's [protocol.Opener].
func (s *subject) opens() bool { return s.sends != protocol.FromAnyone(s.agreement) }

// ask sends the request that build makes, again after each STALE, until the deadline.
func (s *subject) ask(ctx context.Context, deadline time.Time, build func() *pb.BatchItem) (*pb.Answer, error) {
	for range maxStale {
		if scheme := s.agreement.GetFingerprintScheme(); scheme != "" && scheme != fingerprint.Scheme {
			return nil, Refusal(pb.Reason_REASON_BAD_REQUEST, "the step pins fingerprint scheme %q, which this release does not know", scheme).Err()
		}
		if s.fingerprint == nil && s.digest != nil {
			if err := s.hash(); err != nil {
				return nil, err
			}
		}
		answer, err := s.do(ctx, deadline, build())
		if err != nil || answer.GetDecision() != pb.Decision_DECISION_STALE {
			return answer, err
		}
		s.agreement, s.fingerprint = answer.GetAgreement(), nil
		if answer.KeyId != nil {
			s.keyID = answer.GetKeyId()
		}
		if s.accept != nil {
			if err := s.accept(s.agreement); err != nil {
				return nil, err
			}
		}
	}
	return nil, Refusal(pb.Reason_REASON_LEDGER_UNAVAILABLE, "the agreement kept changing").Err()
}

// hashEarly hashes the request before any clock runs, as a large one waits its turn for that. ask meets any error again.
func (s *subject) hashEarly() {
	if s.fingerprint == nil && s.digest != nil && s.hash() != nil {
		s.fingerprint = nil
	}
}

// hash describes the request under the agreement and the key that are now in use.
func (s *subject) hash() (err error) {
	digest := s.digest(s.agreement)
	if s.fingerprint, err = s.config.Keys.Fingerprint(s.keyID, s.key, digest); err != nil {
		return err
	}
	s.fingerprint.ScopeDigest, s.likenesses = s.scopeDigest, nil
	if s.opens() {
		s.likenesses, err = s.likenessesOf(digest)
	}
	return err
}

func (s *subject) do(ctx context.Context, deadline time.Time, item *pb.BatchItem) (*pb.Answer, error) {
	if !s.observed() || s.enforcedRoute {
		result, err := s.link.DoBy(ctx, deadline, item)
		return answerOf(result), err
	}
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	result, err := s.tryBriefly(ctx, item)
	return answerOf(result), err
}

// tryBriefly is how observed work asks the ledger: once, and not while it is failing.
func (g *Guard) tryBriefly(ctx context.Context, item *pb.BatchItem) (*pb.BatchResult, error) {
	if time.Now().UnixNano() < g.skipUntil.Load() {
		return nil, errSkipped
	}
	brief, cancel := context.WithTimeout(ctx, ObserveWait)
	defer cancel()
	result, err := g.link.Try(brief, item)
	if err != nil && link.Transient(err) && ctx.Err() == nil {
		g.skipUntil.Store(time.Now().Add(observeSkip).UnixNano())
	}
	return result, err
}

func traceID(ctx context.Context) string {
	if span := trace.SpanContextFromContext(ctx); span.HasTraceID() {
		return span.TraceID().String()
	}
	return ""
}

// optionalDuration is nil unless d is positive.
func optionalDuration(d time.Duration) *durationpb.Duration {
	if d <= 0 {
		return nil
	}
	return durationpb.New(d)
}
