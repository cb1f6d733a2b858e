package web_test

import (
	"net/http"
	"net/url"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func TestOnlyAnOperatorPausesAndResumesAStep(t *testing.T) {
	t.Parallel()
	s := start(t)
	operator, form := cookie(s.token("oncall", pb.Role_ROLE_OPERATOR)), url.Values{"step": {hook}, "author": {"forged"}}
	s.get(thread).want(http.StatusOK).lacks("Pause hook")
	s.post("/steps/pause", form, cookie(s.token("writer", pb.Role_ROLE_AUTHOR))...).want(http.StatusForbidden)
	s.post("/steps/resume", form, operator...).want(http.StatusConflict, "is not paused")

	s.get(thread, operator...).want(http.StatusOK, "Pause hook")
	s.post("/steps/pause", form, operator...).want(http.StatusSeeOther)
	s.get("/").want(http.StatusOK, "hook paused")
	s.get(thread, operator...).want(http.StatusOK, "Resume hook", "oncall paused the step shop/hook")
	s.post("/steps/resume", form, operator...).want(http.StatusSeeOther)
	s.get("/").want(http.StatusOK).lacks("paused")
}
