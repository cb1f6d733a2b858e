package cli

import (
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/registry"
)

// checkDrift compares agreements with the server's. It only reads what anybody may, so a job that
// checks needs no token that could apply, and sees even a difference that apply would refuse.
func checkDrift(cmd *cobra.Command, c *client, agreements []*pb.Agreement, asJSON bool) error {
	stored, err := c.steps(cmd.Context(), "")
	if err != nil {
		return err
	}
	current, workflows := map[string]*pb.Agreement{}, map[string]bool{}
	for _, a := range stored {
		current[a.GetStep()] = a
	}
	plan := &pb.RegisterStepsResponse{}
	for _, a := range agreements {
		r, err := compareStep(current[a.GetStep()], a)
		if err != nil {
			return err
		}
		plan.Registrations, workflows[registry.Workflow(a.GetStep())] = append(plan.Registrations, r), true
		delete(current, a.GetStep())
	}
	if !asJSON {
		printPlan(cmd.OutOrStdout(), plan.GetRegistrations())
	}
	// Steps that no file names are not drift: apply would leave them, and other files may hold them.
	for _, a := range stored {
		if step := a.GetStep(); current[step] != nil && !a.GetRetired() && workflows[registry.Workflow(step)] {
			cmd.PrintErrf("? %s: on the server, but in none of these files. If it is no longer used: retryledger steps retire %[1]s\n", safe(step))
		}
	}
	drifted, summary := countChanged(plan), "No drift."
	if drifted > 0 {
		summary = fmt.Sprintf("Drift in %s. Nothing was stored.", explain.Count(drifted, "step"))
	}
	if err := printResult(cmd, asJSON, plan, "\n"+summary+"\n"); err != nil || drifted == 0 {
		return err
	}
	return errFindings
}

// compareStep is what a dry run would answer. previous is nil for a new step.
func compareStep(previous, given *pb.Agreement) (*pb.Registration, error) {
	next := proto.CloneOf(given)
	next.Revision, next.Paused = previous.GetRevision()+1, previous.GetPaused()
	switch {
	case previous == nil || len(registry.Diff(previous, next)) > 0:
		return &pb.Registration{Agreement: next, Previous: previous, Changed: true}, nil
	case len(previous.ProtoReflect().GetUnknown()) > 0:
		return nil, fmt.Errorf("cannot compare step %s, which sets a field that this release does not know: upgrade this command", given.GetStep())
	}
	return &pb.Registration{Agreement: previous, Previous: previous}, nil
}

func countChanged(plan *pb.RegisterStepsResponse) int {
	return len(slices.DeleteFunc(slices.Clone(plan.GetRegistrations()), func(r *pb.Registration) bool { return !r.GetChanged() }))
}
