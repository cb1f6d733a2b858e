package ledger

import (
	"cmp"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/protocol/ident"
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

func checkID(id string) error {
	if err := ident.CheckID(id); err != nil {
		return errorf(pb.Reason_REASON_BAD_ID, "%v", err)
	}
	return nil
}

func checkKey(key *pb.OperationKey) error {
	if err := checkID(key.GetId()); err != nil {
		return err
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
