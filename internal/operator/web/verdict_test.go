package web_test

import (
	"crypto/rand"
	"net/http"
	"strings"
	"testing"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// child sends a call from a parent's handler, and returns its key and the function that reports on it.
func (s *site) child(parent *pb.OperationKey, id string) (*pb.OperationKey, func(pb.Outcome)) {
	ctx, token, request := s.t.Context(), []byte(rand.Text()), &pb.Fingerprint{Scheme: "v1", Digest: []byte("a")}
	child := &pb.OperationKey{Step: "shop/capture", Id: id}
	sent := must(s.ledger.RecordAttempt(ctx, &pb.RecordAttemptRequest{
		Key: child, Service: "payments", Revision: 1, Token: token, Intent: pb.Intent_INTENT_SEND, Fingerprint: request, Parent: parent,
	}))
	must(s.ledger.Claim(ctx, &pb.ClaimRequest{Key: child, Service: "bank", Revision: 1, Token: token, Fingerprint: request, Permit: sent.GetAnswer().GetPermit()}))
	return child, func(outcome pb.Outcome) {
		must(s.ledger.Complete(ctx, &pb.CompleteRequest{Key: child, Service: "bank", ClaimToken: token, Outcome: outcome}))
	}
}

func (p page) confirmation() string { return p.find(`name="force" value="(\w+)"`) }

func TestBrowserKeepsTheVersionInItsAddress(t *testing.T) {
	t.Parallel()
	s := start(t)
	operation := s.uncertain("order-1")
	pinned := s.get(operation, "Accept", "text/html").want(http.StatusSeeOther).header.Get("Location")
	first := s.get(pinned, "Accept", "text/html").want(http.StatusOK).lacks("has changed")
	s.after(time.Second)
	s.post(operation, first.form("verdict", "completed", "why", "found it", "by", "other")).want(http.StatusSeeOther)

	again := s.get(pinned, "Accept", "text/html").want(http.StatusOK, "has changed since")
	equal(t, "the version", again.form().Get("version"), first.form().Get("version"))
	changes := again.find(`(?s)What has changed(.*?)</section>`)
	equal(t, "only the news is listed", strings.Contains(changes, "verdict by other") && !strings.Contains(changes, "attempt 1"), true)
	s.post(operation, again.form("verdict", "failed", "why", "my evidence", "by", "me")).
		want(http.StatusConflict, "stands is completed, by other", "has changed since", "my evidence")
}

func TestSuccessAfterAVerdictOfFailedIsAdvisedAsApplied(t *testing.T) {
	t.Parallel()
	s := start(t)
	operation, report := s.claim(key("order-1"))
	s.after(time.Minute)
	s.post(operation, s.get(operation).form("verdict", "failed", "why", "no row", "by", "oncall")).want(http.StatusSeeOther)
	s.get(operation).want(http.StatusOK, "needs a new ID")
	report(pb.Outcome_OUTCOME_COMPLETED, nil)
	s.get(operation).want(http.StatusOK, "The work applied, although FAILED is final").lacks("needs a new ID")
}

func TestConfirmationForcesOnlyTheVerdictAndRefusalThatWereShown(t *testing.T) {
	t.Parallel()
	s := start(t)
	operation, report := s.claim(key("parent"))
	_, reportChild := s.child(key("parent"), "child")
	report(pb.Outcome_OUTCOME_UNCERTAIN, nil)
	form := s.get(operation).want(http.StatusOK, "asked to confirm").lacks("--force").form("verdict", "failed", "why", "looked", "by", "oncall")
	form.Set("force", s.post(operation, form).want(http.StatusConflict, "may yet apply", "looked").lacks("--force").confirmation())

	form.Set("verdict", "not-applied")
	s.post(operation, form).want(http.StatusConflict, "needs your confirmation")
	form.Set("verdict", "failed")
	reportChild(pb.Outcome_OUTCOME_COMPLETED)
	form.Set("force", s.post(operation, form).want(http.StatusConflict, "which applied").confirmation())
	equal(t, "verdicts", len(s.verdicts("parent")), 0)
	s.post(operation, form).want(http.StatusSeeOther)
	equal(t, "forced", s.verdicts("parent")[0].GetForced(), true)
}

func TestWorkThatTheLedgerNeverDoubtedOrForgotIsRecordedOnceConfirmed(t *testing.T) {
	t.Parallel()
	s := start(t)
	_, report := s.claim(key("released"))
	report(pb.Outcome_OUTCOME_NOT_APPLIED, nil)
	for _, id := range []string{"released", "forgotten"} {
		operation := "/operation?step=shop/hook&id=" + id
		form := s.get(operation).form("verdict", "completed", "why", "in the journal", "by", "oncall")
		form.Set("force", s.post(operation, form).want(http.StatusConflict, "needs your confirmation", "in the journal").confirmation())
		for range 2 {
			s.get(s.post(operation, form).want(http.StatusSeeOther).header.Get("Location")).want(http.StatusOK, "is recorded", "forced verdict by oncall")
		}
		equal(t, "verdicts", len(s.verdicts(id)), 1)
	}
}

func TestRoleThatMayNotActIsShownNoFormAndIsRefused(t *testing.T) {
	t.Parallel()
	s := start(t)
	operation := s.uncertain("order-1")
	form := s.get(operation).form("verdict", "completed", "why", "typed", "text", "typed", "step", hook)
	s.token("oncall", pb.Role_ROLE_OPERATOR)
	viewer, deployer := cookie(s.token("support", pb.Role_ROLE_VIEWER)), cookie(s.token("ci", pb.Role_ROLE_DEPLOYER))
	s.get(operation, viewer...).want(http.StatusOK, "UNCERTAIN", "takes an operator’s token").lacks("<textarea", "ops resolve")
	s.get("/operation?step=shop/hook&id=unknown", viewer...).want(http.StatusNotFound).lacks("<textarea")
	s.get("/", viewer...).want(http.StatusOK, "Operations", "Audit")
	s.get("/", deployer...).lacks(`href="/operations"`, `href="/audit"`)
	for _, visitor := range [][]string{viewer, deployer} {
		s.get(thread, visitor...).want(http.StatusOK).lacks("<textarea", "/steps/pause", `name="answer"`)
		for _, path := range []string{operation, thread, "/steps/pause"} {
			s.post(path, form, visitor...).want(http.StatusForbidden, "typed")
		}
	}
	equal(t, "writes", len(s.verdicts("order-1"))+len(s.replies()), 0)
}
