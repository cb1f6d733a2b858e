package ledger_test

import (
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/ledger"
)

// verbs makes one well-formed request of each kind about a running operation.
func verbs(s *script, sent, claim reply) map[string]func(...option) reply {
	return map[string]func(...option) reply{
		"ask":      s.ask,
		"end":      func(opts ...option) reply { return s.end(sent, "UNAVAILABLE", opts...) },
		"claim":    func(opts ...option) reply { return s.claim(sent, opts...) },
		"renew":    func(opts ...option) reply { return s.renew(claim, opts...) },
		"complete": func(opts ...option) reply { return s.complete(claim, "COMPLETED", opts...) },
		"resolve":  func(opts ...option) reply { return s.resolve(claim.Version, "FAILED", opts...) },
		"cancel":   s.cancel,
		"inspect":  s.inspect,
		"attach":   s.attach,
		"erase":    s.erase,
		"status":   s.status,
	}
}

func TestEveryRequestRefusesABadID(t *testing.T) {
	s := begin(t)
	sent, claim := s.run()
	for _, verb := range verbs(s, sent, claim) {
		verb(with("key", nil)).is("error BAD_ID").says("missing")
		for id, cause := range map[string]string{
			"": "missing", "  ": "blank", " a": "space", "a\x00": "printable", "é": "printable", strings.Repeat("a", 256): "limit of 255",
		} {
			verb(with("key.id", id)).is("error BAD_ID").says(cause)
		}
	}
}

func TestBadRequestNamesItsCause(t *testing.T) {
	s := begin(t)
	sent, claim := s.run()
	do, long := verbs(s, sent, claim), strings.Repeat("a", 1025)
	stuffed := func(m proto.Message) proto.Message {
		m.ProtoReflect().SetUnknown(unknownField(200))
		return m
	}
	for _, c := range []struct {
		verb          string
		opt           option
		reason, cause string
	}{
		{"ask", with("key.step", "charge"), "BAD_REQUEST", "charge"},
		{"ask", with("key.scope", "a\nb"), "BAD_REQUEST", "scope"},
		{"ask", with("token", []byte("short")), "BAD_REQUEST", "token must be 8 to 64"},
		{"ask", with("token", []byte(long)), "BAD_REQUEST", "token must be 8 to 64"},
		{"ask", with("intent", nil), "BAD_REQUEST", "intent"},
		{"ask", with("intent", pb.Intent(9)), "BAD_REQUEST", "intent"},
		{"ask", with("fingerprint", nil), "BAD_REQUEST", "fingerprint"},
		{"ask", with("fingerprint.whole_digest", []byte(long)), "BAD_REQUEST", "fingerprint"},
		{"ask", with("fingerprint", stuffed(fingerprint("a"))), "BAD_REQUEST", "unknown fields"},
		{"ask", with("key", stuffed(proto.Clone(s.key))), "BAD_REQUEST", "unknown fields"},
		{"ask", with("time_left", -time.Second), "BAD_REQUEST", "time_left"},
		{"ask", with("trace_id", long), "BAD_REQUEST", "trace_id"},
		{"ask", with("parent.step", "checkout/place"), "BAD_REQUEST", "parent"},
		{"ask", references(""), "BAD_REQUEST", "no value"},
		{"ask", references(numbers(17)...), "BAD_REQUEST", "limit of 16"},
		{"end", with("ending.permit", "rl1.junk"), "BAD_REQUEST", "ending.permit"},
		{"end", from("payments"), "BAD_REQUEST", "not issued to payments"},
		{"end", retryAfter(-time.Second), "BAD_REQUEST", "retry_after"},
		{"claim", with("permit", "junk"), "NO_PERMIT", "malformed"},
		{"claim", with("key.id", "order-2"), "BAD_ID", "another operation"},
		{"claim", with("key.scope", "shop-2"), "BAD_ID", "another operation"},
		{"claim", with("instance", "a\tb"), "BAD_REQUEST", "instance"},
		{"claim", with("resent_by", "a\tb"), "BAD_REQUEST", "resent_by"},
		{"renew", with("claim_token", nil), "BAD_REQUEST", "claim_token"},
		{"complete", with("outcome", nil), "BAD_REQUEST", "outcome"},
		{"complete", result(strings.Repeat("a", ident.MaxResult+1)), "TOO_LARGE", "result_too_large"},
		{"resolve", with("kind", nil), "BAD_REQUEST", "kind"},
		{"resolve", with("examined_version", nil), "BAD_REQUEST", "examined_version"},
		{"resolve", with("by", nil), "BAD_REQUEST", "by is missing"},
		{"resolve", with("why", " "), "BAD_REQUEST", "why is missing"},
		{"resolve", with("why", long), "BAD_REQUEST", "limit of 1024"},
		{"erase", with("why", "\xff"), "BAD_REQUEST", "UTF-8"},
		{"status", with("wait", -time.Second), "BAD_REQUEST", "wait"},
	} {
		do[c.verb](c.opt).is("error " + c.reason).says(c.cause)
	}
	s.decide(&pb.BatchItem{}).is("error BAD_REQUEST")
	s.forward("orders", sent).is("error BAD_REQUEST").says("only a passive hop")
	equal(t, "version", s.record.Version(), claim.Version)
	s.complete(claim, "COMPLETED", result(strings.Repeat("a", ident.MaxResult))).is("RECORDED")
}

func TestOnlyThePartiesNamedMayAsk(t *testing.T) {
	for verb, want := range map[string]string{
		"ask": "orders payments gateway", "claim": "payments", "renew": "payments", "complete": "payments",
		"inspect": "payments", "resolve": "payments operator", "cancel": "orders operator",
		"attach": "orders payments", "status": "orders payments gateway operator",
	} {
		var allowed []string
		for _, asker := range []string{"orders", "payments", "gateway", "operator", "stranger", "*"} {
			s := begin(t, "passive: [gateway]")
			sent, claim := s.run()
			if r := verbs(s, sent, claim)[verb](from(strings.TrimPrefix(asker, "operator"))); r.err == nil {
				allowed = append(allowed, asker)
			} else {
				r.is("error NOT_A_PARTY")
			}
		}
		equal(t, verb, strings.Join(allowed, " "), want)
	}
	begin(t, anyone).cancel(from("*")).is("error NOT_A_PARTY")
}

func TestUnknownOperationIsAnErrorThatProvesNothing(t *testing.T) {
	s := begin(t)
	for _, r := range []reply{s.resolve(1, "NOT_APPLIED"), s.inspect(), s.attach(), s.erase(), s.status()} {
		r.is("error UNKNOWN_OPERATION").says("does not prove")
	}
}

func TestCommandSaysWhatItIsAbout(t *testing.T) {
	s := begin(t, "passive: [gateway]")
	sent := s.ask()
	for _, c := range []struct {
		r     reply
		opens bool
	}{
		{sent, true},
		{s.claim(noPermit), true},
		{s.claim(sent, with("key", &pb.OperationKey{Id: s.key.Id})), false},
		{s.forward("gateway", sent), false},
		{s.askAgain(sent), false},
		{s.ask(watching), false},
	} {
		command, err := ledger.NewCommand(c.r.item)
		if err != nil || command.Opens() != c.opens || command.Revision() != 1 || !proto.Equal(command.Key(), s.key) {
			t.Errorf("%v: opens %t, revision %d, key %v, error %v", c.r.item, command.Opens(), command.Revision(), command.Key(), err)
		}
	}
}

var kinds = [][]string{
	{"passive: [gateway]"}, {"owner: receiver"}, {"external: true"}, {"repeatable: 2m"},
	{observe, "passive: [gateway]"}, {anyone}, {anyone, observe},
}

// FuzzDecide makes any request, three times over, of any kind of step. The
// script checks that none panics, changes an argument or confuses Due.
func FuzzDecide(f *testing.F) {
	s := begin(f)
	sent, claim := s.run()
	random := rand.New(rand.NewPCG(1, 2))
	for _, name := range []string{"ask", "end", "claim", "renew", "complete", "resolve", "cancel", "inspect", "attach", "erase", "status"} {
		item := verbs(s, sent, claim)[name]().item
		for i := range 6 * len(kinds) {
			seed := proto.CloneOf(item)
			if i >= len(kinds) {
				seed.ProtoReflect().Range(func(_ protoreflect.FieldDescriptor, v protoreflect.Value) bool {
					scramble(random, v.Message())
					return false
				})
			}
			data, err := proto.Marshal(seed)
			if err != nil {
				f.Fatal(err)
			}
			f.Add(data, uint8(i), uint8(random.UintN(3)), uint16(random.UintN(30_000)))
		}
	}
	f.Fuzz(func(t *testing.T, data []byte, kind, progress uint8, millis uint16) {
		item := &pb.BatchItem{}
		if proto.Unmarshal(data, item) != nil {
			return
		}
		s := begin(t, kinds[int(kind)%len(kinds)]...)
		if progress%3 > 0 {
			sent := s.ask()
			if sent.err != nil {
				sent = noPermit
			}
			if progress%3 > 1 {
				s.claim(sent).is("GRANTED")
			}
		}
		for range 3 {
			s.decide(item)
			s.pass(time.Duration(millis) * time.Millisecond)
		}
	})
}

// scramble changes one field of m, or of a message inside it, and keeps m well-typed.
func scramble(random *rand.Rand, m protoreflect.Message) {
	fields := m.Descriptor().Fields()
	field := fields.Get(random.IntN(fields.Len()))
	switch kind := field.Kind(); {
	case field.IsList() || random.IntN(4) == 0:
		m.Clear(field)
	case kind == protoreflect.MessageKind:
		scramble(random, m.Mutable(field).Message())
	case kind == protoreflect.EnumKind:
		m.Set(field, protoreflect.ValueOfEnum(protoreflect.EnumNumber(random.IntN(6))))
	case kind == protoreflect.BoolKind:
		m.Set(field, protoreflect.ValueOfBool(true))
	case kind == protoreflect.Uint32Kind:
		m.Set(field, protoreflect.ValueOfUint32(random.Uint32()>>random.IntN(32)))
	case kind == protoreflect.Int64Kind:
		m.Set(field, protoreflect.ValueOfInt64(int64(random.Uint64())>>random.IntN(64)))
	case kind == protoreflect.StringKind:
		m.Set(field, protoreflect.ValueOfString([]string{"orders", "payments", "gateway"}[random.IntN(3)]))
	default:
		m.Clear(field)
	}
}
