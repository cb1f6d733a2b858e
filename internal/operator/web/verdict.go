package web

import (
	"encoding/hex"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// noRecord is the version of an operation that the ledger does not know.
const noRecord = "0"

// examined is the version that a page showed first, and when that was written, in microseconds.
type examined struct{ Version, At string }

func examinedNow(op *pb.Operation) examined {
	return examined{fmt.Sprint(op.GetVersion()), fmt.Sprint(op.GetUpdatedAt().AsTime().UnixMicro())}
}

func (ex examined) outdated(op *pb.Operation) bool {
	version, _ := strconv.ParseInt(ex.Version, 10, 64) // anything else is no version of this record
	return op != nil && (version < op.GetEvidenceVersion() || version > op.GetVersion())
}

// since returns the events that came after the examined version.
func (ex examined) since(events []explain.Event) []explain.Event {
	at, _ := strconv.ParseInt(ex.At, 10, 64) // without a time, all are new
	return slices.DeleteFunc(slices.Clone(events), func(e explain.Event) bool { return e.Time.UnixMicro() <= at })
}

type verdictForm struct {
	examined
	Verdict, Why, By string
	// Confirm is set while the form asks whether to force the verdict.
	Confirm *confirmation
}

// confirmation stands for --force. Its value names one refusal of one verdict, and overrides no other.
type confirmation struct{ Refusal, Value string }

var verdictChoices = map[pb.VerdictKind]choice{
	pb.VerdictKind_VERDICT_KIND_COMPLETED:   {Label: "Completed", Hint: "The work applied. Callers learn that, but get no reply: only a terminal can give one."},
	pb.VerdictKind_VERDICT_KIND_NOT_APPLIED: {Label: "Not applied", Hint: "Nothing applied, and the owner may try again."},
	pb.VerdictKind_VERDICT_KIND_FAILED:      {Label: "Failed", Hint: "Nothing applied, and this ID must never run."},
	pb.VerdictKind_VERDICT_KIND_CANCELLED:   {Label: "Cancelled", Hint: "It is no longer wanted, and this ID must never run."},
}

func (s *site) resolve(v *visit) error {
	form := verdictForm{
		examined: examined{Version: v.field("version"), At: v.field("at")}, Verdict: v.field("verdict"),
		Why: strings.TrimSpace(v.field("why")), By: strings.TrimSpace(v.field("by")),
	}
	var (
		queue = v.queue()
		next  *pb.OperationKey
		resp  *pb.ResolveResponse
	)
	req, failure := form.request(v)
	if failure == nil {
		if queue != nil {
			next = s.afterVerdict(v.r.Context(), queue, req.Key)
		}
		resp, form.Confirm, failure = s.sendVerdict(v, req)
	}
	if resp.GetAnswer().GetDecision() == pb.Decision_DECISION_RECORDED && resp.GetStanding() == nil {
		notice := []string{"resolved", form.Version, "as", explain.Verdict(req.Kind), "of", address("", keyPairs(req.Key)...)[1:]}
		switch {
		case queue == nil || resp.GetContradiction():
			// A contradiction leaves more to do here.
			return v.redirect(queue.operationURL(req.Key, notice...))
		case next != nil:
			return v.redirect(queue.operationURL(next, notice...))
		}
		return v.redirect(queue.URL(append(notice, "after", "")...))
	}

	page, err := s.readOperation(v)
	switch {
	case err != nil && failure != nil && problemOf(failure).Status >= http.StatusInternalServerError:
		return unconfirmed(problemOf(failure))
	case err != nil:
		return err
	}
	page.Form = form
	if failure != nil {
		// The form keeps its version, since nobody has been asked to look again.
		page.Problem = unconfirmed(problemOf(failure))
	} else {
		page.refused(req.Kind, resp)
	}
	return s.renderOperation(v, page)
}

// refused shows the answer to a verdict that was not logged.
func (p *operationPage) refused(kind pb.VerdictKind, resp *pb.ResolveResponse) {
	reason := pageWords.Replace(explain.Refusal(kind, resp, p.GetNow().AsTime()))
	switch {
	case p.Form.Confirm != nil:
		p.Form.Confirm.Refusal = reason
		p.Problem = refuse(http.StatusConflict, "The verdict “%s” is not recorded yet: it needs your confirmation.", explain.Verdict(kind))
		return
	case resp.GetAnswer().GetDecision() == pb.Decision_DECISION_RECORDED:
		p.Problem = refuse(http.StatusConflict, "Yours was not recorded: the operation was already cancelled. %s", explain.Standing(resp.GetStanding()))
	default:
		p.Problem = refuse(http.StatusConflict, "The verdict “%s” was refused. %s", explain.Verdict(kind), reason)
	}
	if p.Stale() {
		// The page now shows the newer version. A verdict on that must be chosen anew.
		p.Changes, p.Form.examined, p.Form.Verdict = p.Form.since(p.Events), examinedNow(p.GetOperation()), ""
	}
}

func (form verdictForm) request(v *visit) (*pb.ResolveRequest, error) {
	kind, err := explain.ParseVerdict(form.Verdict)
	if err != nil {
		return nil, refuse(http.StatusBadRequest, "Choose a verdict.")
	}
	version, err := strconv.ParseUint(form.Version, 10, 63)
	if err != nil || version == 0 && kind != pb.VerdictKind_VERDICT_KIND_COMPLETED {
		return nil, refuse(http.StatusBadRequest, "The form does not say which version you examined. Open the operation again.")
	}
	// The token depends only on what was filled in, so a verdict that is sent again after Back counts once.
	token := ident.Sum("verdict", form.Version, form.Verdict, form.Why, form.By, v.Name)
	return &pb.ResolveRequest{Key: v.key(), Kind: kind, ExaminedVersion: int64(version), By: form.By, Why: form.Why, Token: token[:]}, nil
}

// sendVerdict forces a verdict only over the refusal that the visitor has confirmed.
// If force would overcome another, it returns the confirmation to ask for.
func (s *site) sendVerdict(v *visit, req *pb.ResolveRequest) (resp *pb.ResolveResponse, _ *confirmation, err error) {
	// Only force completes what is not on record.
	resp = &pb.ResolveResponse{Answer: &pb.Answer{Decision: pb.Decision_DECISION_REFUSED, Reason: pb.Reason_REASON_OUTDATED}}
	if req.ExaminedVersion != 0 {
		if resp, err = s.Resolve(v.r.Context(), req); resp.GetAnswer().GetDecision() != pb.Decision_DECISION_REFUSED {
			return resp, nil, err
		}
	}
	answer := resp.GetAnswer()
	sum := ident.Sum(req.Kind.String(), fmt.Sprint(req.ExaminedVersion, answer.GetReason(), answer.GetState(), answer.GetChildState()), operationURL(answer.GetChild()))
	confirm, forced := &confirmation{Value: hex.EncodeToString(sum[:8])}, proto.CloneOf(req)
	forced.Force, forced.DryRun = true, v.field("force") != confirm.Value
	tried, err := s.Resolve(v.r.Context(), forced)
	if forced.DryRun && tried.GetAnswer().GetDecision() == pb.Decision_DECISION_RECORDED {
		return resp, confirm, nil
	}
	return tried, nil, err
}

// unconfirmed keeps a failure of the server from reading as a refusal: the write may have landed.
func unconfirmed(p *problem) *problem {
	if p.Status < http.StatusInternalServerError {
		return p
	}
	return refuse(p.Status, "%s The verdict may have been recorded all the same. Sending it again is safe.", p.Text)
}

// recorded is the verdict that the visitor has just given.
type recorded struct {
	Verdict, By string
	Link        link
	// Contradiction is what to say if it was one.
	Contradiction string
}

// recorded takes the notice's text from the record, not the address, so that a link cannot fake one.
func (s *site) recorded(v *visit) *recorded {
	of, err := url.ParseQuery(v.query("of"))
	if err != nil || v.query("resolved") == "" {
		return nil
	}
	status, _ := s.Status(v.r.Context(), &pb.StatusRequest{Key: keyIn(of)}) // with no record, there is no notice
	op := status.GetOperation()
	for _, verdict := range slices.Backward(op.GetVerdicts()) {
		if fmt.Sprint(verdict.GetExaminedVersion()) != v.query("resolved") || explain.Verdict(verdict.GetKind()) != v.query("as") {
			continue
		}
		r := &recorded{Verdict: v.query("as"), By: verdict.GetBy(), Link: v.queue().Link(op.GetKey())}
		if slices.ContainsFunc(op.GetFindings(), func(f *pb.Finding) bool {
			return f.GetKind() == pb.FindingKind_FINDING_KIND_CONTRADICTION && proto.Equal(f.GetLastAt(), verdict.GetTime())
		}) {
			r.Contradiction = explain.Contradiction(op.GetSuccessor())
		}
		return r
	}
	return nil
}
