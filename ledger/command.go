package ledger

import (
	"cmp"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/permit"
)

// Command is a well-formed request about one operation.
type Command struct {
	_        [0]func() // Comparing would be a promise that no later field could break.
	item     *pb.BatchItem
	key      *pb.OperationKey
	service  string
	revision uint32
	// permit is the one to claim with or to forward, if it could be read.
	permit *permit.Permit
	// children are the records that a denial is weighed against.
	children []*pb.Operation
	// current is the step's current agreement, if the caller gave it.
	current *pb.Agreement
	// steps is nil unless the caller gave it.
	steps Steps
	// ratioSpent means that the step's retry_ratio leaves no room for a retry.
	ratioSpent bool
	// inherited means that the verdict is passed on from the operation that this one succeeds.
	inherited bool
	// screened is the version of the screening that has ended, and duplicateOf what it found.
	screened    int64
	duplicateOf string
}

// NewCommand checks all that can be checked without the record or the
// agreement. Its errors are of type [*Error].
func NewCommand(item *pb.BatchItem) (Command, error) {
	c := Command{item: item}
	var err error
	switch req := item.GetRequest().(type) {
	case *pb.BatchItem_RecordAttempt:
		r := req.RecordAttempt
		c.revision = r.GetRevision()
		err = cmp.Or(c.identify(r, r.GetForwardPermit()), checkRecordAttempt(r))
	case *pb.BatchItem_Claim:
		r := req.Claim
		c.revision = r.GetRevision()
		err = cmp.Or(c.identify(r, r.GetPermit()), checkClaim(r))
	case *pb.BatchItem_Renew:
		r := req.Renew
		err = cmp.Or(c.identify(r, ""), checkToken("claim_token", r.GetClaimToken()), checkToken("token", r.GetToken()))
	case *pb.BatchItem_Complete:
		err = cmp.Or(c.identify(req.Complete, ""), checkComplete(req.Complete))
	case *pb.BatchItem_Resolve:
		err = cmp.Or(c.identify(req.Resolve, ""), checkResolve(req.Resolve))
	case *pb.BatchItem_Inspect:
		err = cmp.Or(c.identify(req.Inspect, ""), checkToken("token", req.Inspect.GetToken()))
	case *pb.BatchItem_Attach:
		err = cmp.Or(c.identify(req.Attach, ""), checkReferences(req.Attach.GetReferences()), checkCall(req.Attach.GetCall()),
			checkDuration("keep_log", req.Attach.GetKeepLog()), checkWouldRefuse(req.Attach), checkHandover(req.Attach.GetHandover()))
	case *pb.BatchItem_Erase:
		c.key = req.Erase.GetKey()
		err = cmp.Or(checkKey(c.key), checkNote("by", req.Erase.GetBy()), checkNote("why", req.Erase.GetWhy()))
	case *pb.BatchItem_Status:
		err = cmp.Or(c.identify(req.Status, ""), checkDuration("wait", req.Status.GetWait()))
	default:
		err = badRequest("the item holds no request that this release knows")
	}
	return c, err
}

// Key is the operation that the command is about.
func (c Command) Key() *pb.OperationKey { return c.key }

// Revision is the revision of the agreement that the asker used, or 0.
func (c Command) Revision() uint32 { return c.revision }

// Opens reports whether the command is usually an operation's first, so that a
// caller may decide on the zero Record and let the commit prove it right.
func (c Command) Opens() bool { return protocol.Opens(c.item) }

type request interface {
	GetKey() *pb.OperationKey
	GetService() string
}

// identify finds the operation and the asker. A permit names its own operation.
func (c *Command) identify(req request, text string) error {
	c.key, c.service = req.GetKey(), req.GetService()
	if text == "" {
		return checkKey(c.key)
	}
	p, err := permit.Parse(text)
	if err != nil || checkKey(p.Key) != nil {
		return errorf(pb.Reason_REASON_NO_PERMIT, "the permit is malformed")
	}
	if err := checkID(c.key.GetId()); err != nil {
		return err
	}
	if c.key.GetId() != p.Key.GetId() || c.key.GetStep() != "" && !ident.SameKey(c.key, p.Key) {
		return errorf(pb.Reason_REASON_BAD_ID, "the permit was issued for another operation")
	}
	c.key, c.permit = p.Key, &p
	return nil
}

// checkParty refuses an asker whom the agreement does not give this part.
func (c Command) checkParty(a *pb.Agreement) error {
	var allowed bool
	switch req := c.item.GetRequest().(type) {
	case *pb.BatchItem_RecordAttempt:
		// A party that used another revision is told this one, and then sends without a permit.
		if protocol.FromAnyone(a) && (c.revision == a.GetRevision() || !protocol.Party(a, c.service)) {
			return errorf(pb.Reason_REASON_NOT_A_PARTY, `step %s has sender "*", so it issues no permits`, a.GetStep())
		}
		allowed = protocol.Party(a, c.service)
	case *pb.BatchItem_Resolve:
		asker := protocol.Claimant(a)
		if req.Resolve.GetKind() == pb.VerdictKind_VERDICT_KIND_CANCELLED {
			asker = a.GetSender()
		}
		allowed = c.service == "" || c.service == asker && protocol.Party(a, asker)
	case *pb.BatchItem_Attach:
		allowed = c.service == protocol.Claimant(a) ||
			req.Attach.GetCall() == nil && req.Attach.GetCommittingAttempt() == 0 && protocol.Party(a, c.service) && !protocol.Hop(a, c.service)
	case *pb.BatchItem_Status, *pb.BatchItem_Erase:
		allowed = c.service == "" || protocol.Party(a, c.service)
	default:
		allowed = c.service == protocol.Claimant(a)
	}
	if !allowed {
		return errorf(pb.Reason_REASON_NOT_A_PARTY, "service %.64q has no such part in step %s, whose sender is %s and whose receiver is %s",
			c.service, a.GetStep(), a.GetSender(), a.GetReceiver())
	}
	return nil
}
