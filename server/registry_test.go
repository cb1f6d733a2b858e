package server

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/limits"
)

func propose(agreements ...*pb.Agreement) *pb.RegisterStepsRequest {
	req := &pb.RegisterStepsRequest{Author: "platform"}
	for _, a := range agreements {
		req.Proposals = append(req.Proposals, &pb.Proposal{Agreement: a})
	}
	return req
}

func (n *node) register(a *pb.Agreement) *pb.Registration {
	n.t.Helper()
	return must(n.RegisterSteps(n.t.Context(), propose(a)))(n.t).GetRegistrations()[0]
}

func (n *node) step(step string) *pb.Agreement {
	n.t.Helper()
	return must(n.GetStep(n.t.Context(), &pb.GetStepRequest{Step: step}))(n.t).GetAgreement()
}

func (n *node) follow(after uint64) pb.Registry_FollowStepsClient {
	return must(n.FollowSteps(n.t.Context(), &pb.FollowStepsRequest{After: after}))(n.t)
}

func noted(step, note string) *pb.Agreement {
	a := agreement(step, "orders", "payments")
	a.Note = note
	return a
}

func TestEachChangeOfAStepIsOneRevision(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n, ctx := start(t, db), t.Context()
		equal(t, "an identical proposal", n.register(noted(charge, "")).GetChanged(), false)
		dry := propose(noted(charge, "second"))
		dry.DryRun = true
		equal(t, "a dry run", must(n.RegisterSteps(ctx, dry))(t).GetRegistrations()[0].GetChanged(), true)
		equal(t, "after a dry run", n.step(charge).GetRevision(), 1)

		second := n.register(noted(charge, "second"))
		if a := second.GetAgreement(); a.GetRevision() != 2 || a.GetAuthor() != "platform" || a.GetCreatedAt() == nil ||
			a.GetMaxAttempts() != 3 || second.GetPrevious().GetRevision() != 1 {
			t.Errorf("registered %v", second)
		}
		refused(t, errOf(n.RetireStep(ctx, &pb.RetireStepRequest{Step: charge, ExpectedRevision: new(uint32(1))})), pb.Reason_REASON_OUTDATED)
		for range 2 {
			equal(t, "retiring", must(n.RetireStep(ctx, &pb.RetireStepRequest{Step: charge}))(t).GetAgreement().GetRevision(), 3)
		}
		equal(t, "reviving", n.register(noted(charge, "second")).GetAgreement().GetRetired(), false)

		var history []string
		for req := (&pb.ListRevisionsRequest{Step: charge, PageSize: 3}); len(history) == 0 || req.PageToken != ""; {
			page := must(n.ListRevisions(ctx, req))(t)
			for _, a := range page.GetAgreements() {
				history = append(history, fmt.Sprint(a.GetRevision(), a.GetRetired()))
			}
			req.PageToken = page.GetNextPageToken()
		}
		equal(t, "history", strings.Join(history, ", "), "1 false, 2 false, 3 true, 4 false")
		equal(t, "an old revision", must(n.GetStep(ctx, &pb.GetStepRequest{Step: charge, Revision: 1}))(t).GetAgreement().GetNote(), "")
		refused(t, errOf(n.GetStep(ctx, &pb.GetStepRequest{Step: charge, Revision: 5})), pb.Reason_REASON_UNKNOWN_STEP)
		refused(t, errOf(n.RetireStep(ctx, &pb.RetireStepRequest{Step: "shop/none"})), pb.Reason_REASON_UNKNOWN_STEP)
	})
}

func TestStepsAreListedByNameInPages(t *testing.T) {
	t.Parallel()
	n, ctx := start(t, sqliteFile(t)), t.Context()
	n.register(noted("bank/wire", ""))
	first := must(n.ListSteps(ctx, &pb.ListStepsRequest{Workflow: "shop", PageSize: 2}))(t)
	last := must(n.ListSteps(ctx, &pb.ListStepsRequest{Workflow: "shop", PageToken: first.GetNextPageToken()}))(t)
	var names []string
	for _, a := range append(first.GetAgreements(), last.GetAgreements()...) {
		names = append(names, a.GetStep())
	}
	equal(t, "steps", fmt.Sprint(names), fmt.Sprint([]string{charge, hook, ship}))
	equal(t, "the last token", last.GetNextPageToken(), "")
	refused(t, errOf(n.ListSteps(ctx, &pb.ListStepsRequest{PageToken: "junk"})), pb.Reason_REASON_BAD_REQUEST)
	refused(t, errOf(n.ListRevisions(ctx, &pb.ListRevisionsRequest{Step: charge, PageToken: "9"})), pb.Reason_REASON_BAD_REQUEST)
}

func TestRegistrationIsAllOrNothingAndNamesEveryProblem(t *testing.T) {
	t.Parallel()
	n, good := start(t, sqliteFile(t)), noted("shop/good", "")
	rival := noted(charge, "")
	rival.Step = "shop/rival"
	for fields, req := range map[string]*pb.RegisterStepsRequest{
		"[sender receiver]": propose(good, agreement("shop/a", "", "payments"), agreement("shop/b", "orders", "")),
		"[grpc]":            propose(good, rival),
		"[step]":            propose(good, good),
		"[]":                propose(good, nil),
	} {
		err := errOf(n.RegisterSteps(t.Context(), req))
		refused(t, err, pb.Reason_REASON_BAD_REQUEST)
		var got []string
		for _, v := range status.Convert(err).Details()[1].(*errdetails.BadRequest).GetFieldViolations() {
			got = append(got, v.GetField())
		}
		equal(t, "fields", fmt.Sprint(got), fields)
	}
	outdated := propose(good, noted(charge, "changed"))
	outdated.Proposals[1].ExpectedRevision = new(uint32(0))
	refused(t, errOf(n.RegisterSteps(t.Context(), outdated)), pb.Reason_REASON_OUTDATED)
	equal(t, "revisions", len(n.s.parts.Catalog.Latest().Log), 3)

	flood := errOf(n.RegisterSteps(t.Context(), propose(make([]*pb.Agreement, limits.Proposals)...)))
	if st := status.Convert(flood); proto.Size(st.Proto()) > 5000 || !strings.HasSuffix(st.Message(), " more") {
		t.Errorf("a refusal of %d bytes: %s", proto.Size(st.Proto()), st.Message())
	}
}

func TestRegistrationsThroughTwoServersAllLand(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		nodes := []*node{start(t, db), start(t, db)}
		var calls []func() (*pb.RegisterStepsResponse, error)
		for i := range 12 {
			calls = append(calls, later(func() (*pb.RegisterStepsResponse, error) {
				return nodes[i%2].RegisterSteps(t.Context(), propose(noted(charge, fmt.Sprint(i))))
			}))
		}
		revisions := map[uint32]bool{}
		for _, call := range calls {
			revisions[must(call())(t).GetRegistrations()[0].GetAgreement().GetRevision()] = true
		}
		equal(t, "distinct revisions", len(revisions), 12)
		equal(t, "current revision", nodes[0].step(charge).GetRevision(), 13)
	})
}

func TestServerLearnsAStepOrRevisionBeforeItAnswers(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		a, b := start(t, db), start(t, db)
		old := a.claimed("old")
		change := func(step, note string) {
			revised := agreement(step, "*", "payments")
			revised.Note = note
			a.register(revised)
		}
		change("shop/new", "")
		claim := claimRequest("a")
		claim.Key.Step = "shop/new"
		b.claim(claim, pb.Decision_DECISION_GRANTED)

		change(hook, "second")
		claim = claimRequest("b")
		claim.Revision = 2
		b.claim(claim, pb.Decision_DECISION_GRANTED)

		change(hook, "third")
		claim = claimRequest("c")
		claim.Revision = 3
		a.claim(claim, pb.Decision_DECISION_GRANTED)
		b.complete(success(claim, "receipt"))

		old.Revision = 3
		equal(t, "an old operation's revision", b.claim(old, pb.Decision_DECISION_STALE).GetAgreement().GetRevision(), 1)
	})
}

func TestFollowerGetsThePastThenEachChange(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		a, b := start(t, db, func(s *setup) { s.AgreementsEvery = 20 * time.Millisecond }), start(t, db)
		stream := a.follow(1)
		next := func(stream pb.Registry_FollowStepsClient) string {
			m := must(stream.Recv())(t)
			return fmt.Sprint(len(m.GetAgreements()), m.GetPosition(), m.GetCaughtUp())
		}
		equal(t, "the past", next(stream), "2 3 true")
		a.register(noted(charge, "here"))
		equal(t, "a change here", next(stream), "1 4 true")
		b.register(noted(charge, "there"))
		equal(t, "a change there", next(stream), "1 5 true")
		equal(t, "nothing new", next(b.follow(5)), "0 5 true")
		refused(t, errOf(b.follow(6).Recv()), pb.Reason_REASON_OUTDATED)
	})
}

func TestFollowerCatchesUpInPages(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	var many []*pb.Agreement
	for i := range limits.AgreementsPage {
		many = append(many, noted(fmt.Sprint("shop/s", i), ""))
	}
	must(n.RegisterSteps(t.Context(), propose(many...)))(t)
	stream := n.follow(0)
	equal(t, "caught up after a page", must(stream.Recv())(t).GetCaughtUp(), false)
	last := must(stream.Recv())(t)
	equal(t, "the rest", fmt.Sprint(len(last.GetAgreements()), last.GetCaughtUp()), "3 true")
}

func TestConfiguredAgreementsNeverChangeAStep(t *testing.T) {
	t.Parallel()
	db := sqliteFile(t)
	start(t, db)
	n := start(t, db, func(s *setup) { s.Agreements = []*pb.Agreement{noted(charge, "changed"), noted("shop/new", "")} })
	equal(t, "the known step", n.step(charge).GetRevision(), 1)
	equal(t, "the new step", n.step("shop/new").GetAuthor(), "serve")
	equal(t, "warnings", strings.Count(n.log.String(), "registered with other rules"), 1)
}
