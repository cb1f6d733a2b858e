package registry_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/testing/protocmp"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
)

func readFile(t testing.TB, name string) string {
	t.Helper()
	data, err := os.ReadFile("testdata/" + name)
	if err != nil {
		t.Fatal(err)
	}
	return string(data)
}

func parse(t testing.TB, text string) []*pb.Agreement {
	t.Helper()
	agreements, err := registry.Parse("f.yaml", []byte(text))
	if err != nil {
		t.Fatalf("%v\nin:\n%s", err, text)
	}
	return agreements
}

func problemsOf(t *testing.T, text string) registry.Problems {
	t.Helper()
	agreements, err := registry.Parse("f.yaml", []byte(text))
	problems, ok := errors.AsType[registry.Problems](err)
	if !ok || agreements != nil {
		t.Fatalf("got %v, %v; want only problems", agreements, err)
	}
	return problems
}

// stepFile is a file of one step, with the given fields from line 4 on. They
// are separated by semicolons.
func stepFile(fields string) string {
	return "workflow: shop\nsteps:\n  pay:\n    " + strings.ReplaceAll(fields, "; ", "\n    ") + "\n"
}

// Three lines each, so the next field is on line 7.
const (
	grpcStep     = "sender: orders; receiver: payments; grpc: /shop.Payments/Pay; "
	httpStep     = "sender: orders; receiver: payments; http: POST /pay; "
	openStep     = `sender: "*"; receiver: payments; http: POST /pay; `
	functionStep = `sender: "*"; receiver: payments; function: true; `
)

func agreement(t *testing.T, text string) *pb.Agreement {
	t.Helper()
	a := &pb.Agreement{}
	if err := prototext.Unmarshal([]byte(text), a); err != nil {
		t.Fatal(err)
	}
	return a
}

func wantEqual[T any](t *testing.T, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, protocmp.Transform()); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestDefaultsAreFilledIn(t *testing.T) {
	const common = `step: "shop/pay" sender: "orders" receiver: "payments" owner: OWNER_SENDER mode: MODE_ENFORCE
		max_attempts: 3 attempt_timeout {seconds: 2} backoff {initial {nanos: 100000000} max {seconds: 1}}
		budget {seconds: 10} max_rounds: 10 cooldown {seconds: 30} lease {seconds: 15} run_timeout {seconds: 60}
		store_result: true keep_result {seconds: 86400} keep_log {duration {seconds: 3024000}} fingerprint_scheme: "v1" `
	wantEqual(t, parse(t, stepFile(grpcStep))[0], agreement(t, common+`grpc: "/shop.Payments/Pay"
		retry_on {names: ["UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED", "ABORTED"]} not_applied_on {}`))
	wantEqual(t, parse(t, stepFile(httpStep))[0], agreement(t, common+`http: "POST /pay"
		retry_on {names: ["408", "409", "425", "429", "502", "503", "504"]} not_applied_on {names: ["401", "403", "425", "429"]}`))
}

func TestEveryFieldIsRead(t *testing.T) {
	got := parse(t, readFile(t, "travel.yaml"))
	wantEqual(t, got[1], agreement(t, `step: "booking/hold-seat" sender: "trips" receiver: "inventory"
		grpc: "/travel.v2.Inventory/HoldSeat" parent: "booking/request-trip" id_field: "hold.key"
		ignore_fields: ["sent_at", "trace.span"] passive: ["edge", "sidecar"] owner: OWNER_SENDER mode: MODE_ENFORCE
		note: "Page the seating team if a hold stays uncertain." generate_id: true refuse_duplicates: true
		retry_on {names: ["UNAVAILABLE", "DEADLINE_EXCEEDED"]} not_applied_on {names: "RESOURCE_EXHAUSTED"}
		max_attempts: 4 attempt_timeout {seconds: 5} backoff {initial {nanos: 250000000} max {seconds: 1 nanos: 500000000}}
		budget {seconds: 45} max_rounds: 6 retry_ratio_percent: 20 cooldown {seconds: 90} lease {seconds: 20} run_timeout {seconds: 120}
		store_result: false keep_result {seconds: 259200} keep_log {forever: true} fingerprint_scheme: "v1"`))

	trip, ticket, miles, statement := got[0], got[2], got[3], got[4]
	for what, ok := range map[string]bool{
		"observe":                        trip.GetMode() == pb.Mode_MODE_OBSERVE && trip.GetSender() == registry.Anyone,
		"external":                       ticket.GetExternal() && ticket.GetRepeatable().GetDuration().GetSeconds() == 12*3600,
		"a field overrides a merged one": ticket.GetBudget().GetSeconds() == 30 && ticket.GetAttemptTimeout().GetSeconds() == 5,
		"an empty list is no default":    len(ticket.GetNotAppliedOn().GetNames()) == 0,
		"the receiver has one round":     miles.GetOwner() == pb.Owner_OWNER_RECEIVER && miles.GetMaxRounds() == 1,
		"a parent in another workflow":   miles.GetStep() == "loyalty/award-miles" && miles.GetParent() == "booking/request-trip",
		"function":                       statement.GetFunction() && statement.GetRepeatable().GetForever(),
	} {
		if !ok {
			t.Errorf("misread: %s", what)
		}
	}
}

func inUTF16(text string, order binary.AppendByteOrder) string {
	var data []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		data = order.AppendUint16(data, unit)
	}
	return string(data)
}

func TestUntidyFilesReadLikeTheCleanOne(t *testing.T) {
	clean := stepFile(grpcStep + "owner: receiver; retry_on: [CANCELLED, DEADLINE_EXCEEDED]; passive: [edge, mesh]; max_attempts: 4; store_result: false; note: café 😀")
	const inJSON = "{\n\t\"workflow\": \"shop\", \"steps\": {\"pay\": {" + `"sender": "orders", "receiver": "payments",
		"grpc": "\/shop.Payments\/Pay", "http": null, "owner": "receiver", "retry_on": [1, "DEADLINE_EXCEEDED"],
		"passive": ["edge", "mesh"], "max_attempts": 4.0, "store_result": false, "note": "caf\u00e9 \ud83d\ude00"}}}`
	with := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }
	for name, text := range map[string]string{
		"BOM":                "\ufeff" + clean,
		"CRLF":               with("\n", "\r\n"),
		"CR":                 with("\n", "\r"),
		"UTF-16LE":           inUTF16("\ufeff"+with("\n", "\r\n"), binary.LittleEndian),
		"UTF-16BE":           inUTF16("\ufeff"+clean, binary.BigEndian),
		"UTF-16 with no BOM": inUTF16(clean, binary.LittleEndian),
		"empty documents":    "---\n# nothing\n---\n" + clean + "---\n",
		"letter case":        with("owner: receiver", "owner: Receiver", "CANCELLED", "Canceled", "DEADLINE_EXCEEDED", "deadlineExceeded", "false", "FALSE"),
		"no leading slash":   with("/shop", "shop"),
		"quoted values":      with("4", `"4"`, "false", `"no"`, "orders", `" orders "`),
		"lists with commas":  with("[", "", "]", ""),
		"repeats in a list":  with("mesh", "mesh, edge"),
		"JSON":               inJSON,
		"JSON with a BOM":    "\ufeff" + inJSON,
	} {
		t.Run(name, func(t *testing.T) { wantEqual(t, parse(t, text), parse(t, clean)) })
	}
	wantEqual(t, parse(t, stepFile("sender: a; receiver: b; http: post   API.Example.com/Pay"))[0].GetHttp(), "POST api.example.com/Pay")
}

func TestEachMistakeIsOneProblemWithItsLineAndField(t *testing.T) {
	const parties = "sender: orders; receiver: payments; "
	for _, c := range []struct {
		fields         string
		line           int
		field, message string
	}{
		{grpcStep + "max_atempts: 3", 7, "max_atempts", "did you mean max_attempts?"},
		{grpcStep + "attemptTimeout: 3s", 7, "attemptTimeout", "did you mean attempt_timeout?"},
		{grpcStep + "retries: 3", 7, "retries", "did you mean max_attempts?"},
		{grpcStep + "backoff: {initil: 1s}", 7, "backoff.initil", "did you mean backoff.initial?"},
		{"sender: a; recevier: b; grpc: a.B/C", 5, "recevier", "did you mean receiver?"},
		{parties + "gprc: a.B/C; id_field: id", 6, "gprc", "did you mean grpc?"},
		{grpcStep + "refund: {sender: a}", 7, "refund", "indent it like the other steps"},
		{grpcStep + "retired: true", 7, "retired", "set by the server"},
		{grpcStep + "lease: 5s; lease: 6s", 8, "lease", "given twice, first on line 7"},
		{grpcStep + "<<: 3", 7, "<<", "needs an alias"},
		{grpcStep + "budget: 30", 7, "budget", "no unit; write, for example, 30s"},
		{grpcStep + "budget:", 7, "budget", "no value"},
		{grpcStep + "budget: forever", 7, "budget", "only keep_log and repeatable"},
		{grpcStep + "lease: 0s", 7, "lease", "at least 1ms"},
		{grpcStep + "keep_log: 3651d", 7, "keep_log", "at most 10 years"},
		{grpcStep + "backoff: 1s", 7, "backoff", "takes initial and max"},
		{grpcStep + "max_attempts: 0", 7, "max_attempts", "whole number from 1"},
		{grpcStep + "max_rounds: 4294967297", 7, "max_rounds", "whole number from 1"},
		{grpcStep + "external: maybe", 7, "external", "neither true nor false"},
		{grpcStep + "repeatable: true", 7, "repeatable", "for how long"},
		{grpcStep + "owner:", 7, "owner", "exactly one of sender and receiver"},
		{grpcStep + "owner: [sender, receiver]", 7, "owner", "exactly one of sender and receiver"},
		{grpcStep + "mode: audit", 7, "mode", "exactly one of enforce and observe"},
		{grpcStep + "fingerprint_scheme: v2", 7, "fingerprint_scheme", "the only one is v1"},
		{grpcStep + `note: "a\e[2J"`, 7, "note", "U+001B"},
		{grpcStep + "note: !urgent call us", 7, "note", "put quotes"},
		{grpcStep + "note: " + strings.Repeat("x", 2001), 7, "note", "the limit is 2000"},
		{grpcStep + "passive: [" + strings.Repeat("a,", 65) + "]", 7, "passive", "the limit is 64"},
		{grpcStep + "passive: [my mesh]", 7, "passive", "not a name"},
		{grpcStep + "id_field: items[0]", 7, "id_field", "not a field path"},
		{grpcStep + "parent: a/b/c", 7, "parent", "not a name"},
		{grpcStep + "parent: pay", 7, "parent", "itself"},

		{"receiver: b; grpc: a.B/C", 3, "sender", "is required"},
		{`sender: a; receiver: "*"; grpc: a.B/C`, 5, "receiver", "not a name"},
		{parties + "retry_on: [503]", 3, "binding", "is required"},
		{grpcStep + "http: POST /pay", 7, "http", "second binding"},
		{parties + "grpc: shop.Payments.Pay", 6, "grpc", "not a full method name"},
		{parties + "http: /pay", 6, "http", "a method and a path"},
		{parties + "http: PSOT /pay", 6, "http", "must start with one of"},
		{parties + "http: POST pay", 6, "http", "starts with /"},
		{parties + "http: POST /pay/{id", 6, "http", "not a net/http pattern"},
		{parties + "http: POST https://pay.example/", 6, "http", "leave out the scheme"},
		{parties + "http: POST pay.example:443/", 6, "http", "leave out the port"},
		{parties + "http: POST /pay?now=1", 6, "http", "leave out the query"},
		{parties + "http: POST /pay/:id", 6, "http", "write {name}"},

		{grpcStep + "retry_on:", 7, "retry_on", "write [] for none"},
		{grpcStep + "retry_on: [503]", 7, "retry_on", "is an HTTP status"},
		{grpcStep + "retry_on: [UNAVAILBL]", 7, "retry_on", "did you mean UNAVAILABLE?"},
		{grpcStep + "not_applied_on: [ok]", 7, "not_applied_on", "not an error status"},
		{httpStep + "retry_on: [UNAVAILABLE]", 7, "retry_on", "not an HTTP status"},
		{httpStep + "retry_on: [5xx]", 7, "retry_on", "single codes"},
		{httpStep + "not_applied_on: [204]", 7, "not_applied_on", "not an error status"},
		{httpStep + "uncertain_on: [202]", 7, "uncertain_on", "not an error status"},
		{httpStep + "retry_on: [302]", 7, "retry_on", "not an error status"},
		{httpStep + "uncertain_on: [403]", 7, "uncertain_on", "403, and so does not_applied_on ([401, 403, 425, 429], the default)"},
		{grpcStep + "not_applied_on: [ABORTED]; uncertain_on: [aborted]", 8, "uncertain_on", "ABORTED, and so does not_applied_on"},
		{grpcStep + "uncertain_as: OK", 7, "uncertain_as", "would read as a success"},
		{httpStep + "uncertain_as: 302", 7, "uncertain_as", "would read as a success"},
		{grpcStep + "uncertain_as: Unavailable", 7, "uncertain_as", `would read as "not applied"`},
		{grpcStep + "not_applied_on: [ABORTED]; uncertain_as: ABORTED", 8, "uncertain_as", `would read as "not applied"`},
		{httpStep + "uncertain_as: 503", 7, "uncertain_as", `would read as "not applied"`},
		{httpStep + "uncertain_as: 402", 7, "uncertain_as", "would read as a declined card"},
		{httpStep + "uncertain_as: 429", 7, "uncertain_as", `would read as "not applied"`},
		{httpStep + "uncertain_as: UNKNOWN", 7, "uncertain_as", "is not an HTTP status"},
		{httpStep + "uncertain_as: [500, 502]", 7, "uncertain_as", "a single value"},

		{"sender: a; receiver: a; grpc: a.B/C", 5, "receiver", "are both a"},
		{grpcStep + "passive: [orders]", 7, "passive", "names the sender"},
		{grpcStep + "passive: [payments]", 7, "passive", "names the receiver"},
		{grpcStep + "owner: receiver; external: true", 7, "owner", "external step"},
		{grpcStep + "owner: receiver; max_rounds: 2", 8, "max_rounds", "must be 1"},
		{openStep + "owner: receiver", 7, "owner", `sender is "*"`},
		{grpcStep + "effects: guarded; external: true", 7, "effects", "external step"},
		{grpcStep + "effects: true", 7, "effects", "any and guarded"},
		{openStep + "external: true", 7, "external", "neither side"},
		{parties + "function: true", 6, "function", `needs sender "*"`},
		{functionStep + "id_field: id", 7, "id_field", "a function has none"},
		{functionStep + "match_headers: [Host]", 7, "match_headers", "a function has none"},
		{functionStep + "generate_id: true", 7, "generate_id", "always given its ID"},
		{httpStep + "id_field: data..id", 7, "id_field", "not a field path"},
		{grpcStep + `ignore_fields: ["*"]`, 7, "ignore_fields", "not a field path"},
		{httpStep + `id_header: "Webhook Id"`, 7, "id_header", "not a header's name"},
		{httpStep + "id_header: Authorization", 7, "id_header", "does not name one request"},
		{httpStep + "match_headers: [Retryledger-Permit]", 7, "match_headers", "belongs to the guard"},
		{httpStep + "match_headers: [Idempotency-Key]", 7, "match_headers", "holds the key"},
		{httpStep + "send_key: as-is", 7, "send_key", "not external"},
		{httpStep + "external: true; send_key: own", 8, "send_key", "exactly one of derived and as_is"},

		{grpcStep + "max_attempts: 51", 7, "max_attempts", "max_rounds (10, the default) is 510"},
		{grpcStep + "max_attempts: 65536; max_rounds: 65536", 7, "max_attempts", "at most 500"},
		{grpcStep + "attempt_timeout: 11s", 7, "budget", "budget (10s, the default) must cover attempt_timeout (11s)"},
		{grpcStep + "backoff: {initial: 2s}", 7, "backoff.max", "(1s, the default)"},
		{grpcStep + "run_timeout: 14s", 7, "lease", "lease (15s, the default) must fit within run_timeout (14s)"},
		{grpcStep + "repeatable: 59s", 7, "repeatable", "run_timeout (1m, the default)"},
		{grpcStep + "keep_result: 24s", 7, "keep_result", "budget (10s, the default) + lease (15s, the default)"},
		{grpcStep + "keep_result: 36d", 7, "keep_log", "keep_log (35d, the default)"},
	} {
		t.Run(c.field+" "+c.message, func(t *testing.T) {
			got := problemsOf(t, stepFile(c.fields))
			if p := got[0]; len(got) != 1 || p.File != "f.yaml" || p.Step != "shop/pay" || p.Line != c.line || p.Field != c.field || !strings.Contains(p.Message, c.message) {
				t.Errorf("want one problem on line %d, got field %q and\n%v", c.line, p.Field, got)
			}
		})
	}
}

func TestValuesOnTheLimitsAreAccepted(t *testing.T) {
	a := parse(t, stepFile(grpcStep+"max_attempts: 50; attempt_timeout: 10s; backoff: {initial: 0s, max: 0s}; cooldown: 0s; "+
		"run_timeout: 15s; repeatable: 15s; keep_result: 25s; keep_log: 25s"))[0]
	if a.GetCooldown().AsDuration() != 0 || a.GetBackoff().GetInitial().AsDuration() != 0 {
		t.Errorf("a zero pause was replaced by its default: %v", a)
	}
}

func TestMistakesComeAllAtOnceInLineOrder(t *testing.T) {
	got := problemsOf(t, stepFile(grpcStep+"keep_result: 5s; budget: 10s; lease: 15s; ownr: sender")+
		"  again:\n    sender: orders\n    receiver: bank\n    grpc: shop.Payments/Pay\n    cooldown: 5\n  pay: {}\n")
	wantEqual(t, got.Error(), `f.yaml:7: step pay: keep_result (5s) must cover budget + lease (25s), or a late retry would find no result
f.yaml:10: step pay: unknown field "ownr"; did you mean owner?
f.yaml:14: step again: grpc /shop.Payments/Pay is already bound for sender orders, by step shop/pay; a call can belong to only one step
f.yaml:15: step again: cooldown: "5" has no unit; write, for example, 5s or 5ms
f.yaml:16: "pay" is given twice, first on line 3`)
}

func TestMistakesInTheFileAsAWholeNameTheirCause(t *testing.T) {
	clean := stepFile(openStep + "mode: observe")
	with := func(from, to string) string { return strings.Replace(clean, from, to, 1) }
	for want, text := range map[string]string{
		`^f.yaml: the file is empty`:                               "# nothing\n",
		`^f.yaml: the file is larger than 4 MiB`:                   strings.Repeat("#", 4<<20+1),
		`^f.yaml:1: expected a mapping`:                            "- a\n",
		`^f.yaml:1: workflow is required`:                          with("workflow: shop\n", ""),
		`^f.yaml:1: workflow: "my shop" is not a name`:             with("shop", "my shop"),
		`^f.yaml:2: .*did you mean steps\?$`:                       with("steps", "step"),
		`^f.yaml:2: steps must hold at least one step`:             "workflow: shop\nsteps: []\n",
		`^f.yaml:3: step p/y: "p/y" is not a name`:                 with("pay:", "p/y:"),
		`^f.yaml:3: step pay: expected the step's fields`:          "workflow: shop\nsteps:\n  pay:\n",
		`^f.yaml:11: step pay: .*twice, first on line 3$`:          clean + "---\n" + clean,
		`^f.yaml:4: .*write "\*" with its quotes$`:                 with(`"*"`, "*"),
		`^f.yaml:5: .*not tabs$`:                                   with("    receiver", "\treceiver"),
		`^f.yaml:7: .*quotes around a value that holds a`:          with("mode: observe", "note: call: us"),
		`^f.yaml:7: the text is not UTF-8`:                         with("mode: observe", "note: caf\xe9"),
		`^f.yaml:1: .*Markdown fence$`:                             "```yaml\n" + clean + "```\n",
		`^f.yaml:1: .*no-break spaces$`:                            with(": shop", ":\u00a0shop"),
		`^f.yaml:1: .*JSON has none$`:                              "// mine\n{\n\"workflow\": \"shop\"\n}",
		`^f.yaml:3: not valid JSON`:                                "{\n\"workflow\": \"shop\"\n\"steps\": {}}",
		`^f.yaml:2: not valid JSON: the file ends too`:             "{\n\"workflow\": \"shop\",\n",
		`^f.yaml:11: step pay-back: "max_attempts" is given twice`: strings.Replace(readFile(t, "refund.json"), `4,`, `4, "max_attempts": 5,`, 1),
	} {
		t.Run(want, func(t *testing.T) { wantMatch(t, problemsOf(t, text).Error(), want) })
	}
}

func TestAnchorsCannotLoopOrExplode(t *testing.T) {
	text := "x-0: &a0 {<<: *a0, budget: 20s}\n"
	for i := 1; i <= 64; i++ {
		text += fmt.Sprintf("x-%d: &a%[1]d {<<: [*a%d, *a%[2]d]}\n", i, i-1)
	}
	wantEqual(t, parse(t, text+stepFile(grpcStep+"<<: *a64"))[0].GetBudget().GetSeconds(), 20)
}

func TestProblemsAreBounded(t *testing.T) {
	fields := []string{}
	for i := range 1000 {
		fields = append(fields, fmt.Sprintf("nonsense%d: 1", i))
	}
	got := problemsOf(t, stepFile(grpcStep+strings.Join(fields, "; ")))
	wantEqual(t, len(got), 201)
	wantEqual(t, got[200].String(), "f.yaml: stopped after 200 problems")
}

func FuzzParse(f *testing.F) {
	f.Add(readFile(f, "travel.yaml"))
	f.Add(readFile(f, "refund.json"))
	f.Add(inUTF16("\ufeff"+stepFile(httpStep), binary.BigEndian))
	f.Add(stepFile(`sender: "null"; receiver: "-"; http: "GET /a/{b...}"; passive: ["1e3", y]; note: "a: #\n\t\u2028\ufeff\\\"b"`))
	f.Add("x-a: &a [*a]\n" + stepFile(grpcStep+"passive: *a"))
	f.Fuzz(func(t *testing.T, text string) {
		agreements, err := registry.Parse("f.yaml", []byte(text))
		if err != nil {
			if problems, ok := errors.AsType[registry.Problems](err); !ok || strings.Count(err.Error(), "\n") != len(problems)-1 {
				t.Fatalf("want one problem a line, got %q", err)
			}
			return
		}
		wantEqual(t, parse(t, string(registry.Format(agreements...))), agreements)
		for _, a := range agreements {
			wantEqual(t, normalize(t, a), a)
		}
	})
}

func TestDefaultsThatAreStatedAreStoredAsDefaults(t *testing.T) {
	for step, stated := range map[string]string{
		httpStep: "not_applied_on: [401, 403, 408, 425, 429]; uncertain_on: []; uncertain_as: 412; id_header: Idempotency-Key; match_headers: []",
		grpcStep: "uncertain_on: []; uncertain_as: FailedPrecondition",
	} {
		wantEqual(t, parse(t, stepFile(step+stated))[0], parse(t, stepFile(step))[0])
	}
}
