package link

import (
	"context"
	"crypto/sha256"
	"errors"
	"slices"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

const (
	// dialTimeout bounds a Dial whose context has no deadline.
	dialTimeout = 10 * time.Second
	// waitBeforeFile is how long Dial waits for the ledger when it has a file to start from.
	waitBeforeFile = 2 * time.Second
)

// Steps is what the link knows of the agreements now.
func (l *Link) Steps() *Steps { return l.steps.Load() }

// Refresh catches up with the ledger's agreements.
func (l *Link) Refresh(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	return l.read(ctx, true)
}

// CheckAccess asks once whether the ledger lets the link act as its service.
// Anybody may read the agreements, so only a question about an operation shows that.
func (l *Link) CheckAccess(ctx context.Context) error {
	req := &pb.StatusRequest{Key: &pb.OperationKey{Step: "retryledger/client", Id: "start"}, Service: l.service}
	_, err := l.Try(ctx, &pb.BatchItem{Request: &pb.BatchItem_Status{Status: req}})
	if Transient(err) || RefusesAccess(err) {
		return err
	}
	return nil
}

// RefusesAccess reports an error that is for want of the right token.
func RefusesAccess(err error) bool {
	return RefusesToken(err) || rpcerr.Reason(err) == pb.Reason_REASON_FORBIDDEN
}

// Refused is why the ledger will not serve this link, or nil. While it stands the
// agreements cannot be followed, so an observed step may be enforced by now.
func (l *Link) Refused() error {
	if err := l.refusal.Load(); err != nil {
		return *err
	}
	return nil
}

// load reads the agreements at the start. With a file, a ledger that is out of reach is no error.
func (l *Link) load(ctx context.Context) error {
	wait := dialTimeout
	if deadline, set := ctx.Deadline(); set {
		wait = time.Until(deadline)
	}
	limited, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	err := l.repeat(limited, time.Time{}, func() error { return l.greet(limited) })
	if l.file != nil && Transient(err) && !errors.Is(ctx.Err(), context.Canceled) {
		return nil
	}
	return err
}

// greet reads the agreements. A link with a file may have started unchecked, so it checks its token too.
func (l *Link) greet(ctx context.Context) error {
	if err := l.Refresh(ctx); err != nil || l.file == nil {
		return err
	}
	return l.CheckAccess(ctx)
}

func (l *Link) follow() {
	if l.file != nil && !l.awaitLedger() {
		return
	}
	for {
		// After any other error the last agreements stand, and the ledger corrects a stale one.
		if err := l.read(l.life, false); RefusesToken(err) {
			l.refuse("the ledger refuses this service's access token", err)
		}
		if !Pause(l.life) {
			return
		}
	}
}

// awaitLedger returns true once the ledger has answered a link that has a file, and accepted it.
func (l *Link) awaitLedger() bool {
	reminder := rate.Sometimes{Interval: time.Minute}
	for {
		switch err := l.greet(l.life); {
		case l.life.Err() != nil:
			return false
		case err == nil:
			l.compareFile()
			return true
		case Transient(err):
			reminder.Do(func() {
				l.log.Warn("the ledger has not answered since the start, so enforced requests are refused", "error", err)
			})
		default:
			l.refuse("the ledger does not accept this service", err)
		}
		if !Pause(l.life) {
			return false
		}
	}
}

func (l *Link) refuse(why string, err error) {
	if l.refusal.Swap(&err) == nil {
		l.log.Error(why+", so guarded requests are refused, observed ones too", "error", err)
	}
}

// compareFile warns of the steps of this service on which the file is out of date in a way that matters.
func (l *Link) compareFile() {
	for _, a := range l.Steps().All() {
		alike := func(b *pb.Agreement) bool {
			return b.GetStep() == a.GetStep() && b.GetGrpc() == a.GetGrpc() && b.GetHttp() == a.GetHttp() &&
				b.GetSender() == a.GetSender() && b.GetReceiver() == a.GetReceiver() && !protocol.Observed(b)
		}
		switch {
		case !protocol.Party(a, l.service) || protocol.Observed(a) || a.GetUnguarded():
		case !protocol.Registered(a):
			l.log.Warn("the ledger lacks a step of the agreement file, so its requests are refused until it is applied", "step", a.GetStep())
		case !slices.ContainsFunc(l.file, alike):
			l.log.Warn("the agreement file is out of date: after a start without the ledger, it would leave an enforced step unguarded", "step", a.GetStep())
		}
	}
}

var (
	errOldServer = status.Error(codes.FailedPrecondition, "the ledger's server is of an earlier release than this client, "+
		"and lacks rules that the client relies on: upgrade every server first")
	errOvertaken = errors.New("another reader has changed the agreements")
)

// read follows the agreements, with once only until it has caught up. A stream outlives the
// token that opened it, so it is opened again if that is refused and has since been replaced.
func (l *Link) read(ctx context.Context, once bool) error {
	return l.tokenFile.whileReplaced(func() error { return l.readOn(ctx, once) })
}

// readOn starts again from position 0 if the ledger lacks our history, and from the newest steps if another reader got ahead.
func (l *Link) readOn(ctx context.Context, once bool) error {
	for {
		known := l.Steps()
		err := l.readFrom(ctx, known, known, once)
		if rpcerr.Reason(err) == pb.Reason_REASON_OUTDATED {
			known = l.Steps()
			err = l.readFrom(ctx, known, known.restarted(), once)
		}
		if !errors.Is(err, errOvertaken) {
			return err
		}
	}
}

// readFrom extends steps, and puts the result in the place of known. Two readers
// may be on different databases, so neither builds on what the other has read.
func (l *Link) readFrom(ctx context.Context, known, steps *Steps, once bool) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := l.registry.FollowSteps(ctx, &pb.FollowStepsRequest{After: steps.position, History: steps.history[:]})
	if err != nil {
		return err
	}
	for {
		news, err := stream.Recv()
		if err != nil {
			return err
		}
		if len(news.GetHistory()) != sha256.Size {
			return errOldServer
		}
		if steps != known || !steps.loaded || news.GetPosition() > steps.position {
			steps = steps.with(news)
		}
		if !news.GetCaughtUp() {
			continue
		}
		if !l.steps.CompareAndSwap(known, steps) {
			current := l.Steps()
			if current.history != steps.history {
				return errOvertaken
			}
			steps = current
		} else if steps != known {
			close(known.replaced)
		}
		if known = steps; once {
			return nil
		}
		if l.refusal.Swap(nil) != nil {
			l.log.Info("the ledger accepts this service's access token again")
		}
	}
}
