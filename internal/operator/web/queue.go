package web

import (
	"context"
	"strings"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

const (
	operationsPerPage = 50
	// maxListCalls bounds the search for one page, as a listing may return short ones.
	maxListCalls = 20
	// auditScan is how many operations one listing reads for an audit's kind, which has no index.
	auditScan = 500
)

// Waiting is how many operations of a step wait for a verdict, and when the oldest began.
type Waiting struct {
	Step   string
	Count  int64
	Oldest time.Time
}

type queuePage struct {
	Filter                  filter
	Steps, States, Findings []choice
	Waiting                 []Waiting
	// Uncounted means that Waiting could not be read.
	Uncounted bool
	Recorded  *recorded

	List        *pb.ListOperationsResponse
	First, Next string
	Problem     *problem
}

func (s *site) showQueue(v *visit) error {
	ctx, f := v.r.Context(), newFilter(v.r.URL.Query())
	page := queuePage{
		Filter: f, Recorded: s.recorded(v),
		States: enumChoices(enum.Name[pb.State], f["state"]), Findings: enumChoices(enum.Word[pb.FindingKind], f["finding"]),
	}
	page.States = append(page.States, choice{Value: anyState, Label: "Any state", Chosen: f["state"] == anyState})
	var err error
	if page.Steps, err = s.stepChoices(ctx, f["step"]); err != nil {
		return err
	}
	req, err := f.request()
	if err == nil {
		req.PageToken = f["after"]
		if f["audit"] != "" {
			req.PageSize = auditScan
		}
		page.List, err = s.operations(ctx, req, operationsPerPage)
	}
	if err != nil {
		page.Problem = problemOf(err)
	}
	page.Waiting, err = s.Backlog(ctx)
	page.Uncounted = err != nil
	if f["after"] != "" {
		page.First = f.URL("after", "")
	}
	if token := page.List.GetNextPageToken(); token != "" {
		page.Next = f.URL("after", token)
	}
	return v.render(page.Problem.status(), "queue", page)
}

// Total is how many operations wait for a verdict.
func (p queuePage) Total() int64 { return total(p.Waiting, "") }

// total adds up the counts of one step, or of all.
func total(waiting []Waiting, step string) (n int64) {
	for _, w := range waiting {
		if step == "" || w.Step == step {
			n += w.Count
		}
	}
	return n
}

// StepURL leads to the uncertain operations of a step, or of all, in the order now chosen.
func (p queuePage) StepURL(step string) string {
	return address("/operations", "step", step, "order", p.Filter["order"])
}

// operations fills a page from as many listings as that takes, within maxListCalls.
// If the request sets a size for each listing, the page may be longer than asked.
func (s *site) operations(ctx context.Context, req *pb.ListOperationsRequest, size int) (*pb.ListOperationsResponse, error) {
	page, scan := &pb.ListOperationsResponse{}, req.GetPageSize()
	for range maxListCalls {
		req.PageSize = max(scan, uint32(size-len(page.Operations)))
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
