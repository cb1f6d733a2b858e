package web

import (
	"net/http"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
)

func (s *site) pauseStep(v *visit) error {
	resp, err := s.PauseStep(v.r.Context(), &pb.PauseStepRequest{Step: v.field("step"), Author: strings.TrimSpace(v.field("author"))})
	switch {
	case err != nil:
		return err
	case !resp.GetChanged():
		return refuse(http.StatusConflict, "%s is already paused. Nothing changed.", v.field("step"))
	}
	return v.redirect(threadURL(registry.Workflow(v.field("step")), 1))
}

func (s *site) resumeStep(v *visit) error {
	resp, err := s.ResumeStep(v.r.Context(), &pb.ResumeStepRequest{Step: v.field("step"), Author: strings.TrimSpace(v.field("author"))})
	switch {
	case err != nil:
		return err
	case !resp.GetChanged():
		return refuse(http.StatusConflict, "%s is not paused. Nothing changed.", v.field("step"))
	}
	return v.redirect(threadURL(registry.Workflow(v.field("step")), 1))
}
