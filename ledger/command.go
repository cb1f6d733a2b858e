package ledger

import (
	"cmp"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/permit"
)

// Bounds on the fields of a request.
const (
	minToken  = 8
	maxToken  = 64
	maxDigest = 64
	maxLabel  = 64
	maxNote   = 1024
	// maxUnknown is the room for a newer client's fields in a message that is stored.
	maxUnknown = 128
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
		err = cmp.Or(c.name(r, r.GetForwardPermit()), checkRecordAttempt(r))
	case *pb.BatchItem_Claim:
		r := req.Claim
		c.revision = r.GetRevision()
		err = cmp.Or(c.name(r, r.GetPermit()), checkClaim(r))
	case *pb.BatchItem_Renew:
		r := req.Renew
		err = cmp.Or(c.name(r, ""), checkToken("claim_token", r.GetClaimToken()), checkToken("token", r.GetToken()))
	case *pb.BatchItem_Complete:
		err = cmp.Or(c.name(req.Complete, ""), checkComplete(req.Complete))
	case *pb.BatchItem_Resolve:
		err = cmp.Or(c.name(req.Resolve, ""), checkResolve(req.Resolve))
	case *pb.BatchItem_Inspect:
		err = cmp.Or(c.name(req.Inspect, ""), checkToken("token", req.Inspect.GetToken()))
	case *pb.BatchItem_Attach:
		err = cmp.Or(c.name(req.Attach, ""), checkReferences(req.Attach.GetReferences()), checkCall(req.Attach.GetCall()),
			checkDuration("keep_log", req.Attach.GetKeepLog()), checkWouldRefuse(req.Attach), checkHandover(req.Attach.GetHandover()))
	case *pb.BatchItem_Erase:
		c.key = req.Erase.GetKey()
		err = cmp.Or(checkKey(c.key), checkNote("by", req.Erase.GetBy()), checkNote("why", req.Erase.GetWhy()))
	case *pb.BatchItem_Status:
		err = cmp.Or(c.name(req.Status, ""), checkDuration("wait", req.Status.GetWait()))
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

// name finds the operation and the asker. A permit names its own operation.
func (c *Command) name(req request, text string) error {
	c.key, c.service = req.GetKey(), req.GetService()
	if text == "" {
		return checkKey(c.key)
	}
	p, err := permit.Parse(text)
	if err != nil || checkKey(p.Key) != nil {
		return errorf(pb.Reason_REASON_NO_PERMIT, "the permit is malformed")
	}
	if err := ident.CheckID(c.key.GetId()); err != nil {
		return errorf(pb.Reason_REASON_BAD_ID, "%v", err)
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
		if protocol.Open(a) && (c.revision == a.GetRevision() || !protocol.Party(a, c.service)) {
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

func checkRecordAttempt(r *pb.RecordAttemptRequest) error {
	if !enum.Known(r.GetIntent()) {
		return badRequest("intent must be SEND, WATCH, GIVE_UP or SUPERSEDE")
	}
	err := cmp.Or(checkToken("token", r.GetToken()), checkDuration("time_left", r.GetTimeLeft()),
		checkLabel("trace_id", r.GetTraceId()), checkReferences(r.GetReferences()), checkLikenesses(r.GetLikenesses()))
	if r.GetFingerprint() != nil || r.GetIntent() == pb.Intent_INTENT_SEND && r.GetForwardPermit() == "" {
		err = cmp.Or(err, checkFingerprint(r.GetFingerprint()))
	}
	if r.GetParent() != nil && checkKey(r.GetParent()) != nil {
		err = cmp.Or(err, badRequest("parent: %v", checkKey(r.GetParent())))
	}
	if c := r.GetClaim(); c != nil {
		err = cmp.Or(err, checkClaimant(c.GetInstance(), c.GetSendKey()))
	}
	if e := r.GetEnding(); e != nil {
		err = cmp.Or(err, checkLabel("ending.status", e.GetStatus()),
			checkDuration("ending.retry_after", e.GetRetryAfter()), checkResult(e.GetResult()))
	}
	return err
}

func checkClaimant(instance, sendKey string) error {
	if err := cmp.Or(ident.CheckText("instance", instance), ident.CheckText("send_key", sendKey)); err != nil {
		return badRequest("%v", err)
	}
	return nil
}

func checkClaim(r *pb.ClaimRequest) error {
	return cmp.Or(checkClaimant(r.GetInstance(), r.GetSendKey()), checkToken("token", r.GetToken()), checkFingerprint(r.GetFingerprint()),
		checkLikenesses(r.GetLikenesses()), checkLabel("resent_by", r.GetResentBy()), checkLabel("trace_id", r.GetTraceId()), checkReferences(r.GetReferences()))
}

func checkComplete(r *pb.CompleteRequest) error {
	if !enum.Known(r.GetOutcome()) {
		return badRequest("outcome must be COMPLETED, FAILED, NOT_APPLIED or UNCERTAIN")
	}
	switch unless := r.GetUnlessCalled(); {
	case unless == pb.Outcome_OUTCOME_UNSPECIFIED:
	case r.GetOutcome() != pb.Outcome_OUTCOME_UNCERTAIN || r.GetExplicit() || unless != pb.Outcome_OUTCOME_FAILED && unless != pb.Outcome_OUTCOME_NOT_APPLIED:
		return badRequest("unless_called must be FAILED or NOT_APPLIED, and goes only with an outcome of UNCERTAIN that is not explicit")
	}
	return cmp.Or(checkToken("claim_token", r.GetClaimToken()), checkLabel("status", r.GetStatus()), checkDuration("elapsed", r.GetElapsed()),
		checkDuration("retry_after", r.GetRetryAfter()), checkResult(r.GetResult()), checkReferences(r.GetReferences()))
}

func checkResolve(r *pb.ResolveRequest) error {
	if !enum.Known(r.GetKind()) {
		return badRequest("kind must be COMPLETED, FAILED, NOT_APPLIED or CANCELLED")
	}
	if r.GetForce() && r.GetService() != "" {
		return errorf(pb.Reason_REASON_FORBIDDEN, "only a person may force a verdict")
	}
	if r.GetExaminedVersion() == 0 && r.GetKind() != pb.VerdictKind_VERDICT_KIND_CANCELLED && !recovers(r) {
		return badRequest("examined_version is missing: read the operation, look at the real world, then give the version that was read")
	}
	return cmp.Or(checkToken("token", r.GetToken()), checkNote("by", cmp.Or(r.GetBy(), r.GetService())),
		checkNote("why", r.GetWhy()), checkResult(r.GetResult()))
}

func checkCall(call *pb.Call) error {
	key := call.GetKey()
	if key == nil {
		return nil
	}
	if err := cmp.Or(ident.CheckStep(key.GetStep()), ident.CheckText("the scope", key.GetScope()), ident.CheckText("the ID", key.GetId())); err != nil {
		return badRequest("call.key: %v", err)
	}
	err := cmp.Or(checkUnknown("call", call), checkUnknown("call.key", key), checkUnknown("call.created_at", call.GetCreatedAt()),
		checkDuration("call.keep_result", call.GetKeepResult()), checkUnknown("call.result_since", call.GetResultSince()))
	if call.GetFingerprint() != nil {
		err = cmp.Or(err, checkFingerprint(call.GetFingerprint()))
	}
	if call.GetCreatedAt() == nil || call.GetToken() != nil {
		err = cmp.Or(err, checkToken("call.token", call.GetToken()))
	}
	return err
}

func badRequest(format string, args ...any) error {
	return errorf(pb.Reason_REASON_BAD_REQUEST, format, args...)
}

func checkKey(key *pb.OperationKey) error {
	if err := ident.CheckID(key.GetId()); err != nil {
		return errorf(pb.Reason_REASON_BAD_ID, "%v", err)
	}
	if err := cmp.Or(ident.CheckStep(key.GetStep()), ident.CheckText("the scope", key.GetScope())); err != nil {
		return badRequest("%v", err)
	}
	return checkUnknown("key", key)
}

// checkUnknown keeps payloads out of the log, where they would hide in unknown fields.
func checkUnknown(field string, m proto.Message) error {
	if n := len(m.ProtoReflect().GetUnknown()); n > maxUnknown {
		return badRequest("%s holds %d bytes of unknown fields, over the limit of %d", field, n, maxUnknown)
	}
	return nil
}

func checkToken(field string, token []byte) error {
	if len(token) < minToken || len(token) > maxToken {
		return badRequest("%s must be %d to %d random bytes, not %d", field, minToken, maxToken, len(token))
	}
	return nil
}

func checkLabel(field, label string) error {
	if len(label) > maxLabel {
		return badRequest("%s is %d bytes long, over the limit of %d", field, len(label), maxLabel)
	}
	if err := ident.CheckText(field, label); err != nil {
		return badRequest("%v", err)
	}
	return nil
}

func checkNote(field, note string) error {
	switch {
	case strings.TrimSpace(note) == "":
		return badRequest("%s is missing", field)
	case len(note) > maxNote:
		return badRequest("%s is %d bytes long, over the limit of %d", field, len(note), maxNote)
	case !utf8.ValidString(note):
		return badRequest("%s is not UTF-8", field)
	}
	return nil
}

func checkDuration(field string, d *durationpb.Duration) error {
	if d != nil && (!d.IsValid() || d.AsDuration() < 0) {
		return badRequest("%s must be a duration of zero or more", field)
	}
	return checkUnknown(field, d)
}

func checkFingerprint(f *pb.Fingerprint) error {
	if n := len(f.GetDigest()); n == 0 || n > maxDigest || max(len(f.GetWholeDigest()), len(f.GetCanonicalDigest()), len(f.GetScopeDigest())) > maxDigest {
		return badRequest("the fingerprint needs a digest of 1 to %d bytes", maxDigest)
	}
	return cmp.Or(checkLabel("fingerprint.scheme", f.GetScheme()), checkLabel("fingerprint.key_id", f.GetKeyId()),
		checkUnknown("fingerprint", f))
}

func checkResult(r *pb.Result) error {
	if n := len(r.GetData()); n > ident.MaxResult {
		return errorf(pb.Reason_REASON_TOO_LARGE,
			"the result is %d bytes long, over the limit of %d: leave it out and set result_too_large", n, ident.MaxResult)
	}
	return cmp.Or(checkLabel("result.scheme", r.GetScheme()), checkLabel("result.key_id", r.GetKeyId()), checkUnknown("result", r))
}

func checkReferences(refs []*pb.Reference) error {
	if err := ident.CheckReferences(refs); err != nil {
		return badRequest("%v", err)
	}
	for _, ref := range refs {
		if err := checkUnknown("a reference", ref); err != nil {
			return err
		}
	}
	return nil
}
