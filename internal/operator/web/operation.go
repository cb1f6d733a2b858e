package web

import (
	"fmt"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

const maxChildren = 100

type operationPage struct {
	*pb.StatusResponse
	Agreement  *pb.Agreement
	DerivedKey string
	Children   *pb.ListOperationsResponse
	Charts     []timeline
	Events     []explain.Event

	Advice   []string
	Commands []explain.Action
	Verdicts []choice
	Form     verdictForm
	Problem  *problem
	// Recorded is the verdict that the visitor has just given.
	Recorded string
}

// verdictForm carries the version that was on the page when the form was first shown.
type verdictForm struct{ Nonce, Version, Verdict, Why, By string }

var verdictChoices = map[string]choice{
	"completed":   {Label: "Completed", Hint: "The work applied. Callers learn that, but get no reply: to give one, use the command below."},
	"not-applied": {Label: "Not applied", Hint: "Nothing applied, and the owner may try again."},
	"failed":      {Label: "Failed", Hint: "Nothing applied, and this ID must never run."},
	"cancelled":   {Label: "Cancelled", Hint: "It is no longer wanted, and this ID must never run."},
}

func (v *visit) key() *pb.OperationKey {
	// A scope may begin or end with a space.
	return &pb.OperationKey{Step: v.query("step"), Scope: v.r.URL.Query().Get("scope"), Id: v.query("id")}
}

func (s *site) showOperation(v *visit) error {
	page, err := s.readOperation(v)
	if err != nil {
		return err
	}
	// The notice's text comes from the record, not the URL, so that a link cannot fake one.
	for _, verdict := range page.GetOperation().GetVerdicts() {
		if fmt.Sprint(verdict.GetExaminedVersion()) == v.query("resolved") {
			page.Recorded = explain.Verdict(verdict.GetKind()) + ", by " + verdict.GetBy()
		}
	}
	return page.render(v, verdictForm{Nonce: v.nonce(), Version: fmt.Sprint(page.GetOperation().GetVersion())}, nil)
}

func (s *site) readOperation(v *visit) (*operationPage, error) {
	ctx, key := v.r.Context(), v.key()
	status, err := s.Status(ctx, &pb.StatusRequest{Key: key})
	if rpcerr.Reason(err) == pb.Reason_REASON_UNKNOWN_OPERATION {
		return nil, refuse(http.StatusNotFound, "You asked for %s. %s", explain.Key(key), explain.NotFound)
	}
	if err != nil {
		return nil, err
	}
	step, err := s.GetStep(ctx, &pb.GetStepRequest{Step: key.GetStep(), Revision: status.GetOperation().GetRevision()})
	if err != nil {
		return nil, err
	}
	children, err := s.operations(ctx, &pb.ListOperationsRequest{Parent: key}, maxChildren)
	return &operationPage{StatusResponse: status, Agreement: step.GetAgreement(), Children: children}, err
}

func (p *operationPage) render(v *visit, form verdictForm, refusal *problem) error {
	op, now := p.GetOperation(), p.GetNow().AsTime()
	p.Form, p.Problem = form, refusal
	p.Events, p.Charts = explain.Timeline(op, p.Agreement), timelines(op, now)
	p.DerivedKey = explain.SentKey(op, p.Agreement)
	advice := explain.Advise(op, p.Agreement, now, p.Children.GetOperations()...)
	for _, paragraph := range advice.Paragraphs {
		// Here the evidence goes into a form.
		if text, cut := strings.CutSuffix(paragraph, " in --why."); cut {
			paragraph = text + "."
		}
		p.Advice = append(p.Advice, paragraph)
	}
	for _, action := range advice.Actions {
		if i := slices.Index(action.Command.Flags, "--as"); i >= 0 {
			name := action.Command.Flags[i+1]
			c := verdictChoices[name]
			c.Value, c.Chosen = name, name == form.Verdict
			p.Verdicts, p.Commands = append(p.Verdicts, c), append(p.Commands, action)
		} else if op.GetState() == pb.State_STATE_UNCERTAIN {
			p.Advice = append(p.Advice, action.When+".")
		}
	}
	return v.render(refusal.status(), "operation", p)
}

func (s *site) resolve(v *visit) error {
	form := verdictForm{
		Nonce: v.nonce(), Version: v.field("version"), Verdict: v.field("verdict"),
		Why: strings.TrimSpace(v.field("why")), By: strings.TrimSpace(v.field("by")),
	}
	kind, answer, failure := s.sendVerdict(v, form)
	if answer.GetDecision() == pb.Decision_DECISION_RECORDED {
		return v.redirect(operationURL(v.key()) + "&resolved=" + form.Version)
	}
	page, err := s.readOperation(v)
	switch {
	case err != nil && failure != nil && problemOf(failure).Status >= http.StatusInternalServerError:
		return unconfirmed(problemOf(failure))
	case err != nil:
		return err
	case failure != nil:
		// The form keeps its version, since nobody has been asked to look again.
		return page.render(v, form, unconfirmed(problemOf(failure)))
	}
	if answer.GetReason() == pb.Reason_REASON_OUTDATED {
		// The page now shows the newer version. A verdict on that must be chosen anew.
		form.Version, form.Verdict = fmt.Sprint(page.GetOperation().GetVersion()), ""
	}
	return page.render(v, form, refuse(http.StatusConflict, "The verdict “%s” was refused. %s",
		explain.Verdict(kind), explain.Refusal(kind, &pb.ResolveResponse{Answer: answer}, page.GetNow().AsTime())))
}

func (s *site) sendVerdict(v *visit, form verdictForm) (pb.VerdictKind, *pb.Answer, error) {
	kind, err := explain.ParseVerdict(form.Verdict)
	if err != nil {
		return kind, nil, refuse(http.StatusBadRequest, "Choose a verdict.")
	}
	version, err := strconv.ParseUint(form.Version, 10, 63)
	if err != nil || version == 0 {
		return kind, nil, refuse(http.StatusBadRequest, "The form does not say which version you examined. Open the operation again.")
	}
	resp, err := s.Resolve(v.r.Context(), &pb.ResolveRequest{
		Key: v.key(), Kind: kind, ExaminedVersion: int64(version), By: form.By, Why: form.Why,
		Token: writeToken(form.Nonce, form.Version, form.Verdict, form.Why, form.By),
	})
	return kind, resp.GetAnswer(), err
}

// unconfirmed keeps a failure of the server from reading as a refusal: the write may have landed.
func unconfirmed(p *problem) *problem {
	if p.Status < http.StatusInternalServerError {
		return p
	}
	return refuse(p.Status, "%s The verdict may have been recorded all the same. Sending it again is safe.", p.Text)
}

// NewDay reports whether an event is the first of its day.
func (p *operationPage) NewDay(i int) bool {
	return i == 0 || p.Events[i].Time.Format(time.DateOnly) != p.Events[i-1].Time.Format(time.DateOnly)
}
