package server

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/limits"
	"github.com/retryledger/retryledger/internal/server/store"
)

func (n *node) listAll(req *pb.ListOperationsRequest) (all []*pb.Operation) {
	n.t.Helper()
	for req = proto.CloneOf(req); ; {
		page := must(n.ListOperations(n.t.Context(), req))(n.t)
		all = append(all, page.GetOperations()...)
		if req.PageToken = page.GetNextPageToken(); req.PageToken == "" {
			return all
		}
	}
}

func (n *node) listIDs(req *pb.ListOperationsRequest) (ids string) {
	n.t.Helper()
	for _, op := range n.listAll(req) {
		ids += op.GetKey().GetId()
	}
	return ids
}

func TestListingAppliesEveryFilterAcrossPages(t *testing.T) {
	onBothStores(t, func(t *testing.T, db string) {
		n, ctx := start(t, db), t.Context()
		a, b, c, d := claimRequest("a"), claimRequest("b"), sendRequest("c"), sendRequest("d")
		a.References = []*pb.Reference{{Name: "invoice", Value: "7"}, {Name: "ticket", Value: "7"}}
		b.Key.Scope = "tenant"
		c.Parent, c.References = a.GetKey(), []*pb.Reference{{Name: "order", Value: "7"}}
		d.Parent = b.GetKey()
		n.claim(a, pb.Decision_DECISION_GRANTED)
		n.complete(success(a, "receipt"))
		n.claim(b, pb.Decision_DECISION_GRANTED)
		b.Token, b.Fingerprint = token(), fingerprint("changed")
		n.claim(b, pb.Decision_DECISION_CONFLICT)
		must(n.RecordAttempt(ctx, c))(t)
		must(n.RecordAttempt(ctx, d))(t)
		made := n.operation(c.GetKey()).GetCreatedAt()

		for _, c := range []struct {
			want string
			req  *pb.ListOperationsRequest
		}{
			{"abcd", &pb.ListOperationsRequest{}},
			{"dcba", &pb.ListOperationsRequest{NewestFirst: true}},
			{"cd", &pb.ListOperationsRequest{Step: charge, Service: "orders"}},
			{"acd", &pb.ListOperationsRequest{States: []pb.State{pb.State_STATE_COMPLETED, pb.State_STATE_PENDING}}},
			{"b", &pb.ListOperationsRequest{Scope: new("tenant")}},
			{"acd", &pb.ListOperationsRequest{Scope: new("")}},
			{"cd", &pb.ListOperationsRequest{CreatedFrom: made}},
			{"d", &pb.ListOperationsRequest{CreatedFrom: timestamppb.New(made.AsTime().Add(time.Nanosecond))}},
			{"ab", &pb.ListOperationsRequest{CreatedBefore: made}},
			{"b", &pb.ListOperationsRequest{Findings: []pb.FindingKind{pb.FindingKind_FINDING_KIND_PAYLOAD_CHANGED}}},
			{"", &pb.ListOperationsRequest{Findings: []pb.FindingKind{pb.FindingKind_FINDING_KIND_NO_PERMIT}}},
			{"ac", &pb.ListOperationsRequest{Reference: &pb.Reference{Value: "7"}}},
			{"c", &pb.ListOperationsRequest{Reference: &pb.Reference{Name: "order", Value: "7"}}},
			{"d", &pb.ListOperationsRequest{Parent: b.GetKey()}},
			{"c", &pb.ListOperationsRequest{Parent: a.GetKey(), Reference: &pb.Reference{Value: "7"}}},
		} {
			for _, c.req.PageSize = range []uint32{0, 1} {
				equal(t, c.req.String(), n.listIDs(c.req), c.want)
			}
		}
		equal(t, "claim token shown", len(n.listAll(&pb.ListOperationsRequest{})[0].GetAttempts()[0].GetClaim().GetToken()), 0)
	})
}

func TestScopeThatOnlyHashesAlikeIsNotListed(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	n.db.onCommit(func(writes []store.Write, commit func() ([]bool, error)) ([]bool, error) {
		writes[0].Scope = database.ScopeHash("other")
		return commit()
	})
	n.claimed("a")
	equal(t, "listed", n.listIDs(&pb.ListOperationsRequest{Scope: new("other")}), "")
}

func TestFormerPartyReadsOnlyItsOwnOperationsAndItsSuccessorAll(t *testing.T) {
	t.Parallel()
	n, ctx := start(t, sqliteFile(t)), t.Context()
	n.claimed("a")
	n.register(agreement(hook, "*", "successor"))
	claim := claimRequest("b")
	claim.Service, claim.Revision = "successor", 2
	n.claim(claim, pb.Decision_DECISION_GRANTED)

	equal(t, "the old receiver", n.listIDs(&pb.ListOperationsRequest{Step: hook, Service: "payments"}), "a")
	equal(t, "the new receiver", n.listIDs(&pb.ListOperationsRequest{Step: hook, Service: "successor"}), "ab")
	for _, service := range []string{"orders", "*"} {
		refused(t, errOf(n.ListOperations(ctx, &pb.ListOperationsRequest{Step: hook, Service: service})), pb.Reason_REASON_NOT_A_PARTY)
	}
	refused(t, errOf(n.Status(ctx, &pb.StatusRequest{Key: claim.GetKey(), Service: "payments"})), pb.Reason_REASON_NOT_A_PARTY)
	refused(t, errOf(n.ListSettlements(ctx, &pb.ListSettlementsRequest{Step: hook, Service: "payments"})), pb.Reason_REASON_NOT_A_PARTY)
}

func TestBadListingsAreRefused(t *testing.T) {
	t.Parallel()
	n, ctx := start(t, sqliteFile(t)), t.Context()
	n.claimed("a")
	n.claimed("b")
	oldestFirst := must(n.ListOperations(ctx, &pb.ListOperationsRequest{PageSize: 1}))(t).GetNextPageToken()
	for _, req := range []*pb.ListOperationsRequest{
		{Service: "payments"},
		{Step: "no step"},
		{States: []pb.State{0}},
		{Findings: []pb.FindingKind{99}},
		{Reference: &pb.Reference{Name: "invoice"}},
		{Parent: &pb.OperationKey{}},
		{CreatedFrom: &timestamppb.Timestamp{Nanos: -1}},
		{Urgency: pb.Urgency_URGENCY_ANY, Inspectable: true},
		{Urgency: pb.Urgency_URGENCY_ANY, Step: hook},
		{Urgency: 99, Step: hook, Inspectable: true},
		{Urgency: pb.Urgency_URGENCY_ANY, Step: hook, Inspectable: true, NewestFirst: true},
		{Urgency: pb.Urgency_URGENCY_ANY, Step: hook, Inspectable: true, Erased: true},
		{Urgency: pb.Urgency_URGENCY_ANY, Step: hook, Inspectable: true, PageToken: oldestFirst},
		{PageToken: "junk"},
		{PageToken: oldestFirst, NewestFirst: true},
	} {
		refused(t, errOf(n.ListOperations(ctx, req)), pb.Reason_REASON_BAD_REQUEST)
	}
	refused(t, errOf(n.ListOperations(ctx, &pb.ListOperationsRequest{Step: "shop/none"})), pb.Reason_REASON_UNKNOWN_STEP)
	refused(t, errOf(n.ListSettlements(ctx, &pb.ListSettlementsRequest{})), pb.Reason_REASON_BAD_REQUEST)
}

func TestPageIsCappedInBytes(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	var claims []*pb.BatchItem
	for i := range 300 {
		claim := claimRequest(fmt.Sprint(i))
		for r := range ident.MaxReferences {
			claim.References = append(claim.References, &pb.Reference{Name: fmt.Sprint(r), Value: strings.Repeat("x", 255)})
		}
		claims = append(claims, claimItem(claim))
	}
	n.batch(claims...)
	req := &pb.ListOperationsRequest{PageSize: limits.OperationsPage}
	if size := proto.Size(must(n.ListOperations(t.Context(), req))(t)); size > limits.PageBytes+10_000 {
		t.Errorf("a page has %d bytes", size)
	}
	equal(t, "operations", len(n.listAll(req)), len(claims))
}
