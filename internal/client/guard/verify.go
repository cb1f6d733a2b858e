package guard

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/link"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

const (
	// verifyWorkers is how many operations of a step one process examines at once.
	verifyWorkers = 8
	verifyPage    = 200
	// maxExamined bounds the verifier calls that have not returned, hung ones included.
	maxExamined = 1024
	maxWhy      = 1024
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

// Look examines the real world for one uncertain operation.
type Look func(context.Context, *pb.Operation) (Verdict, error)

type verifier struct {
	*Guard
	step string
	look Look
	// queue hands an operation to an idle worker.
	queue chan *pb.OperationKey

	mu       sync.Mutex
	examined map[[16]byte]bool
}

// Verify settles the step's uncertain operations with look, until the Guard is closed.
func (g *Guard) Verify(ctx context.Context, step string, look Look) error {
	a, err := g.Step(ctx, step)
	if err != nil {
		return err
	}
	if claims := protocol.Claimant(a); claims != g.Service() {
		return Refusal(pb.Reason_REASON_NOT_A_PARTY, "only %s, which claims for step %s, may verify it", claims, step).Err()
	}
	v := &verifier{Guard: g, step: step, look: look, queue: make(chan *pb.OperationKey), examined: map[[16]byte]bool{}}
	if _, taken := g.verifiers.LoadOrStore(step, v); taken {
		return Refusal(pb.Reason_REASON_BAD_REQUEST, "step %s already has a verifier", step).Err()
	}
	g.loops.Go(v.search)
	for range verifyWorkers {
		g.loops.Go(v.work)
	}
	return nil
}

func (g *Guard) hasVerifier(step string) bool {
	_, ok := g.verifiers.Load(step)
	return ok
}

// wakeVerifier spares an operation that this process left uncertain the wait for the next search.
func (g *Guard) wakeVerifier(key *pb.OperationKey) {
	if v, ok := g.verifiers.Load(key.GetStep()); ok {
		select {
		case v.(*verifier).queue <- key:
		default:
		}
	}
}

// search finds the operations whose turn has come. The ledger keeps their
// backoff, so it survives a restart and holds across replicas.
func (v *verifier) search() {
	for page := ""; ; {
		ctx, cancel := context.WithTimeout(v.life, claimWait)
		resp, err := v.link.Ledger.ListOperations(ctx, &pb.ListOperationsRequest{
			Service: v.Service(), Step: v.step, Inspectable: true, PageSize: verifyPage, PageToken: page,
		})
		cancel()
		if err != nil && !link.Transient(err) && v.life.Err() == nil {
			v.config.Logger.Error("the verifier cannot list its operations", "step", v.step, "error", err)
		}
		for _, op := range resp.GetOperations() {
			select {
			case v.queue <- op.GetKey():
			case <-v.life.Done():
				return
			}
		}
		if page = resp.GetNextPageToken(); page == "" && !link.Pause(v.life) {
			return
		}
	}
}

func (v *verifier) work() {
	for {
		select {
		case key := <-v.queue:
			if err := v.verify(key); err != nil && v.life.Err() == nil {
				v.config.Logger.Warn("the verifier settled nothing", "step", v.step, "id", key.GetId(), "error", err)
			}
		case <-v.life.Done():
			return
		}
	}
}

// verify takes a turn at one operation, if no other replica has it.
func (v *verifier) verify(key *pb.OperationKey) error {
	ctx, cancel := context.WithTimeout(v.life, verifyTimeout)
	defer cancel()
	if !v.mark(key, true) {
		return nil
	}
	turn := &pb.InspectRequest{Key: key, Service: v.Service(), Token: newToken()}
	result, err := v.link.Do(ctx, &pb.BatchItem{Request: &pb.BatchItem_Inspect{Inspect: turn}})
	op := result.GetInspect().GetOperation()
	if op == nil {
		v.mark(key, false)
		return err
	}
	version, attempt := op.GetVersion(), protocol.AttemptInDoubt(op)
	a := cmp.Or(v.Steps().Revision(v.step, op.GetRevision()), v.Steps().Current(v.step))
	verdict, err := v.examine(ctx, op)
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
	result, err = v.link.Do(ctx, &pb.BatchItem{Request: &pb.BatchItem_Resolve{Resolve: req}})
	if answer := result.GetResolve().GetAnswer(); answer.GetReason() == pb.Reason_REASON_CHILD_STANDS {
		return fmt.Errorf("nothing was found, but the handler's call %s %q may have applied", answer.GetChild().GetStep(), answer.GetChild().GetId())
	}
	return err
}

// examine calls the user's function, which may panic or never return.
func (v *verifier) examine(ctx context.Context, op *pb.Operation) (Verdict, error) {
	var (
		verdict Verdict
		err     = errors.New("the verifier exited without returning")
		key     = op.GetKey()
		done    = make(chan struct{})
	)
	go func() {
		defer close(done)
		defer v.mark(key, false)
		defer func() {
			if p := recover(); p != nil {
				err = fmt.Errorf("the verifier panicked: %v", p)
			}
		}()
		verdict, err = v.look(ctx, op)
	}()
	select {
	case <-done:
		// What it says after its time may be an error mistaken for absence.
		return verdict, cmp.Or(err, ctx.Err())
	case <-ctx.Done():
		return Verdict{}, fmt.Errorf("the verifier did not return: %w", ctx.Err())
	}
}

// mark notes that an operation is being examined here, or no longer is. It
// refuses a second look at one, so that a hung call is not joined by more.
func (v *verifier) mark(key *pb.OperationKey, examined bool) bool {
	hash := ident.Hash(key)
	v.mu.Lock()
	defer v.mu.Unlock()
	switch {
	case !examined:
		delete(v.examined, hash)
	case v.examined[hash] || len(v.examined) >= maxExamined:
		return false
	default:
		v.examined[hash] = true
	}
	return true
}
