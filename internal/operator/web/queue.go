package web

import (
	"cmp"
	"context"
	"net/http"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

const (
	operationsPerPage = 50
	// maxListCalls bounds the search for one page, as a listing may return short ones.
	maxListCalls = 20
	anyState     = "any"
)

type queuePage struct {
	Steps, States, Findings []choice
	Scope, Reference        string
	NewestFirst, Observed   bool
	// Filtered means that this is not simply every uncertain operation.
	Filtered bool

	List        *pb.ListOperationsResponse
	First, Next string
	Problem     *problem
}

func (s *site) showQueue(v *visit) error {
	state := cmp.Or(v.query("state"), "uncertain")
	page := queuePage{
		States: enumChoices(enum.Name[pb.State], state), Findings: enumChoices(enum.Word[pb.FindingKind], v.query("finding")),
		Scope: v.query("scope"), Reference: v.query("reference"), NewestFirst: v.query("order") == "newest",
		Observed: v.query("observed") != "",
	}
	page.States = append(page.States, choice{Value: anyState, Label: "Any state", Chosen: state == anyState})
	page.Filtered = enum.Normalize(state) != "uncertain" || page.Observed || v.query("step")+v.query("finding")+page.Scope+page.Reference != ""
	var err error
	if page.Steps, err = s.stepChoices(v.r.Context(), v.query("step")); err != nil {
		return err
	}
	req, err := listRequest(v, state)
	if err != nil {
		page.Problem = refuse(http.StatusBadRequest, "%s", sentence(err.Error()))
	} else if page.List, err = s.operations(v.r.Context(), req, operationsPerPage); err != nil {
		page.Problem = problemOf(err)
	}
	pageURL := func(token string) string {
		pairs := []string{"after", token}
		for _, name := range []string{"state", "step", "finding", "scope", "reference", "order", "observed"} {
			pairs = append(pairs, name, v.query(name))
		}
		return address("/operations", pairs...)
	}
	if v.query("after") != "" {
		page.First = pageURL("")
	}
	if token := page.List.GetNextPageToken(); token != "" {
		page.Next = pageURL(token)
	}
	return v.render(page.Problem.status(), "queue", page)
}

func listRequest(v *visit, state string) (*pb.ListOperationsRequest, error) {
	req := &pb.ListOperationsRequest{Step: v.query("step"), NewestFirst: v.query("order") == "newest", PageToken: v.query("after")}
	if state != anyState {
		parsed, err := explain.ParseState(state)
		if err != nil {
			return nil, err
		}
		req.States, req.SkipObservedDoubt = []pb.State{parsed}, v.query("observed") == ""
	}
	if finding := v.query("finding"); finding != "" {
		parsed, err := explain.ParseFinding(finding)
		if err != nil {
			return nil, err
		}
		req.Findings = []pb.FindingKind{parsed}
	}
	if scope := v.query("scope"); scope != "" {
		req.Scope = &scope
	}
	req.Reference = explain.ParseReference(v.query("reference"))
	return req, nil
}

// operations fills a page from as many listings as that takes, within maxListCalls.
func (s *site) operations(ctx context.Context, req *pb.ListOperationsRequest, size int) (*pb.ListOperationsResponse, error) {
	page := &pb.ListOperationsResponse{}
	for range maxListCalls {
		req.PageSize = uint32(size - len(page.Operations))
		resp, err := s.ListOperations(ctx, req)
		if err != nil {
			return nil, err
		}
		page.Operations, page.NextPageToken, page.Now = append(page.Operations, resp.GetOperations()...), resp.GetNextPageToken(), resp.GetNow()
		if req.PageToken = page.NextPageToken; req.PageToken == "" || len(page.Operations) >= size {
			break
		}
	}
	return page, nil
}

func enumChoices[E enum.Enum](name func(E) string, chosen string) []choice {
	var choices []choice
	for _, value := range enum.Values[E]() {
		label := name(value)
		choices = append(choices, choice{Value: strings.ToLower(label), Label: label, Chosen: enum.Normalize(label) == enum.Normalize(chosen)})
	}
	return choices
}
