package web

import (
	"cmp"
	"fmt"
	"net/http"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/operator/explain"
	"github.com/retryledger/retryledger/registry"
)

func (s *site) pauseStep(v *visit) error {
	return s.changePause(v, "already paused", func(step, author string) (bool, error) {
		resp, err := s.PauseStep(v.r.Context(), &pb.PauseStepRequest{Step: step, Author: author})
		return resp.GetChanged(), err
	})
}

func (s *site) resumeStep(v *visit) error {
	return s.changePause(v, "not paused", func(step, author string) (bool, error) {
		resp, err := s.ResumeStep(v.r.Context(), &pb.ResumeStepRequest{Step: step, Author: author})
		return resp.GetChanged(), err
	})
}

// changePause answers a pause or resume button. unchanged describes a step that needed no change.
func (s *site) changePause(v *visit, unchanged string, change func(step, author string) (changed bool, err error)) error {
	if err := s.checkRevision(v); err != nil {
		return err
	}
	step := v.field("step")
	switch changed, err := change(step, strings.TrimSpace(v.field("author"))); {
	case err != nil:
		return err
	case !changed:
		return refuse(http.StatusConflict, "%s is %s. Nothing changed.", step, unchanged)
	}
	return v.redirect(threadURL(registry.Workflow(step), 1))
}

// checkRevision refuses a button from a page that showed an older revision, so that
// nobody ends a pause that they have not seen.
func (s *site) checkRevision(v *visit) error {
	if v.field("revision") == "" {
		return nil
	}
	resp, err := s.GetStep(v.r.Context(), &pb.GetStepRequest{Step: v.field("step")})
	a := resp.GetAgreement()
	if err != nil || fmt.Sprint(a.GetRevision()) == v.field("revision") {
		return err
	}
	state := "not paused"
	if a.GetPaused() {
		state = "paused"
	}
	return refuse(http.StatusConflict, "Nothing was done, as %s has changed since your page was shown. It is %s, under revision %d, which %s made at %s.",
		a.GetStep(), state, a.GetRevision(), cmp.Or(a.GetAuthor(), "an unnamed author"), explain.Time(a.GetCreatedAt().AsTime()))
}
