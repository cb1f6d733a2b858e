package change_test

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

// row is one change to the step shop/charge, made with the real commands.
type row struct {
	// field is the one that the row is about, and name tells its rows apart.
	field protoreflect.Name
	name  string
	// from is the step's rules at first, and to what the change adds to them.
	from, to                   string
	senderScope, receiverScope string
	// retire retires the step first.
	retire bool
	// step is the step that gets the new rules, if that is another one.
	step string

	// newUnreplayed and oldUnreplayed mean that the services of the new agreement, or of the
	// old one, are refused the completed ID: as a rule because theirs is another request.
	newUnreplayed, oldUnreplayed bool
	// refused is a part of the ledger's reason, if it refuses.
	refused string
	// unproven means that the second effect which the refusal prevents takes a fault that is not staged here.
	unproven bool
}

const takenOver = "could go from shop/charge to shop/other"

var rows = []row{
	{field: "sender", name: "renamed over gRPC", from: overGRPC, to: "sender: checkout"},
	{field: "sender", name: "renamed over HTTP", from: overHTTP, to: "sender: checkout"},
	{field: "sender", name: "renamed while the receiver owns", from: overGRPC + "owner: receiver;", to: "sender: checkout"},
	{field: "sender", name: "renamed and external", from: external, to: "sender: checkout"},
	{field: "sender", name: "to anyone over gRPC", from: overGRPC, to: anyone},
	{field: "sender", name: "to anyone over HTTP", from: overHTTP, to: anyone},
	{field: "sender", name: "to a name over gRPC", from: overGRPC + anyone, to: "sender: orders"},
	{field: "sender", name: "to a name over HTTP", from: overHTTP + anyone, to: "sender: orders"},
	{field: "sender", name: "to anyone, whom the receiver scopes", from: overHTTP, to: anyone, receiverScope: "acme", newUnreplayed: true, oldUnreplayed: true},
	{field: "sender", name: "to anyone, from scopes", from: overHTTP, to: anyone, senderScope: "acme", refused: "has records with a scope"},
	{field: "sender", name: "to a name, from the receiver's scopes", from: overHTTP + anyone, to: "sender: orders", receiverScope: "acme", refused: "has records with a scope"},
	{field: "sender", name: "to a name, from the sender's scopes", from: overGRPC + anyone, to: "sender: orders", senderScope: "acme", refused: "has records with a scope", unproven: true},
	{field: "receiver", name: "over gRPC", from: overGRPC, to: "receiver: billing"},
	{field: "receiver", name: "over HTTP", from: overHTTP + anyone, to: "receiver: billing"},
	{field: "receiver", name: "that owns", from: overGRPC + "owner: receiver;", to: "receiver: billing"},
	{field: "receiver", name: "external", from: external, to: "receiver: bank"},
	{field: "receiver", name: "of a function", from: function, to: "receiver: billing"},
	{field: "receiver", name: "that becomes a hop", from: overHTTP + anyone, to: "receiver: billing; passive: payments", refused: "no longer guards"},
	{field: "passive", from: overGRPC, to: "passive: gateway"},
	{field: "external", name: "from", from: external, to: "external:"},
	{field: "external", name: "to", from: overHTTP, to: "external: true", refused: "no longer guards", unproven: true},
	{field: "external", name: "to, from anyone", from: overHTTP + anyone, to: "external: true; sender: orders", refused: "no longer guards"},

	{field: "grpc", name: "moved", from: overGRPC, to: "grpc: /shop.v2.Payments/Charge", newUnreplayed: true},
	{field: "grpc", name: "to HTTP", from: overGRPC + anyone, to: "grpc:; http: POST /charges", newUnreplayed: true},
	{field: "http", name: "moved", from: overHTTP + anyone, to: "http: POST /v2/charges", newUnreplayed: true},
	{field: "http", name: "moved and external", from: external, to: "http: POST /v2/charges", newUnreplayed: true},
	{field: "http", name: "another method", from: overHTTP, to: "http: PUT /charges/{region}", newUnreplayed: true},
	{field: "http", name: "narrowed to the request", from: overHTTP + anyone, to: "http: POST /charges/eu"},
	{field: "http", name: "narrowed away from it", from: overHTTP + anyone, to: "http: POST /charges/us", newUnreplayed: true},
	{field: "http", name: "widened", from: overHTTP + "http: POST /charges/eu;", to: "http: POST /charges/{region}"},
	{field: "function", name: "from", from: function, to: "function:; http: POST /charges", newUnreplayed: true, oldUnreplayed: true},
	{field: "function", name: "to", from: overHTTP + anyone, to: "http:; function: true", newUnreplayed: true},

	{field: "id_field", name: "over gRPC", from: overGRPC, to: "id_field: request_id", refused: "can get another ID"},
	{field: "id_field", name: "set over HTTP", from: overHTTP + anyone, to: "id_field: order", refused: "can get another ID"},
	{field: "id_field", name: "removed over HTTP", from: overHTTP + "id_field: order;", to: "id_field:", refused: "can get another ID"},
	{field: "id_header", name: "at a receiver", from: overHTTP + anyone, to: "id_header: X-Delivery", refused: "can get another ID"},
	{field: "id_header", name: "external", from: external, to: "id_header: X-Delivery", refused: "can get another ID"},
	{field: "id_header", name: "stated at its default", from: overHTTP, to: "id_header: Idempotency-Key; note: stated"},
	{field: "generate_id", name: "set", from: overHTTP + anyone, to: "generate_id: true"},
	{field: "generate_id", name: "removed", from: overGRPC + "generate_id: true;", to: "generate_id:"},
	{field: "send_key", name: "to as_is", from: external, to: "send_key: as_is"},
	{field: "send_key", name: "to derived", from: external + "send_key: as_is;", to: "send_key: derived"},
	{field: "ignore_fields", name: "over gRPC", from: overGRPC, to: "ignore_fields: amount"},
	{field: "ignore_fields", name: "set over HTTP", from: overHTTP, to: "ignore_fields: amount"},
	{field: "ignore_fields", name: "removed over HTTP", from: overHTTP + anyone + "ignore_fields: amount;", to: "ignore_fields:"},
	{field: "match_headers", name: "set", from: overHTTP, to: "match_headers: X-Delivery"},
	{field: "match_headers", name: "removed", from: overGRPC + anyone + "match_headers: X-Delivery;", to: "match_headers:"},
	{field: "fingerprint_scheme", name: "stated at its only value", from: overGRPC, to: "fingerprint_scheme: v1; note: stated"},

	{field: "owner", name: "to the receiver", from: overGRPC, to: "owner: receiver"},
	{field: "owner", name: "to the sender", from: overHTTP + "owner: receiver;", to: "owner: sender"},
	{field: "mode", name: "over gRPC", from: overGRPC, to: "mode: observe"},
	{field: "mode", name: "over HTTP", from: overHTTP + anyone, to: "mode: observe"},
	{field: "mode", name: "external", from: external, to: "mode: observe; send_key: derived"},
	{field: "retry_on", from: overGRPC, to: "retry_on: INTERNAL"},
	{field: "not_applied_on", from: overHTTP + anyone, to: "not_applied_on: 500"},
	{field: "uncertain_on", from: external, to: "uncertain_on: 400"},
	{field: "uncertain_as", from: overGRPC, to: "uncertain_as: UNKNOWN"},
	{field: "repeatable", name: "named", from: overGRPC + "cooldown: 0s;", to: "repeatable: forever"},
	{field: "repeatable", name: "anyone", from: overHTTP + anyone, to: "repeatable: forever"},
	{field: "max_attempts", from: overGRPC, to: "max_attempts: 9"},
	{field: "attempt_timeout", from: overGRPC, to: "attempt_timeout: 1m"},
	{field: "backoff", from: overGRPC, to: "backoff: {initial: 0s, max: 0s}"},
	{field: "budget", from: overGRPC, to: "budget: 1h"},
	{field: "max_rounds", from: overGRPC, to: "max_rounds: 20"},
	{field: "cooldown", from: overGRPC, to: "cooldown: 0s"},
	{field: "retry_ratio_percent", from: overGRPC, to: "retry_ratio: 20%"},
	{field: "refuse_duplicates", name: "set", from: overGRPC, to: "refuse_duplicates: true"},
	{field: "refuse_duplicates", name: "removed", from: overHTTP + anyone + "refuse_duplicates: true;", to: "refuse_duplicates:"},
	{field: "paused", from: overGRPC, to: "note: Paused and resumed first."},
	{field: "effects", from: overGRPC, to: "effects: guarded"},
	{field: "lease", from: overHTTP, to: "lease: 1m"},
	{field: "run_timeout", from: overHTTP, to: "run_timeout: 5m"},
	{field: "store_result", from: overHTTP, to: "store_result: false"},
	{field: "keep_result", from: overHTTP, to: "keep_result: 1h"},
	{field: "keep_log", from: overHTTP, to: "keep_log: 1d"},
	{field: "parent", from: overGRPC, to: "parent: order"},
	{field: "note", from: function, to: "note: Page payments."},
	{field: "revision", from: overGRPC, to: "note: Any change will do."},
	{field: "author", from: overHTTP, to: "note: Any change will do."},
	{field: "created_at", from: external, to: "note: Any change will do."},

	{field: "retired", name: "over gRPC", from: overGRPC, retire: true},
	{field: "retired", name: "over HTTP", from: overHTTP + anyone, retire: true},
	{field: "retired", name: "external", from: external, retire: true},
	{field: "retired", name: "of a function", from: function, retire: true},
	{field: "retired", name: "and brought back", from: overHTTP + anyone, retire: true, to: "note: back"},
	{field: "step", name: "replaced over gRPC", from: overGRPC, retire: true, step: "other", refused: takenOver},
	{field: "step", name: "replaced over HTTP", from: overHTTP + anyone, retire: true, step: "other", refused: takenOver},
	{field: "step", name: "replaced and external", from: external, retire: true, step: "other", refused: takenOver},
	{field: "step", name: "replaced by a wider one", from: overHTTP + anyone, retire: true, step: "other", to: "http: POST /charges/", refused: takenOver},
	{field: "step", name: "replaced, for anyone", from: overGRPC, retire: true, step: "other", to: anyone, refused: takenOver},
	{field: "step", name: "replaced, for a renamed sender", from: overGRPC, retire: true, step: "other", to: "sender: checkout", refused: takenOver},
	{field: "step", name: "replaced, at a renamed receiver", from: overGRPC, retire: true, step: "other", to: "receiver: billing", refused: takenOver},
	{field: "step", name: "replaced, for anyone at a renamed receiver", from: overGRPC + anyone, retire: true, step: "other", to: "receiver: billing", refused: takenOver},
	{field: "step", name: "replaced function", from: function, retire: true, step: "other", refused: takenOver},
	{field: "step", name: "a narrower one added", from: overHTTP, step: "other", to: "http: POST /charges/eu", refused: takenOver},
	{field: "step", name: "a named one added", from: overGRPC + anyone, step: "other", to: "sender: orders", refused: takenOver},
	{field: "step", name: "a wider one added", from: overHTTP + anyone + "http: POST /charges/eu;", step: "other", to: "http: POST /charges/{region}", refused: takenOver, unproven: true},
	{field: "unguarded", from: overHTTP + anyone, retire: true},
}

func TestEveryFieldOfAnAgreementHasARow(t *testing.T) {
	fields := (*pb.Agreement)(nil).ProtoReflect().Descriptor().Fields()
	for i := range fields.Len() {
		if name := fields.Get(i).Name(); !slices.ContainsFunc(rows, func(r row) bool { return r.field == name }) {
			t.Errorf("no row changes %s: add one, and if a recorded ID then runs again, have Risks find that", name)
		}
	}
}

func TestChangeRunsNoRecordedIDAgainOrIsRefused(t *testing.T) {
	for _, r := range rows {
		t.Run(strings.TrimSpace(string(r.field)+" "+r.name), func(t *testing.T) {
			w := newWorld(t, r.from)
			w.senderScope, w.receiverScope = r.senderScope, r.receiverScope
			before := w.current("charge")
			old := w.deploy(before)
			finish := w.record(old)

			step := cmp.Or(r.step, "charge")
			if r.retire {
				w.mustCommand("", "steps", "retire", "shop/charge")
			}
			if r.field == "paused" {
				w.mustCommand("", "steps", "pause", "shop/charge")
				w.mustCommand("", "steps", "resume", "shop/charge")
			}
			changed := file(step, r.from+r.to)
			switch {
			case r.field == "unguarded":
				w.wantNoRerun(old, false)
				w.mustCommand("", "steps", "retire", "shop/charge", "--unguard")
				w.wantRerun(old)
			case r.refused != "":
				w.wantRefusal(step, changed, r.refused, "--allow-rerun")
				w.wantNoRerun(old, false)
				if out := w.mustCommand(changed, "apply", "-", "--allow-rerun"); !strings.Contains(out, r.refused) {
					t.Errorf("apply does not say what was allowed:\n%s", out)
				}
				if !r.unproven {
					w.wantRerun(w.deploy(w.current(step)), old)
				}
			default:
				if r.to != "" {
					w.mustCommand(changed, "apply", "-")
				}
				after := w.current(step)
				next := w.deploy(after)
				w.wantNoRerun(next, r.newUnreplayed)
				w.wantNoRerun(old, r.oldUnreplayed)
				if _, outcome := w.retry(next, "new"); (outcome == sdk.Completed) == after.GetRetired() {
					t.Errorf("a new order is %v", outcome)
				}
				finish()
				w.retry(next, inFlight)
				w.wantEffects(1, inFlight)
			}

			field := before.ProtoReflect().Descriptor().Fields().ByName(r.field)
			same := before.ProtoReflect().Get(field).Equal(w.current(step).ProtoReflect().Get(field))
			if same && !strings.Contains(r.to, "note:") {
				t.Errorf("the row does not change %s", r.field)
			}
		})
	}
}

// record leaves one operation completed, one uncertain and one in flight. It returns what lets that one complete.
func (w *world) record(call caller) (finish func()) {
	w.Helper()
	call(w.Context(), completed)
	call(w.Context(), uncertain)
	ended := make(chan sdk.Outcome, 1)
	go func() {
		_, outcome := call(w.Context(), inFlight)
		ended <- outcome
	}()
	select {
	case <-w.begun:
	case outcome := <-ended:
		w.Fatalf("the order that was to stay in flight is %v", outcome)
	}
	w.wantEffects(1, completed, uncertain, inFlight)
	return func() {
		w.Helper()
		close(w.finish)
		if outcome := <-ended; outcome != sdk.Completed {
			w.Errorf("the order that was in flight is %v", outcome)
		}
	}
}

// wantNoRerun retries each order twice. All but a replay are told "uncertain".
func (w *world) wantNoRerun(call caller, unreplayed bool) {
	w.Helper()
	for _, order := range slices.Repeat([]string{completed, uncertain, inFlight}, 2) {
		reply, outcome := w.retry(call, order)
		if order == completed && !unreplayed {
			if outcome != sdk.Completed || reply != "run 1" {
				w.Errorf("the completed order is %v, with the reply %q", outcome, reply)
			}
		} else if outcome != sdk.Uncertain {
			w.Errorf("the order %q is %v, with the reply %q", order, outcome, reply)
		}
	}
	w.wantEffects(1, completed, uncertain, inFlight)
}

// wantRerun shows what a refusal was for.
func (w *world) wantRerun(callers ...caller) {
	w.Helper()
	if !slices.ContainsFunc(callers, func(call caller) bool {
		reply, _ := w.retry(call, uncertain)
		return reply == "run 2"
	}) {
		w.Error("the uncertain order did not run again, so the change is safe")
	}
}

// wantRefusal applies a file, which must store nothing.
func (w *world) wantRefusal(step, file string, phrases ...string) {
	w.Helper()
	revision := w.current(step).GetRevision()
	ok, out := w.command(file, "apply", "-")
	if ok || w.current(step).GetRevision() != revision {
		w.Fatalf("the change was stored:\n%s", out)
	}
	for _, phrase := range phrases {
		if !strings.Contains(out, phrase) {
			w.Errorf("the refusal lacks %q:\n%s", phrase, out)
		}
	}
}

func TestOnlyRecordsThatWereEnforcedCauseARefusal(t *testing.T) {
	w := newWorld(t, overHTTP+anyone+"mode: observe")
	w.deploy(w.current("charge"))(t.Context(), "observed")
	w.mustCommand(file("charge", overHTTP+anyone+"id_field: order"), "apply", "-")
	w.mustCommand(file("charge", overHTTP+anyone), "apply", "-")
	w.deploy(w.current("charge"))(t.Context(), completed)
	w.wantRefusal("charge", file("charge", overHTTP+anyone+"id_field: order"), "shop/charge has records")
}

func TestRefusalEndsWithTheRecords(t *testing.T) {
	w := newWorld(t, overGRPC)
	w.deploy(w.current("charge"))(t.Context(), completed)
	changed := file("charge", overGRPC+"id_field: request_id")
	w.wantRefusal("charge", changed)
	w.ledger.Advance(2 * w.current("charge").GetKeepLog().GetDuration().AsDuration())
	w.mustCommand(changed, "apply", "-")
}

func TestObserveIsNoWayAroundARefusal(t *testing.T) {
	w := newWorld(t, overGRPC)
	w.deploy(w.current("charge"))(t.Context(), completed)
	w.mustCommand(file("charge", overGRPC+"mode: observe"), "apply", "-")
	w.wantRefusal("charge", file("charge", overGRPC+"mode: observe; id_field: request_id"), "--allow-rerun")
	w.mustCommand(file("charge", overGRPC), "apply", "-")
}

func TestExternalStepEntersAndLeavesObserveOnlyWithItsSendKey(t *testing.T) {
	for name, modes := range map[string][2]string{"enters": {"enforce", "observe"}, "leaves": {"observe", "enforce"}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, external+"mode: "+modes[0])
			w.deploy(w.current("charge"))(t.Context(), completed)
			changed := external + "mode: " + modes[1]
			if ok, out := w.command(file("charge", changed), "apply", "-", "--allow-rerun"); ok || !strings.Contains(out, "send_key must be stated") {
				t.Errorf("apply printed:\n%s", out)
			}
			w.mustCommand(file("charge", changed+"; send_key: as_is"), "apply", "-")
		})
	}
}

func TestStepIsNotRetiredInFavourOfAnotherUnlessItIsLetGo(t *testing.T) {
	w := newWorld(t, overHTTP+anyone+"http: POST /charges/eu")
	call := w.deploy(w.current("charge"))
	w.record(call)
	w.mustCommand(file("other", overHTTP+anyone), "apply", "-", "--allow-rerun")
	if ok, out := w.command("", "steps", "retire", "shop/charge"); ok || !strings.Contains(out, takenOver) || !strings.Contains(out, "--unguard") {
		t.Errorf("steps retire printed:\n%s", out)
	}
	w.wantRefusal("charge", file("charge", overHTTP+anyone+"http: POST /v2/charges"), takenOver)
	w.wantNoRerun(call, false)
	w.mustCommand("", "steps", "retire", "shop/charge", "--unguard")
	w.wantRerun(call)
}

func TestRouteThatAStepLeftIsNotGivenToAnother(t *testing.T) {
	w := newWorld(t, overHTTP+anyone)
	w.record(w.deploy(w.current("charge")))
	moved, other := file("charge", overHTTP+anyone+"http: POST /v2/charges"), file("other", overHTTP+anyone)
	w.wantRefusal("charge", moved+"---\n"+other, takenOver)
	w.mustCommand(moved, "apply", "-")
	w.wantRefusal("other", other, takenOver)
	w.mustCommand("", "steps", "retire", "shop/charge", "--unguard")
	w.mustCommand(other, "apply", "-")
}

func TestSecondOfTwoChangesIsRefusedIfTogetherTheyGiveCallsToAnotherStep(t *testing.T) {
	const narrower = "http: POST /charges/eu; "
	type change struct{ step, rules string }
	for name, c := range map[string]struct {
		from          string
		first, second change
	}{
		"a step beside anyone's gets another sender": {overGRPC + anyone, change{"other", "sender: checkout"}, change{"other", "sender: orders"}},
		"a narrower step opens to anyone":            {overHTTP + anyone, change{"other", narrower + "sender: checkout"}, change{"other", narrower}},
		"the sender takes a narrower step's name":    {overHTTP, change{"other", narrower + "sender: checkout"}, change{"charge", "sender: checkout"}},
		"the receiver takes a narrower step's name":  {overHTTP + anyone, change{"other", narrower + "receiver: billing"}, change{"charge", "receiver: billing"}},
		"anyone's calls are left, and taken":         {overHTTP + anyone, change{"charge", "sender: checkout"}, change{"other", ""}},
		"anyone's calls are left, and one is taken":  {overGRPC + anyone, change{"charge", "sender: checkout"}, change{"other", "sender: orders"}},
		"a sender turns hop, and gets a step":        {overGRPC, change{"charge", "sender: checkout; passive: orders"}, change{"other", ""}},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, c.from)
			w.record(w.deploy(w.current("charge")))
			// The first change may be one that was weighed and allowed.
			w.mustCommand(file(c.first.step, c.from+c.first.rules), "apply", "-", "--allow-rerun")
			second := file(c.second.step, c.from+c.second.rules)
			if out := w.mustCommand(second, "apply", "-", "--allow-rerun"); !strings.Contains(out, takenOver) {
				t.Errorf("apply finds no risk:\n%s", out)
			}
			w.wantRerun(w.deploy(w.current("other")))
		})
	}
}

func TestServicesOfStepsThatShareARouteAreRenamedTogether(t *testing.T) {
	for name, c := range map[string]struct{ charge, other, rename string }{
		"sender":   {overHTTP, overHTTP + "http: POST /charges/us;", "sender: checkout"},
		"receiver": {overGRPC + anyone, overGRPC + "sender: checkout;", "receiver: billing"},
		"anyone":   {overGRPC, overGRPC + "sender: checkout;", ""},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, c.charge)
			w.mustCommand(file("other", c.other), "apply", "-")
			w.record(w.deploy(w.current("charge")))
			w.mustCommand(file("charge", c.charge+cmp.Or(c.rename, anyone))+"---\n"+file("other", c.other+c.rename), "apply", "-")
			w.wantNoRerun(w.deploy(w.current("charge")), false)
		})
	}
}

func TestRenamedReceiverSettlesWhatItsPredecessorLeftUncertain(t *testing.T) {
	w := newWorld(t, overGRPC)
	w.deploy(w.current("charge"))(t.Context(), uncertain)
	w.mustCommand(file("charge", overGRPC+"receiver: billing; sender: checkout"), "apply", "-")
	w.must(w.client("billing", "").Verify("shop/charge", func(context.Context, sdk.Operation) (sdk.Verdict, error) {
		return sdk.Verdict{Outcome: sdk.Completed}, nil
	}))
	ledger := pb.NewLedgerClient(w.conn(w.ledger.Addr()))
	req := &pb.StatusRequest{Key: &pb.OperationKey{Step: "shop/charge", Id: "key-" + uncertain}, Service: "checkout", Wait: durationpb.New(time.Minute)}
	for {
		resp, err := ledger.Status(t.Context(), req)
		w.must(err)
		if resp.GetOperation().GetState() == pb.State_STATE_COMPLETED {
			break
		}
		req.KnownVersion = resp.GetOperation().GetVersion()
	}
	w.wantEffects(1, uncertain)
}
