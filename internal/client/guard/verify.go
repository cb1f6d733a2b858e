package guard

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

const (
	maxWhy = 1024
	// verifyTimeout is how long one look at the world may take.
	verifyTimeout = 30 * time.Second
)

// Verdict is what a verifier found.
type Verdict struct {
	// Kind is unspecified for "don't know yet".
	Kind  pb.VerdictKind
	Reply func() *pb.Reply
	Why   string
	// Fenced means that the latest claim can no longer apply.
	Fenced bool
}

// Look is a verifier's function: it examines the real world for one uncertain operation.
// The ledger gives each look at an operation to one replica, which is that replica's turn.
type Look func(context.Context, *pb.Operation) (Verdict, error)

type verifier struct {
	*Guard
	step string
	// look is the application's. Until there is one, the verifier only releases guarded effects.
	look atomic.Pointer[Look]
	// high is the lane of the operations that have just become uncertain.
	high *lane
	// behind is set while the lane that takes every turn has some to take.
	behind atomic.Bool

	// examined holds the hash of each operation at which this process is taking a turn.
	examined sync.Map
}

// Verify settles the step's uncertain operations with look, until the Guard is closed.
func (g *Guard) Verify(ctx context.Context, step string, look Look) error {
	look = g.sparingLiveWork(look)
	a, err := g.Step(ctx, step)
	if err != nil {
		return err
	}
	if claims := protocol.Claimant(a); claims != g.Service() {
		return Refusal(pb.Reason_REASON_NOT_A_PARTY, "only %s, which claims for step %s, may verify it", claims, step).Err()
	}
	if v := g.startVerifier(step, &look); v.look.Load() != &look && !v.look.CompareAndSwap(nil, &look) {
		return Refusal(pb.Reason_REASON_BAD_REQUEST, "step %s already has a verifier", step).Err()
	}
	return nil
}

// startVerifier returns the step's verifier. If that is a new one, it has the look, which may be nil.
func (g *Guard) startVerifier(step string, look *Look) *verifier {
	v := &verifier{Guard: g, step: step, high: newLane(pb.Urgency_URGENCY_HIGH)}
	v.look.Store(look)
	if running, taken := g.verifiers.LoadOrStore(step, v); taken {
		return running.(*verifier)
	}
	for _, l := range []*lane{v.high, newLane(pb.Urgency_URGENCY_MEDIUM), newLane(pb.Urgency_URGENCY_ANY)} {
		g.loops.Go(func() { v.serve(l) })
	}
	return v
}

// hasVerifier reports whether the application has given the step one.
func (g *Guard) hasVerifier(step string) bool {
	v, ok := g.verifiers.Load(step)
	return ok && v.(*verifier).look.Load() != nil
}

// wakeVerifier spares an operation that this process left uncertain the wait for the next search.
func (g *Guard) wakeVerifier(key *pb.OperationKey) {
	if v, ok := g.verifiers.Load(key.GetStep()); ok {
		select {
		case v.(*verifier).high.wake <- struct{}{}:
		default:
		}
	}
}

// verify takes a turn at one operation, if no other replica has it. It calls
// returned once the look has, which may be much later or never.
func (v *verifier) verify(key *pb.OperationKey, returned func()) error {
	ctx, cancel := context.WithTimeout(v.life, verifyTimeout)
	defer cancel()
	turn := &pb.InspectRequest{Key: key, Service: v.Service(), Token: newToken()}
	result, err := v.link.Do(ctx, &pb.BatchItem{Request: &pb.BatchItem_Inspect{Inspect: turn}})
	op := result.GetInspect().GetOperation()
	if op == nil {
		returned()
		return err
	}
	version, attempt := op.GetVersion(), protocol.AttemptInDoubt(op)
	a := cmp.Or(v.Steps().Revision(v.step, op.GetRevision()), v.Steps().Current(v.step))
	verdict, err := v.examine(ctx, op, returned)
	if err != nil || verdict.Kind == pb.VerdictKind_VERDICT_KIND_UNSPECIFIED {
		return err
	}

	why := cmp.Or(strings.TrimSpace(verdict.Why), "found by the step's verifier")
	req := &pb.ResolveRequest{
		Key:             key,
		Service:         v.Service(),
		Token:           newToken(),
		Kind:            verdict.Kind,
		ExaminedVersion: version,
		Why:             strings.ToValidUTF8(why[:min(len(why), maxWhy)], ""),
	}
	if verdict.Fenced {
		req.FencedAttempts = []uint32{attempt}
	}
	req.Result, req.ResultTooLarge = v.encode(key, a, verdict.Reply)
	ctx, cancel = context.WithTimeout(v.life, claimWait)
	defer cancel()
	// After a refusal the operation gets another turn. Only a child can keep it uncertain for good.
	result, err = v.link.Do(ctx, resolveItem(req))
	// Under effects: guarded that is no cause for a warning, as another run will go on from the child.
	if answer := result.GetResolve().GetAnswer(); answer.GetReason() == pb.Reason_REASON_CHILD_STANDS && !protocol.GuardedEffects(a) {
		return fmt.Errorf("nothing was found, but the handler's call %s %q may have applied", answer.GetChild().GetStep(), answer.GetChild().GetId())
	}
	return err
}

// examine calls the user's function, which may panic or never return.
func (v *verifier) examine(ctx context.Context, op *pb.Operation, returned func()) (Verdict, error) {
	var (
		verdict Verdict
		err     = errors.New("the verifier exited without returning")
		done    = make(chan struct{})
	)
	go func() {
		defer close(done)
		defer returned()
		defer func() {
			if p := recover(); p != nil {
				err = fmt.Errorf("the verifier panicked: %v", p)
			}
		}()
		look := v.releaseFenced
		if own := v.look.Load(); own != nil {
			look = *own
		}
		verdict, err = look(ctx, op)
	}()
	select {
	case <-done:
		// What it says after its time may be an error mistaken for absence.
		return verdict, cmp.Or(err, ctx.Err())
	case <-ctx.Done():
		return Verdict{}, fmt.Errorf("the verifier did not return: %w", ctx.Err())
	}
}

// sparingLiveWork keeps a verifier from fencing a handler whose lease only an outage has ended.
// Such a handler shows that it lives by renewing too late, and then has until run_timeout to report.
func (g *Guard) sparingLiveWork(look Look) Look {
	return func(ctx context.Context, op *pb.Operation) (Verdict, error) {
		a := g.Steps().Revision(op.GetKey().GetStep(), op.GetRevision())
		for _, attempt := range op.GetAttempts() {
			c := attempt.GetClaim()
			mayRun := protocol.InDoubt(c) && len(c.GetReports()) == 0 && !c.GetOverdue() && !protocol.MayRunAgain(a)
			if mayRun && (c.GetLateRenewals() > 0 || g.link.Recovering()) {
				return Verdict{}, nil
			}
		}
		return look(ctx, op)
	}
}
