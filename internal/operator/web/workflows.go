package web

import (
	"context"
	"net/http"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
)

type workflow struct {
	Name  string
	Steps []*pb.Agreement
}

// steps reads the current revisions of one workflow, or of all, by name.
func (s *site) steps(ctx context.Context, workflow string) ([]*pb.Agreement, error) {
	var steps []*pb.Agreement
	for token := ""; ; {
		resp, err := s.ListSteps(ctx, &pb.ListStepsRequest{Workflow: workflow, PageToken: token})
		if err != nil {
			return nil, err
		}
		steps = append(steps, resp.GetAgreements()...)
		if token = resp.GetNextPageToken(); token == "" {
			return steps, nil
		}
	}
}

// stepChoices lists every step, with one chosen.
func (s *site) stepChoices(ctx context.Context, chosen string) ([]choice, error) {
	steps, err := s.steps(ctx, "")
	choices := make([]choice, len(steps))
	for i, a := range steps {
		choices[i] = choice{Value: a.GetStep(), Label: a.GetStep(), Chosen: a.GetStep() == chosen}
	}
	return choices, err
}

func (s *site) showWorkflows(v *visit) error {
	steps, err := s.steps(v.r.Context(), "")
	if err != nil {
		return err
	}
	var workflows []*workflow
	for _, a := range steps {
		if name := registry.Workflow(a.GetStep()); len(workflows) == 0 || workflows[len(workflows)-1].Name != name {
			workflows = append(workflows, &workflow{Name: name})
		}
		last := workflows[len(workflows)-1]
		last.Steps = append(last.Steps, a)
	}
	return v.render(http.StatusOK, "workflows", workflows)
}
