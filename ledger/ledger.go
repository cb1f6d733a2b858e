// Package ledger holds the rules of an operation's life. It does no I/O:
// time and chance are inputs, and no function changes its arguments.
//
// A caller turns a request into a [Command], loads the [Record] that it names,
// and calls [Decide]. If the record's version changed, the caller must commit
// it, on the condition that the stored version is still the old one, before it
// passes the answer on. [Advance] applies what deadlines imply, at the time
// that [Due] names.
package ledger

import (
	"fmt"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
)

// A record has the oldest format whose readers would keep its rules.
const (
	firstFormat = 1
	// successorFormat is that of a record with a successor.
	successorFormat = 2
	// screenedFormat is that of a record which equal operations must be able to find.
	screenedFormat = 3
	// format is the newest that this release reads.
	format = screenedFormat
)

// Record is all that is stored of one operation. The zero value is an operation
// that the ledger has not seen.
type Record struct {
	Operation *pb.Operation
	// Result is the same pointer before and after a decision that leaves it alone.
	Result *pb.Result
}

// Version is the record's version, or 0 if there is no record.
func (r Record) Version() int64 { return r.Operation.GetVersion() }

// Moment is what a decision needs from the world.
type Moment struct {
	// Now is the store's time.
	Now time.Time
	// Random must be unpredictable, and fresh for each decision.
	Random [24]byte
}

// Error is a request that the ledger cannot act on. Nothing is written for it.
type Error struct {
	Reason  pb.Reason
	Message string
}

func (e *Error) Error() string { return e.Message }

func errorf(reason pb.Reason, format string, args ...any) *Error {
	return &Error{Reason: reason, Message: fmt.Sprintf(format, args...)}
}

// Decide applies a command to a record. The agreement is the revision that the
// record names or, if there is no record, the step's current one.
func Decide(r Record, a *pb.Agreement, c Command, at Moment) (Record, *pb.BatchResult, error) {
	c, a = c.asPartyOf(a)
	if err := c.checkParty(a); err != nil {
		return r, nil, err
	}
	if req := c.item.GetStatus(); req != nil {
		result, err := status(r, a, req, at.Now)
		return r, result, err
	}
	d, err := begin(r, a, c.key, at)
	if err != nil {
		return r, nil, err
	}
	d.pausedStep, d.ratioSpent = c.pausedStep(d.op), c.ratioSpent
	wasIdle, attempts, unscreened := protocol.Idle(d.op), lastAttempt(d.op).GetNumber(), d.mustScreen(c)
	result, err := d.apply(c)
	if err != nil {
		return r, nil, err
	}
	switch starts := wasIdle && lastAttempt(d.op).GetNumber() > attempts; {
	case (starts || d.heldUnsent) && unscreened:
		return screen(r, a, c, at)
	case starts:
		d.noteStart(c)
	default:
		d.noteReplay(c, result)
	}
	if c.item.GetResolve().GetDryRun() {
		result.GetResolve().GetAnswer().Version = r.Version()
		return r, result, nil
	}
	return d.record(r), result, nil
}

func (d *decision) apply(c Command) (*pb.BatchResult, error) {
	var (
		result pb.BatchResult
		err    error
	)
	switch req := c.item.GetRequest().(type) {
	case *pb.BatchItem_RecordAttempt:
		resp := &pb.RecordAttemptResponse{}
		if c.supersedes() {
			resp.Answer, err = d.supersede(req.RecordAttempt, c.children)
		} else {
			resp.Answer, err = d.recordAttempt(req.RecordAttempt, c.permit)
		}
		d.nameSuccessor(resp.Answer)
		result.Response = &pb.BatchResult_RecordAttempt{RecordAttempt: resp}
	case *pb.BatchItem_Claim:
		resp := &pb.ClaimResponse{}
		resp.Answer, err = d.claim(req.Claim, c.permit, c.current)
		d.dateFirstClaim(req.Claim, resp.Answer)
		d.nameSuccessor(resp.Answer)
		if req.Claim.GetKey().GetStep() == "" {
			resp.Key = c.key
		}
		result.Response = &pb.BatchResult_Claim{Claim: resp}
	case *pb.BatchItem_Renew:
		resp := &pb.RenewResponse{Answer: d.renew(req.Renew)}
		result.Response = &pb.BatchResult_Renew{Renew: resp}
	case *pb.BatchItem_Complete:
		resp := &pb.CompleteResponse{Answer: d.complete(req.Complete, c.children)}
		d.awaitCalledStep(c, req.Complete)
		result.Response = &pb.BatchResult_Complete{Complete: resp}
	case *pb.BatchItem_Resolve:
		var resp *pb.ResolveResponse
		resp, err = d.resolve(req.Resolve, c)
		result.Response = &pb.BatchResult_Resolve{Resolve: resp}
	case *pb.BatchItem_Inspect:
		var resp *pb.InspectResponse
		resp, err = d.inspect(req.Inspect)
		result.Response = &pb.BatchResult_Inspect{Inspect: resp}
	case *pb.BatchItem_Attach:
		resp := &pb.AttachResponse{}
		resp.Answer, err = d.attach(req.Attach)
		result.Response = &pb.BatchResult_Attach{Attach: resp}
	case *pb.BatchItem_Erase:
		resp := &pb.EraseResponse{}
		resp.Answer, err = d.erase(req.Erase)
		result.Response = &pb.BatchResult_Erase{Erase: resp}
	}
	return &result, err
}
