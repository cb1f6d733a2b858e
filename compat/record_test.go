package compat

import (
	"crypto/rand"
	"encoding/json"
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

var recordAs = flag.String("record", "", "keep the recordings that the tests make, as testdata/`NAME`")

// A recording is made so long ago that any real clock would have aged it. A
// test that passes today therefore does not depend on the date.
var (
	recordedAt = time.Date(2001, 1, 1, 0, 0, 0, 0, time.UTC)
	sweptAt    = recordedAt.AddDate(0, 0, 2)
	openedAt   = recordedAt.AddDate(0, 0, 3)
)

// By sweptAt every deadline of brief has passed, and none of charge.
const agreements = `workflow: shop
steps:
  charge:
    sender: orders
    receiver: payments
    grpc: /shop.v1.Payments/Charge
    id_field: request_id
    passive: [gateway]
    attempt_timeout: 30d
    budget: 60d
    lease: 30d
    run_timeout: 30d
    keep_result: 100d
    keep_log: 200d
  brief:
    sender: orders
    receiver: payments
    http: POST /refunds
    attempt_timeout: 10m
    budget: 1h
    lease: 10m
    run_timeout: 1h
    keep_log: forever
  mail: {sender: "*", receiver: payments, function: true, repeatable: forever, mode: observe}
  notify: {sender: "*", receiver: payments, http: POST /notify, id_header: Webhook-Id, mode: observe}
`

var exportFiles = []string{"thread.md", "thread.json", "thread.html"}

func TestRecordingHoldsEveryKindOfData(t *testing.T) {
	t.Parallel()
	eachEngine(t, func(t *testing.T, name string, db engine) {
		folder := t.TempDir()
		if *recordAs != "" {
			folder = newRecording(t, name)
		}
		held := record(t, db, folder)
		held.addRows(t, db.at(openedAt).DB)
		held.wantAll(t, &pb.Operation{}, &pb.Result{}, &pb.Reply{}, &pb.Settlement{}, &pb.Agreement{}, &pb.Post{}, &pb.Token{})
		wantRatioCounted(t, db.at(openedAt).DB)
	})
}

// newRecording makes the folder of one part of a recording, and removes it if the test fails.
func newRecording(t *testing.T, part string) string {
	folder := filepath.Join("testdata", *recordAs, part)
	check(t, os.MkdirAll(filepath.Dir(folder), 0o777))
	// This fails on a recording that exists, which must never change.
	check(t, os.Mkdir(folder, 0o777))
	t.Cleanup(func() {
		if t.Failed() {
			check(t, os.RemoveAll(folder))
		}
	})
	return folder
}

// record returns what the API shows of the journals and feeds.
func record(t *testing.T, db engine, folder string) coverage {
	s := serve(t, db.at(recordedAt), &handles{Release: 2, Tokens: map[string]string{}})
	s.recordRegistry()
	s.recordCalls()
	s.recordFindings()
	s.recordObserved()
	s.recordVerdicts()
	s.recordRelease2()
	s.recordDeadlines()
	s.stop()

	s = serve(t, db.at(sweptAt), s.handles)
	must(s.ledger.Inspect(s.as("payments"), &pb.InspectRequest{Key: briefKey("lapsed"), Token: newToken()}))(t)
	s.recordLater()
	s.stop()

	s = serve(t, db.at(openedAt), s.handles)
	snapshot, held := s.snapshot()
	write(t, filepath.Join(folder, "expected.json"), string(must(json.MarshalIndent(snapshot, "", " "))(t))+"\n")
	write(t, filepath.Join(folder, "handles.json"), string(must(json.MarshalIndent(s.handles, "", " "))(t))+"\n")
	write(t, filepath.Join(folder, "agreements.yaml"), s.command("oncall", "", "steps", chargeStep))
	for _, file := range exportFiles {
		s.command("oncall", "", "thread", "export", workflow, "-o", filepath.Join(folder, file))
	}
	s.stop()
	db.save(folder)
	return held
}

func (s *session) recordRegistry() {
	access := pb.NewAccessClient(s.conn)
	first := must(access.CreateToken(s.t.Context(), &pb.CreateTokenRequest{Name: "oncall", Role: pb.Role_ROLE_OPERATOR}))(s.t)
	s.Tokens["oncall"] = first.GetSecret()
	for name, role := range map[string]pb.Role{
		"orders": pb.Role_ROLE_SERVICE, "payments": pb.Role_ROLE_SERVICE, "gateway": pb.Role_ROLE_SERVICE,
		"reviewer": pb.Role_ROLE_AUTHOR, "support": pb.Role_ROLE_VIEWER, "ci": pb.Role_ROLE_DEPLOYER, "revoked": pb.Role_ROLE_OPERATOR,
	} {
		created := must(access.CreateToken(s.as("oncall"), &pb.CreateTokenRequest{Name: name, Role: role}))(s.t)
		s.Tokens[name] = created.GetSecret()
		if name == "revoked" {
			s.command("oncall", "", "token", "revoke", created.GetToken().GetId())
		}
	}
	s.command("oncall", agreements, "apply", "-")
	s.command("oncall", "", "steps", "retire", "shop/mail")
	must(pb.NewThreadsClient(s.conn).AddPost(s.as("reviewer"), &pb.AddPostRequest{
		Workflow: workflow, ReplyTo: 1, Token: newToken(), Text: "Why <b>three</b> attempts & not `two`?\n\n```\n\tnaïve ✓\n```",
	}))(s.t)
}

// recordCalls stores results through the SDK.
func (s *session) recordCalls() {
	for _, id := range []string{"reply", "encrypted", "erased"} {
		must(s.charge(id, func(id string) (*shopv1.ChargeResponse, error) {
			return &shopv1.ChargeResponse{ChargeId: "ch_" + id}, nil
		}))(s.t)
	}
	s.command("oncall", "", "ops", "erase", chargeStep, "erased", "--why=the customer asked")
	for id, code := range map[string]codes.Code{"rejected": codes.InvalidArgument, "uncertain": codes.Internal, "by-operator": codes.Internal} {
		if _, err := s.charge(id, func(string) (*shopv1.ChargeResponse, error) { return nil, status.Error(code, "card declined") }); err == nil {
			s.t.Fatalf("%s succeeded", id)
		}
	}
	s.command("oncall", "", "ops", "resolve", chargeStep, "by-operator", "--as=completed", "--why=looked", `--reply={"chargeId": "ch_by-operator"}`)
}

func chargeKey(id string) *pb.OperationKey { return &pb.OperationKey{Step: chargeStep, Id: id} }

func briefKey(id string) *pb.OperationKey {
	return &pb.OperationKey{Step: briefStep, Scope: "tenant-1", Id: id}
}

func newToken() []byte { return []byte(rand.Text()) }

func fingerprintOf(request string) *pb.Fingerprint {
	return &pb.Fingerprint{Scheme: "v1", Digest: []byte(request)}
}

func (s *session) result() *pb.Result {
	return &pb.Result{Data: must(proto.Marshal(&pb.Reply{Kind: &pb.Reply_Http{Http: &pb.HttpReply{
		Status: 201, Body: []byte("done"), Trailers: []*pb.HttpHeader{{Name: "Grpc-Status", Values: [][]byte{[]byte("0")}}},
	}}}))(s.t)}
}

// ask returns the permit, if there is one. Unless req says otherwise, it asks to send the usual request.
func (s *session) ask(service string, req *pb.RecordAttemptRequest) string {
	s.t.Helper()
	full := &pb.RecordAttemptRequest{Revision: 1, Token: newToken(), Intent: pb.Intent_INTENT_SEND, Fingerprint: fingerprintOf("usual")}
	proto.Merge(full, req)
	return must(s.ledger.RecordAttempt(s.as(service), full))(s.t).GetAnswer().GetPermit()
}

func (s *session) send(key *pb.OperationKey) string {
	return s.ask("orders", &pb.RecordAttemptRequest{Key: key})
}

// claimToken follows from the ID, so that a later release can report on a recorded claim.
func claimToken(key *pb.OperationKey) []byte { return []byte("the claim of " + key.GetId()) }

func (s *session) claim(key *pb.OperationKey, permit string, token []byte) *pb.Answer {
	return must(s.ledger.Claim(s.as("payments"), &pb.ClaimRequest{
		Key: key, Revision: 1, Token: token, Permit: permit, Fingerprint: fingerprintOf("usual"), Instance: "payments-1",
	}))(s.t).GetAnswer()
}

func (s *session) begin(key *pb.OperationKey) *pb.OperationKey {
	s.claim(key, s.send(key), claimToken(key))
	return key
}

func (s *session) report(req *pb.CompleteRequest) *pb.Answer {
	req.ClaimToken = claimToken(req.GetKey())
	return must(s.ledger.Complete(s.as("payments"), req))(s.t).GetAnswer()
}

// rule gives a verdict on the current version.
func (s *session) rule(key *pb.OperationKey, kind pb.VerdictKind) {
	s.t.Helper()
	answer := must(s.ledger.Resolve(s.as("oncall"), &pb.ResolveRequest{
		Key: key, Token: newToken(), Kind: kind, Why: "looked", ExaminedVersion: s.status(key).GetOperation().GetVersion(),
	}))(s.t).GetAnswer()
	if answer.GetDecision() != pb.Decision_DECISION_RECORDED {
		s.t.Errorf("%v on %v was answered %v", kind, key, answer)
	}
}

func (s *session) doubt(id string) *pb.OperationKey {
	key := s.begin(chargeKey(id))
	s.report(&pb.CompleteRequest{Key: key, Outcome: pb.Outcome_OUTCOME_UNCERTAIN, Status: "INTERNAL"})
	return key
}

// recordObserved logs what only an observed step lets through.
func (s *session) recordObserved() {
	key := &pb.OperationKey{Step: "shop/notify", Id: "observed"}
	for _, kind := range []pb.FindingKind{pb.FindingKind_FINDING_KIND_NO_ID, pb.FindingKind_FINDING_KIND_BAD_ID, pb.FindingKind_FINDING_KIND_BAD_REQUEST} {
		must(s.ledger.Attach(s.as("payments"), &pb.AttachRequest{Key: key, WouldRefuse: kind, Token: newToken()}))(s.t)
	}
	s.claim(key, "", claimToken(key))
	s.report(&pb.CompleteRequest{Key: key, Outcome: pb.Outcome_OUTCOME_COMPLETED})
	s.command("oncall", "workflow: shop\nsteps:\n  notify: {sender: '*', receiver: payments, http: POST /notify, id_header: Webhook-Id}", "apply", "-")
	s.claim(key, "", newToken())

	s.command("oncall", "workflow: shop\nsteps:\n  top-up: {sender: '*', receiver: payments, http: POST /top-ups, refuse_duplicates: true, mode: observe}", "apply", "-")
	for _, id := range []string{"first", "duplicate"} {
		must(s.ledger.Claim(s.as("payments"), &pb.ClaimRequest{
			Key: &pb.OperationKey{Step: "shop/top-up", Id: id}, Revision: 1, Token: newToken(), Fingerprint: fingerprintOf("top-up"),
			Understands: []string{"refuse_duplicates"}, Likenesses: []*pb.Likeness{{Digest: make([]byte, 16)}},
		}))(s.t)
	}
}

func (s *session) recordFindings() {
	key := chargeKey("breached")
	permit := s.send(key)
	s.ask("gateway", &pb.RecordAttemptRequest{Key: key, ForwardPermit: permit})
	s.ask("gateway", &pb.RecordAttemptRequest{Key: key, ForwardPermit: permit})
	s.ask("orders", &pb.RecordAttemptRequest{Key: key, Fingerprint: fingerprintOf("changed")})
	s.claim(key, "", newToken())
	s.claim(key, permit, claimToken(key))
	s.claim(key, permit, newToken())
	s.report(&pb.CompleteRequest{Key: key, Outcome: pb.Outcome_OUTCOME_COMPLETED, ResultTooLarge: true})

	key = chargeKey("late")
	permit = s.send(key)
	s.rule(key, pb.VerdictKind_VERDICT_KIND_CANCELLED)
	s.claim(key, permit, newToken())

	key = chargeKey("unguarded")
	s.ask("orders", &pb.RecordAttemptRequest{
		Key: key, Intent: pb.Intent_INTENT_WATCH, Round: 1, Ending: &pb.Ending{Permit: s.send(key), Status: "OK", BareSuccess: true},
	})
}

func (s *session) recordVerdicts() {
	s.rule(s.doubt("ruled-failed"), pb.VerdictKind_VERDICT_KIND_FAILED)
	key := s.doubt("contradicted")
	s.rule(key, pb.VerdictKind_VERDICT_KIND_NOT_APPLIED)
	s.report(&pb.CompleteRequest{Key: key, Outcome: pb.Outcome_OUTCOME_COMPLETED})
}

// recordDeadlines leaves work under way, and then gives brief a second revision.
func (s *session) recordDeadlines() {
	s.Permit = s.ask("orders", &pb.RecordAttemptRequest{
		Key: chargeKey("pending"), Parent: chargeKey("reply"), TraceId: strings.Repeat("ab", 16),
		References: []*pb.Reference{{Name: "invoice", Value: "8472"}},
	})
	s.begin(chargeKey("processing"))
	s.send(briefKey("sealed"))
	s.begin(briefKey("lapsed"))
	s.report(&pb.CompleteRequest{Key: s.begin(briefKey("expired")), Outcome: pb.Outcome_OUTCOME_COMPLETED, Status: "201", Result: s.result()})
	revised, _, _ := strings.Cut(agreements, "  mail:")
	s.command("oncall", revised+"    max_attempts: 5\n", "apply", "-")
}
