package ledger_test

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/ledger"
	"github.com/retryledger/retryledger/registry"
)

// The agreement's defaults, by which the scripts tell the time.
const (
	attemptTimeout = 2 * time.Second
	maxBackoff     = time.Second
	budget         = 10 * time.Second
	lease          = 15 * time.Second
	cooldown       = 30 * time.Second
	runTimeout     = time.Minute
	keepResult     = 24 * time.Hour
	keepLog        = 35 * 24 * time.Hour

	tick = time.Microsecond
)

// Rules that many scripts add. A patient round outlasts a lease and a run_timeout.
const (
	patient  = "budget: 5m"
	anyone   = `sender: "*"`
	overHTTP = "http: POST /charges"
)

// script plays requests against one operation, from "orders" to "payments".
// After every request it checks what must hold of any decision.
type script struct {
	t         testing.TB
	revisions []*pb.Agreement
	key       *pb.OperationKey
	record    ledger.Record
	feed      []*pb.Settlement
	now       time.Time
	serial    int
	// children are the records that a server would read for a verdict.
	children []*pb.Operation
	// hurried skips the checks that copy the record, while a test only fills its log.
	hurried bool
}

// begin starts a script under an agreement with the given lines of YAML.
func begin(t testing.TB, rules ...string) *script {
	t.Helper()
	s := &script{
		t:   t,
		key: &pb.OperationKey{Step: "checkout/charge", Scope: "shop-1", Id: "order-1"},
		now: time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC),
	}
	s.revise(rules...)
	return s
}

// revise registers the step's next revision.
func (s *script) revise(rules ...string) *pb.Agreement {
	s.t.Helper()
	lines := append([]string{"receiver: payments"}, rules...)
	if !slices.Contains(rules, overHTTP) {
		lines = append(lines, "grpc: /shop.v1.Payments/Charge")
	}
	if !slices.Contains(rules, anyone) {
		lines = append(lines, "sender: orders")
	}
	parsed, err := registry.Parse("script.yaml", []byte("workflow: checkout\nsteps:\n  charge:\n    "+strings.Join(lines, "\n    ")))
	if err != nil {
		s.t.Fatal(err)
	}
	s.revisions = append(s.revisions, parsed[0])
	parsed[0].Revision = uint32(len(s.revisions))
	return parsed[0]
}

// agreement is the revision that a server would pass in.
func (s *script) agreement() *pb.Agreement {
	if op := s.record.Operation; op != nil {
		return s.revisions[op.Revision-1]
	}
	return s.revisions[len(s.revisions)-1]
}

func (s *script) claimant() string {
	if s.agreement().External {
		return "orders"
	}
	return "payments"
}

func (s *script) token() []byte {
	s.serial++
	return fmt.Appendf(nil, "token-%04d", s.serial)
}

// option changes a request before it is made.
type option func(protoreflect.Message)

// with sets a request's field, by its dotted path. A nil value clears it.
func with(path string, value any) option {
	return func(m protoreflect.Message) {
		names := strings.Split(path, ".")
		for _, name := range names[:len(names)-1] {
			m = m.Mutable(m.Descriptor().Fields().ByName(protoreflect.Name(name))).Message()
		}
		field := m.Descriptor().Fields().ByName(protoreflect.Name(names[len(names)-1]))
		switch v := value.(type) {
		case nil:
			m.Clear(field)
		case time.Duration:
			m.Set(field, protoreflect.ValueOf(durationpb.New(v).ProtoReflect()))
		case protoreflect.Enum:
			m.Set(field, protoreflect.ValueOf(v.Number()))
		case proto.Message:
			m.Set(field, protoreflect.ValueOf(v.ProtoReflect()))
		case int:
			m.Set(field, protoreflect.ValueOf(uint32(v)))
		default:
			m.Set(field, protoreflect.ValueOf(v))
		}
	}
}

func from(service string) option { return with("service", service) }

func payload(text string) option { return with("fingerprint", fingerprint(text)) }

func result(text string) option { return with("result", &pb.Result{Data: []byte(text)}) }

func status(name string) option { return with("status", name) }

func references(values ...string) option {
	return func(m protoreflect.Message) {
		list := m.Mutable(m.Descriptor().Fields().ByName("references")).List()
		for _, value := range values {
			list.Append(protoreflect.ValueOf((&pb.Reference{Name: "invoice", Value: value}).ProtoReflect()))
		}
	}
}

func fenced(claims ...reply) option {
	return func(m protoreflect.Message) {
		req := m.Interface().(*pb.ResolveRequest)
		for _, c := range claims {
			req.FencedAttempts = append(req.FencedAttempts, c.Attempt)
		}
	}
}

var (
	watching  = with("intent", pb.Intent_INTENT_WATCH)
	givingUp  = with("intent", pb.Intent_INTENT_GIVE_UP)
	explicit  = with("explicit", true)
	verifier  = with("verifier", true)
	noOutcome = with("ending.bare_success", true)

	// noPermit stands for the permit of a request that has none.
	noPermit = reply{Answer: &pb.Answer{}}
)

func fingerprint(text string) *pb.Fingerprint {
	sum := sha256.Sum256([]byte(text))
	return &pb.Fingerprint{Scheme: "v1", Digest: sum[:]}
}

// ask is a new call's request for a permit.
func (s *script) ask(opts ...option) reply {
	s.t.Helper()
	return s.request(&pb.RecordAttemptRequest{
		Service: "orders", Revision: s.agreement().Revision, Token: s.token(),
		Intent: pb.Intent_INTENT_SEND, Fingerprint: fingerprint("amount 100"),
	}, opts)
}

// askAgain continues the call that got the earlier reply.
func (s *script) askAgain(earlier reply, opts ...option) reply {
	s.t.Helper()
	return s.ask(append([]option{with("round", earlier.Round)}, opts...)...)
}

// end logs how a send ended, and asks for the next.
func (s *script) end(sent reply, status string, opts ...option) reply {
	s.t.Helper()
	return s.askAgain(sent, append([]option{with("ending", &pb.Ending{Permit: sent.Permit, Status: status})}, opts...)...)
}

// retry ends a send as UNAVAILABLE, waits out any backoff, and returns the next permit.
func (s *script) retry(sent reply) reply {
	s.t.Helper()
	r := s.end(sent, "UNAVAILABLE")
	if r.Decision == pb.Decision_DECISION_WAIT {
		s.pass(maxBackoff)
		r = s.askAgain(sent)
	}
	return r.is("SEND")
}

func (s *script) forward(hop string, sent reply, opts ...option) reply {
	s.t.Helper()
	return s.ask(append([]option{from(hop), with("fingerprint", nil), with("forward_permit", sent.Permit)}, opts...)...)
}

func (s *script) claim(sent reply, opts ...option) reply {
	s.t.Helper()
	return s.request(&pb.ClaimRequest{
		Service: s.claimant(), Revision: s.agreement().Revision, Token: s.token(),
		Permit: sent.Permit, Fingerprint: fingerprint("amount 100, as received"),
	}, opts)
}

// run is the start of the happy path: a permit, and its claim.
func (s *script) run(opts ...option) (sent, claim reply) {
	s.t.Helper()
	sent = s.ask().is("SEND")
	return sent, s.claim(sent, opts...).is("GRANTED")
}

func (s *script) renew(claim reply, opts ...option) reply {
	s.t.Helper()
	return s.request(&pb.RenewRequest{Service: s.claimant(), ClaimToken: claim.token(), Token: s.token()}, opts)
}

func (s *script) complete(claim reply, outcome string, opts ...option) reply {
	s.t.Helper()
	return s.request(&pb.CompleteRequest{
		Service: s.claimant(), ClaimToken: claim.token(), Outcome: pb.Outcome(pb.Outcome_value["OUTCOME_"+outcome]),
	}, opts)
}

// resolve gives an operator's verdict on the examined version.
func (s *script) resolve(examined int64, kind string, opts ...option) reply {
	s.t.Helper()
	return s.request(&pb.ResolveRequest{
		Token: s.token(), Kind: pb.VerdictKind(pb.VerdictKind_value["VERDICT_KIND_"+kind]),
		ExaminedVersion: examined, By: "on-call", Why: "looked at the bank",
	}, opts)
}

func (s *script) cancel(opts ...option) reply {
	s.t.Helper()
	return s.resolve(0, "CANCELLED", opts...)
}

func (s *script) inspect(opts ...option) reply {
	s.t.Helper()
	return s.request(&pb.InspectRequest{Service: s.claimant(), Token: s.token()}, opts)
}

func (s *script) attach(opts ...option) reply {
	s.t.Helper()
	return s.request(&pb.AttachRequest{Service: "orders"}, opts)
}

func (s *script) erase(opts ...option) reply {
	s.t.Helper()
	return s.request(&pb.EraseRequest{By: "privacy", Why: "the customer asked"}, opts)
}

func (s *script) status(opts ...option) reply {
	s.t.Helper()
	return s.request(&pb.StatusRequest{}, opts)
}

// view is the operation as a reader sees it.
func (s *script) view() *pb.Operation {
	s.t.Helper()
	return s.status().writesNothing().response.GetStatus().GetOperation()
}

// look is the version that a verifier reads before it looks at the world.
func (s *script) look() int64 {
	s.t.Helper()
	return s.view().GetVersion()
}

// times does something n times, and checks every decision of the last two.
func (s *script) times(n int, do func()) {
	for i := range n {
		s.hurried = i < n-2
		do()
	}
}

// pass moves the clock, and writes nothing.
func (s *script) pass(d time.Duration) { s.now = s.now.Add(d) }

// sweep moves the clock, and writes what the deadlines then imply.
func (s *script) sweep(d time.Duration) {
	s.t.Helper()
	s.pass(d)
	s.commit(s.advanced(s.now))
}

func (s *script) advanced(now time.Time) ledger.Record {
	s.t.Helper()
	before := proto.CloneOf(s.record.Operation)
	next, err := ledger.Advance(s.record, s.agreement(), now)
	if err != nil || !proto.Equal(before, s.record.Operation) {
		s.t.Fatalf("Advance failed or changed its argument: %v", err)
	}
	return next
}

func (s *script) request(req proto.Message, opts []option) reply {
	s.t.Helper()
	m, item := req.ProtoReflect(), &pb.BatchItem{}
	for _, opt := range append([]option{with("key", proto.CloneOf(s.key))}, opts...) {
		opt(m)
	}
	fields := item.ProtoReflect().Descriptor().Fields()
	for i := range fields.Len() {
		if fields.Get(i).Message() == m.Descriptor() {
			item.ProtoReflect().Set(fields.Get(i), protoreflect.ValueOf(m))
		}
	}
	return s.decide(item)
}

func (s *script) decide(item *pb.BatchItem) reply {
	s.t.Helper()
	r := reply{s: s, item: item}
	command, err := ledger.NewCommand(item)
	if err != nil {
		return r.failed(err)
	}
	args := []proto.Message{item, s.agreement(), s.record.Operation, s.record.Result}
	if s.hurried {
		args = nil
	}
	copies := make([]proto.Message, len(args))
	for i, arg := range args {
		copies[i] = proto.Clone(arg)
	}
	random := sha256.Sum256(s.token())
	next, response, err := ledger.Decide(s.record, s.agreement(), command.WithChildren(s.children).WithCurrent(s.revisions[len(s.revisions)-1]), ledger.Moment{Now: s.now, Random: [24]byte(random[:])})
	if !slices.EqualFunc(args, copies, proto.Equal) {
		s.t.Fatalf("Decide changed an argument, for %v", item)
	}
	r.wrote, r.response = next != s.record, response
	if err != nil {
		return r.failed(err).writesNothing()
	}
	response.ProtoReflect().Range(func(_ protoreflect.FieldDescriptor, v protoreflect.Value) bool {
		if answerer, ok := v.Message().Interface().(interface{ GetAnswer() *pb.Answer }); ok {
			r.Answer = answerer.GetAnswer()
		}
		return false
	})
	if r.Answer != nil && r.Version != next.Version() {
		s.t.Fatalf("the answer has version %d, and the record %d", r.Version, next.Version())
	}
	s.commit(next)
	return r
}

// commit stores next as bytes would, and checks its version and its deadline.
func (s *script) commit(next ledger.Record) {
	s.t.Helper()
	if next == s.record {
		return
	}
	if old := s.record.Version(); old != 0 && next.Operation != nil && next.Version() != old+1 {
		s.t.Fatalf("a write went from version %d to %d", old, next.Version())
	}
	if settlement := ledger.Settlement(s.record, next); settlement != nil {
		s.feed = append(s.feed, settlement)
	}
	s.record = next
	if next.Operation == nil || s.hurried {
		return
	}
	data, err := proto.Marshal(next.Operation)
	s.record.Operation = &pb.Operation{}
	if err := errors.Join(err, proto.Unmarshal(data, s.record.Operation)); err != nil {
		s.t.Fatal(err)
	}
	s.checkDue()
}

// checkDue holds Due to its word: Advance changes the record then, and no sooner.
func (s *script) checkDue() {
	s.t.Helper()
	due := ledger.Due(s.record.Operation, s.agreement())
	before := due.Add(-tick)
	if due.IsZero() {
		before = s.now.AddDate(100, 0, 0)
	} else if s.advanced(due) == s.record {
		s.t.Fatalf("Advance changes nothing at %v, when the record is due: %v", due, s.record.Operation)
	}
	if !before.Before(s.record.Operation.UpdatedAt.AsTime()) && s.advanced(before) != s.record {
		s.t.Fatalf("Advance changes the record at %v, but it is due at %v: %v", before, due, s.record.Operation)
	}
}

// in checks the stored state. "UNSPECIFIED" means that there is no record.
func (s *script) in(state string) {
	s.t.Helper()
	equal(s.t, "state", short(s.record.Operation.GetState(), "STATE_"), state)
}

// found checks every finding, each as "KIND layer xCOUNT".
func (s *script) found(want ...string) {
	s.t.Helper()
	var got []string
	for _, f := range s.record.Operation.GetFindings() {
		got = append(got, fmt.Sprintf("%s %s x%d", short(f.Kind, "FINDING_KIND_"), f.Layer, f.Count))
	}
	equal(s.t, "findings", strings.Join(got, ", "), strings.Join(want, ", "))
}

func (s *script) attempts() []*pb.Attempt { return s.record.Operation.GetAttempts() }

func short(value fmt.Stringer, prefix string) string {
	return strings.TrimPrefix(value.String(), prefix)
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// reach brings a new operation to each state.
var reach = map[string]func(*script) (sent, claim reply){
	"PENDING":    reporting("NOT_APPLIED"),
	"PROCESSING": func(s *script) (reply, reply) { return s.run() },
	"COMPLETED":  reporting("COMPLETED"),
	"FAILED":     reporting("FAILED"),
	"UNCERTAIN":  reporting("UNCERTAIN"),
	"NOT_APPLIED": func(s *script) (reply, reply) {
		sent, claim := reporting("NOT_APPLIED")(s)
		s.end(sent, "UNAVAILABLE", givingUp)
		return sent, claim
	},
}

func reporting(outcome string) func(*script) (sent, claim reply) {
	return func(s *script) (reply, reply) {
		sent, claim := s.run()
		s.complete(claim, outcome, result("original")).is("RECORDED")
		return sent, claim
	}
}

// inEveryState runs test once on an operation in each state.
func inEveryState(t *testing.T, test func(s *script, state string, sent, claim reply), rules ...string) {
	t.Helper()
	for state, setUp := range reach {
		t.Run(state, func(t *testing.T) {
			s := begin(t, rules...)
			sent, claim := setUp(s)
			s.in(state)
			test(s, state, sent, claim)
		})
	}
}
