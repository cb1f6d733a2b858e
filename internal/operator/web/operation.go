package web

import (
	"net/http"
	"slices"
	"strings"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
)

// operationPage has no Operation if the ledger has no record of its key.
type operationPage struct {
	*pb.StatusResponse
	Key        *pb.OperationKey
	Agreement  *pb.Agreement
	DerivedKey string
	Chain      *chain
	Charts     []timeline
	Events     []explain.Event

	Queue    filter
	Progress *progress
	Recorded *recorded

	Advice   []string
	Commands []explain.Action
	options  []explain.Option
	children *pb.ListOperationsResponse
	Form     verdictForm
	// Changes are what has happened since the visitor began to look.
	Changes []explain.Event
	Problem *problem
}

// pageWords fits the advice for a terminal to a page, which has a form for its flags.
var pageWords = strings.NewReplacer(", with your evidence in --why.", ", with your evidence.", explain.WithForce, "and confirm it.")

func (v *visit) key() *pb.OperationKey { return keyIn(v.r.URL.Query()) }

func (s *site) showOperation(v *visit) error {
	page, err := s.readOperation(v)
	if err != nil {
		return err
	}
	if page.GetOperation() == nil {
		page.Form.examined = examined{Version: noRecord}
		return s.renderOperation(v, page)
	}
	page.Form.examined = examined{Version: v.query("version"), At: v.query("at")}
	if page.Form.Version == "" {
		page.Form.examined = examinedNow(page.GetOperation())
		// After Back or a reload a browser asks for the page again, and may put what was typed into
		// the new one. Only the address lasts, so that must hold the version. A script keeps its own.
		if v.MayResolve && len(page.options) > 0 && strings.Contains(v.r.Header.Get("Accept"), "text/html") {
			query := v.r.URL.Query()
			query.Set("version", page.Form.Version)
			query.Set("at", page.Form.At)
			return v.redirect("/operation?" + query.Encode())
		}
	}
	page.Recorded = s.recorded(v)
	return s.renderOperation(v, page)
}

// readOperation reads what a verdict rests on.
func (s *site) readOperation(v *visit) (*operationPage, error) {
	ctx, key := v.r.Context(), v.key()
	page := &operationPage{Key: key, Queue: v.queue()}
	status, err := s.Status(ctx, &pb.StatusRequest{Key: key})
	if rpcerr.Reason(err) == pb.Reason_REASON_UNKNOWN_OPERATION {
		page.options = []explain.Option{{Kind: pb.VerdictKind_VERDICT_KIND_COMPLETED, NeedsForce: true}}
		return page, nil
	}
	if err != nil {
		return nil, err
	}
	op, now := status.GetOperation(), status.GetNow().AsTime()
	step, err := s.GetStep(ctx, &pb.GetStepRequest{Step: key.GetStep(), Revision: op.GetRevision()})
	if err != nil {
		return nil, err
	}
	if page.children, err = s.operations(ctx, &pb.ListOperationsRequest{Parent: key}, maxChildren); err != nil {
		return nil, err
	}
	page.StatusResponse, page.Agreement = status, step.GetAgreement()
	page.Events, page.Charts = explain.Timeline(op, page.Agreement), timelines(op, now)
	page.DerivedKey = explain.SentKey(op, page.Agreement)
	advice := explain.Advise(op, page.Agreement, now, page.children.GetOperations()...)
	page.options = advice.Verdicts
	for _, paragraph := range advice.Paragraphs {
		page.Advice = append(page.Advice, pageWords.Replace(paragraph))
	}
	for _, action := range advice.Actions {
		if action.Command.Verb == "resolve" {
			page.Commands = append(page.Commands, action)
		} else if op.GetState() == pb.State_STATE_UNCERTAIN {
			page.Advice = append(page.Advice, action.When+".")
		}
	}
	return page, nil
}

func (s *site) renderOperation(v *visit, page *operationPage) (err error) {
	op := page.GetOperation()
	if op == nil {
		if page.Problem == nil {
			page.Problem = refuse(http.StatusNotFound, "%s", explain.NotFound)
		}
		return v.render(page.Problem.Status, "unknown", page)
	}
	if page.Chain, err = s.chain(v.r.Context(), page.Queue, op, page.children); err != nil {
		return err
	}
	if page.Stale() {
		page.Changes = page.Form.since(page.Events)
	}
	page.Progress = s.progress(v.r.Context(), page.Queue, op)
	return v.render(page.Problem.status(), "operation", page)
}

// Stale reports whether the form is bound to a version on which the ledger takes no verdict any more.
func (p *operationPage) Stale() bool { return p.Form.outdated(p.GetOperation()) }

// Verdicts are those to offer. A stale form always takes evidence of an effect.
func (p *operationPage) Verdicts() (choices []choice) {
	options, found := p.options, explain.Option{Kind: pb.VerdictKind_VERDICT_KIND_COMPLETED}
	if p.Stale() && !slices.ContainsFunc(options, func(o explain.Option) bool { return o.Kind == found.Kind }) {
		options = slices.Insert(slices.Clone(options), 0, found)
	}
	for _, option := range options {
		c := verdictChoices[option.Kind]
		c.Value = explain.Verdict(option.Kind)
		c.Chosen = c.Value == p.Form.Verdict
		if option.Kind == found.Kind && denied(p.GetOperation()) {
			c.Hint = "The work applied after all. That is logged as a contradiction, and this ID will never run."
		}
		if option.NeedsForce {
			c.Hint += " You will be asked to confirm it."
		}
		choices = append(choices, c)
	}
	return choices
}

// denied reports an operation of which the ledger has been told that it did not apply.
func denied(op *pb.Operation) bool {
	state := op.GetState()
	return state == pb.State_STATE_FAILED || state == pb.State_STATE_NOT_APPLIED || state == pb.State_STATE_PENDING && op.GetEscalated()
}

// Urgent reports whether the form is what the visitor came for, or has been used.
func (p *operationPage) Urgent() bool {
	return p.GetOperation().GetState() == pb.State_STATE_UNCERTAIN || p.Stale() || p.Form.Why != ""
}

// NewDay reports whether an event is the first of its day.
func (p *operationPage) NewDay(i int) bool {
	return i == 0 || p.Events[i].Time.Format(time.DateOnly) != p.Events[i-1].Time.Format(time.DateOnly)
}
