package compat

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/server/ratio"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/internal/server/store/open"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

// This file records what only recordings from release 2 on hold, and checks that it still has its effect.

var laterAgreements = strings.NewReplacer(
	"NAMED", "sender: orders, receiver: payments, attempt_timeout: 30d, budget: 60d",
	"OPEN", `sender: "*", receiver: payments`,
	"LONG", "lease: 30d, run_timeout: 30d, keep_result: 100d, keep_log: 200d",
).Replace(`workflow: shop
steps:
  once: {NAMED, LONG, http: POST /once, max_attempts: 1, max_rounds: 1}
  queued: {NAMED, LONG, http: POST /queued, owner: receiver, generate_id: true, store_result: false}
  held: {NAMED, LONG, http: POST /held}
  rationed: {NAMED, LONG, http: POST /rationed, retry_ratio: 1%}
  provider: {sender: payments, receiver: provider, attempt_timeout: 30d, budget: 60d, LONG,
    http: POST /v1/charges, external: true, send_key: as_is, uncertain_on: [400], uncertain_as: 500, parent: checkout}
  refund: {sender: payments, receiver: provider, http: POST /v1/refunds, external: true, send_key: derived}
  checkout: {OPEN, LONG, http: POST /checkout, effects: guarded}
  twins: {OPEN, LONG, http: POST /twins, refuse_duplicates: true}
  form: {OPEN, LONG, http: POST /form, ignore_fields: [sent_at], match_headers: [Account], note: Ask the payments team.}
  job: {OPEN, LONG, function: true, effects: any}
  gone: {OPEN, http: POST /gone}
`)

var (
	understood = []string{"uncertain_on", "uncertain_as", "send_key", "effects", "refuse_duplicates", "ignore_fields", "match_headers"}
	traceID    = strings.Repeat("cd", 16)
	day        = durationpb.New(24 * time.Hour)
)

func keyOf(step, id string) *pb.OperationKey {
	return &pb.OperationKey{Step: workflow + "/" + step, Id: id}
}

// arrival is the usual claim of a request that has no permit.
func arrival(key *pb.OperationKey) *pb.ClaimRequest {
	return &pb.ClaimRequest{
		Key: key, Revision: 1, Token: claimToken(key), Fingerprint: fingerprintOf("usual"), Understands: understood, AnnouncesCalls: new(true),
	}
}

func (s *session) arrive(service string, req *pb.ClaimRequest) *pb.Answer {
	s.t.Helper()
	full := arrival(req.GetKey())
	proto.Merge(full, req)
	return must(s.ledger.Claim(s.as(service), full))(s.t).GetAnswer()
}

func (s *session) attach(req *pb.AttachRequest) {
	s.t.Helper()
	if answer := must(s.ledger.Attach(s.as("payments"), req))(s.t).GetAnswer(); answer.GetDecision() != pb.Decision_DECISION_RECORDED {
		s.t.Errorf("%v was answered %v", req, answer)
	}
}

func (s *session) batch(service string, items []*pb.BatchItem) {
	s.t.Helper()
	for _, result := range must(s.ledger.Batch(s.as(service), &pb.BatchRequest{Items: items}))(s.t).GetResults() {
		if result.GetError() != nil {
			s.t.Fatal(result.GetError())
		}
	}
}

// end sends a first attempt, and says how it ended.
func (s *session) end(key *pb.OperationKey, intent pb.Intent, ending *pb.Ending) {
	s.t.Helper()
	ending.Permit = s.send(key)
	s.ask("orders", &pb.RecordAttemptRequest{Key: key, Round: 1, Intent: intent, Ending: ending})
}

func (s *session) recordRelease2() {
	s.command("ci", laterAgreements, "apply", "-")
	must(pb.NewRegistryClient(s.conn).RetireStep(s.as("oncall"), &pb.RetireStepRequest{Step: "shop/gone", Unguard: true}))(s.t)
	for name, lifetime := range map[string]time.Duration{"expired": time.Hour, "expiring": 100 * day.AsDuration()} {
		s.Tokens[name] = must(pb.NewAccessClient(s.conn).CreateExpiringToken(s.as("oncall"), &pb.CreateExpiringTokenRequest{
			Name: name, Role: pb.Role_ROLE_VIEWER, Lifetime: durationpb.New(lifetime),
		}))(s.t).GetSecret()
	}
	s.recordStops()
	s.recordChain()
	s.recordTwins()
	s.recordRulings()
	s.recordFullLogs()
	s.wantReplies(true)
}

// recordStops ends a round for each reason but the ratio.
func (s *session) recordStops() {
	const send = pb.Intent_INTENT_SEND
	s.end(keyOf("held", "no-retry"), send, &pb.Ending{Status: "503", NoRetry: true})
	s.end(keyOf("held", "retry-after"), send, &pb.Ending{Status: "503", RetryAfter: durationpb.New(90 * day.AsDuration())})
	s.end(keyOf("held", "gave-up"), pb.Intent_INTENT_GIVE_UP, &pb.Ending{Status: "TIMEOUT"})
	s.end(keyOf("queued", "never-claimed"), pb.Intent_INTENT_WATCH, &pb.Ending{Status: "503"})

	key := keyOf("once", "superseded")
	s.end(key, send, &pb.Ending{Status: "503"})
	s.ask("orders", &pb.RecordAttemptRequest{Key: key, Round: 1, Intent: pb.Intent_INTENT_SUPERSEDE})
	s.send(keyOf("once", ident.SuccessorID(key)))

	key = keyOf("held", "paused")
	permit := s.send(key)
	must(pb.NewRegistryClient(s.conn).PauseStep(s.as("oncall"), &pb.PauseStepRequest{Step: key.GetStep()}))(s.t)
	s.ask("orders", &pb.RecordAttemptRequest{Key: key, Round: 1, Ending: &pb.Ending{Permit: permit, Status: "503"}})

	for i := range rationed {
		s.end(keyOf("rationed", fmt.Sprint("rationed-", i)), send, &pb.Ending{Status: "503", NoRetry: i%2 == 0})
	}
}

// rationed is enough operations that some of each half are denied, even if their retries straddle two seconds.
const rationed = 4*protocol.RetriesAlwaysAllowed + 2

// recordLater needs the backoffs, the cooldowns and the deadlines of brief to have passed.
func (s *session) recordLater() {
	var retries []*pb.BatchItem
	for i := range uint32(rationed) {
		retries = append(retries, &pb.BatchItem{Request: &pb.BatchItem_RecordAttempt{RecordAttempt: &pb.RecordAttemptRequest{
			Key: keyOf("rationed", fmt.Sprint("rationed-", i)), Revision: 1, Token: newToken(),
			Intent: pb.Intent_INTENT_SEND, Round: i % 2, Fingerprint: fingerprintOf("usual"),
		}}})
	}
	s.batch("orders", retries)

	key := briefKey("lapsed")
	must(s.ledger.Renew(s.as("payments"), &pb.RenewRequest{Key: key, ClaimToken: claimToken(key), Token: newToken()}))(s.t)
	s.rule(briefKey("overdue"), pb.VerdictKind_VERDICT_KIND_FAILED)
}

// recordChain leaves a handler with guarded effects at work, and has a pause stop another.
func (s *session) recordChain() {
	parent := keyOf("checkout", "parent")
	s.arrive("payments", &pb.ClaimRequest{Key: parent, MatchesChildren: true})
	s.attach(&pb.AttachRequest{Key: parent, CommittingAttempt: 1})
	for i, source := range []pb.IdSource{pb.IdSource_ID_SOURCE_GIVEN, pb.IdSource_ID_SOURCE_CARRIED, pb.IdSource_ID_SOURCE_PARENT, pb.IdSource_ID_SOURCE_GENERATED} {
		s.attach(&pb.AttachRequest{Key: parent, KeepLog: durationpb.New(200 * day.AsDuration()), Call: &pb.Call{
			Key: keyOf("notify", source.String()), Attempt: 1, Token: newToken(), IdSource: source, Fingerprint: fingerprintOf("usual"), Revision: 1,
			Failed: i == 0, Released: i == 0, Repeats: i == 1, NeedsMatching: i == 1, KeepResult: day, ResultSince: timestamppb.New(recordedAt),
		}})
	}
	child := &pb.OperationKey{Step: "shop/provider", Scope: "tenant-2", Id: "child"}
	s.ask("payments", &pb.RecordAttemptRequest{
		Key: child, Parent: parent, ParentAttempt: 1, IdSource: pb.IdSource_ID_SOURCE_GIVEN, TraceId: traceID, Understands: understood,
		Claim: &pb.PermitClaim{Instance: "payments-1", SendKey: new("the-providers-key")},
	})

	key := keyOf("checkout", "held-back")
	s.arrive("payments", &pb.ClaimRequest{Key: key, Verifier: true})
	must(s.ledger.Renew(s.as("payments"), &pb.RenewRequest{Key: key, ClaimToken: claimToken(key), Token: newToken()}))(s.t)
	s.report(&pb.CompleteRequest{
		Key: key, Outcome: pb.Outcome_OUTCOME_UNCERTAIN, UnlessCalled: pb.Outcome_OUTCOME_NOT_APPLIED, Status: "503",
		PausedStep: "shop/held", RetryAfter: day, Elapsed: durationpb.New(time.Second),
	})
}

func (s *session) twin(id string) *pb.Answer {
	return s.arrive("payments", &pb.ClaimRequest{
		Key: keyOf("twins", id), Fingerprint: &pb.Fingerprint{KeyId: "k1", ScopeDigest: []byte("sixteen bytes..!")},
		Likenesses: []*pb.Likeness{{KeyId: "k1", Digest: []byte("the same request")}},
	})
}

func (s *session) recordTwins() {
	key := keyOf("twins", "unanswered")
	s.twin(key.GetId())
	s.report(&pb.CompleteRequest{Key: key, Outcome: pb.Outcome_OUTCOME_COMPLETED, Status: "201", Result: s.result()})
	s.attach(&pb.AttachRequest{Key: key, Handover: &pb.Handover{Lost: true, Token: newToken()}})
	s.twin("twin")
}

// recordRulings has the ledger correct a report, and a person overrule the ledger.
func (s *session) recordRulings() {
	key := keyOf("form", "ran-again")
	s.arrive("payments", &pb.ClaimRequest{Key: key})
	s.report(&pb.CompleteRequest{Key: key, Outcome: pb.Outcome_OUTCOME_NOT_APPLIED, Status: "408"})
	examined := s.status(key).GetOperation().GetVersion()
	s.rule(key, pb.VerdictKind_VERDICT_KIND_NOT_APPLIED)
	s.arrive("payments", &pb.ClaimRequest{Key: key, Token: newToken()})
	late := must(s.ledger.Resolve(s.as("oncall"), &pb.ResolveRequest{
		Key: key, Token: newToken(), Kind: pb.VerdictKind_VERDICT_KIND_COMPLETED, Why: "found it", ExaminedVersion: examined,
	}))(s.t)
	if !late.GetContradiction() {
		s.t.Errorf("the verdict that came late was answered %v", late)
	}
	s.command("oncall", "", "ops", "resolve", chargeStep, "forced", "--as=completed", "--why=the ledger was restored", "--force")

	key = briefKey("overdue")
	permit := s.send(key)
	s.claim(key, permit, claimToken(key))
	s.report(&pb.CompleteRequest{Key: key, Outcome: pb.Outcome_OUTCOME_UNCERTAIN, Status: "500"})
	s.ask("orders", &pb.RecordAttemptRequest{Key: key, Round: 1, Ending: &pb.Ending{Permit: permit, Status: "500"}})
}

// recordFullLogs outgrows the lists of attempts and of calls.
func (s *session) recordFullLogs() {
	key := keyOf("form", "crowded")
	var items []*pb.BatchItem
	for range 102 {
		claim := arrival(key)
		claim.Token = newToken()
		items = append(items, &pb.BatchItem{Request: &pb.BatchItem_Claim{Claim: claim}}, &pb.BatchItem{Request: &pb.BatchItem_Complete{
			Complete: &pb.CompleteRequest{Key: key, ClaimToken: claim.GetToken(), Outcome: pb.Outcome_OUTCOME_NOT_APPLIED, Explicit: true},
		}})
	}
	s.batch("payments", items)

	key = keyOf("form", "busy")
	items = []*pb.BatchItem{{Request: &pb.BatchItem_Claim{Claim: arrival(key)}}}
	for range 257 {
		items = append(items, &pb.BatchItem{Request: &pb.BatchItem_Attach{
			Attach: &pb.AttachRequest{Key: key, Call: &pb.Call{Key: keyOf("notify", ""), Token: newToken()}},
		}})
	}
	s.batch("payments", items)
}

// wantReplies calls a handler of each protocol through the SDK. Only the first calls may run them.
func (s *session) wantReplies(first bool) {
	t := s.t
	runs := func(what string) {
		if !first {
			t.Errorf("%s ran again", what)
		}
	}
	var header, trailer metadata.MD
	conn, stop := s.shop(nil, func(ctx context.Context, _ string) (*shopv1.ChargeResponse, error) {
		runs("the gRPC handler")
		_, _ = grpc.SetHeader(ctx, metadata.Pairs("region", "eu")), grpc.SetTrailer(ctx, metadata.Pairs("proof-bin", "\x00\xff"))
		return &shopv1.ChargeResponse{}, nil
	})
	defer stop()
	must(shopv1.NewPaymentsClient(conn).Charge(t.Context(), chargeOf("metadata"), grpc.Header(&header), grpc.Trailer(&trailer)))(t)
	if !slices.Equal(header["region"], []string{"eu"}) || !slices.Equal(trailer["proof-bin"], []string{"\x00\xff"}) {
		t.Errorf("the reply has the header %q and the trailer %q", header, trailer)
	}

	client := s.client("payments", nil)
	defer client.Close()
	job := must(client.Do(t.Context(), "shop/job", "job", []byte("input"), func(context.Context) ([]byte, error) {
		runs("the function")
		return []byte("output"), nil
	}))(t)
	if string(job) != "output" {
		t.Errorf("the function's result is %q", job)
	}

	service := httptest.NewServer(httpguard.Middleware(client)(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		runs("the HTTP handler")
		w.Header().Set("Location", "/forms/1")
		fmt.Fprint(w, "filed")
	})))
	defer service.Close()
	// Only the canonical digest can tell that these are one request.
	body := `{"b": [1, "é"], "a": true, "sent_at": 1}`
	if !first {
		body = `{ "a":true, "sent_at":2, "b":[1,"\u00e9"] }`
	}
	req := must(http.NewRequestWithContext(t.Context(), http.MethodPost, service.URL+"/form", strings.NewReader(body)))(t)
	req.Header = http.Header{"Idempotency-Key": {"respelt"}, "Content-Type": {"application/json"}, "Account": {"acct_1"}}
	resp, err := service.Client().Do(req)
	check(t, err)
	defer resp.Body.Close()
	if got := string(must(io.ReadAll(resp.Body))(t)); got != "filed" || resp.Header.Get("Location") != "/forms/1" {
		t.Errorf("the HTTP reply is %q, with %v", got, resp.Header)
	}
}

func (s *session) wantRelease2() {
	t := s.t
	s.wantReplies(false)
	for name, want := range map[string]codes.Code{"support": codes.OK, "expiring": codes.OK, "expired": codes.Unauthenticated} {
		if _, err := s.ledger.ListOperations(s.as(name), &pb.ListOperationsRequest{PageSize: 1}); status.Code(err) != want {
			t.Errorf("the token %s got %v", name, err)
		}
	}
	if applied := s.command("ci", strings.Split(laterAgreements, "  held:")[0], "apply", "-"); !strings.Contains(applied, "unchanged") {
		t.Errorf("the deployer's agreements mean something else now:\n%s", applied)
	}

	child := &pb.OperationKey{Step: "shop/provider", Scope: "tenant-2", Id: "child"}
	for _, text := range []string{child.GetId(), "the-providers-key", ident.DerivedKey(child), traceID} {
		found := must(s.ledger.FindOperations(s.as("support"), &pb.FindOperationsRequest{Text: text}))(t)
		if matches := found.GetMatches(); len(matches) != 1 || !proto.Equal(matches[0].GetOperation().GetKey(), child) {
			t.Errorf("the search for %s found %v", text, found)
		}
	}
	if answer := s.twin("another twin"); answer.GetDuplicateOf() != "unanswered" {
		t.Errorf("a twin was answered %v", answer)
	}
	ask := func(key *pb.OperationKey, revision uint32) *pb.Answer {
		return must(s.ledger.RecordAttempt(s.as("orders"), &pb.RecordAttemptRequest{
			Key: key, Revision: revision, Token: newToken(), Intent: pb.Intent_INTENT_SEND, Fingerprint: fingerprintOf("usual"),
		}))(t).GetAnswer()
	}
	if answer := ask(keyOf("held", "new"), 2); answer.GetPausedStep() != "shop/held" || answer.GetPermit() != "" {
		t.Errorf("a call on the paused step was answered %v", answer)
	}
	if answer := ask(keyOf("once", "superseded"), 1); answer.GetReason() != pb.Reason_REASON_SUPERSEDED {
		t.Errorf("the superseded operation was answered %v", answer)
	}
}

// stoppedClock is a store at one time.
type stoppedClock struct {
	store.Store
	now time.Time
}

func (c stoppedClock) Now() time.Time { return c.now }

// wantRatioCounted checks that the recorded retries count against those of their own second.
func wantRatioCounted(t *testing.T, dsn string) {
	db := must(open.Open(t.Context(), dsn))(t)
	defer db.Close()
	var window struct{ Retries map[int64]int }
	check(t, json.Unmarshal(must(db.Last(t.Context(), "ratio/shop/rationed"))(t).Data, &window))
	second := slices.Max(slices.Collect(maps.Keys(window.Retries)))
	left := must(ratio.New(stoppedClock{db, time.Unix(second, 0)}).Take(t.Context(), "shop/rationed", 0, rationed))(t)
	if want := protocol.RetriesAlwaysAllowed - window.Retries[second]; left != want {
		t.Errorf("%d retries are left, want %d", left, want)
	}
}
