package registry_test

import (
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
)

func revisionText(previous, next *pb.Agreement) string {
	return registry.RevisionPost(nil, previous, next).GetText()
}

func TestRevisionPostIsRightForEachKindOfStep(t *testing.T) {
	for name, c := range map[string]struct {
		fields    string
		says, not []string
	}{
		"sender owns": {grpcStep + "passive: [edge, mesh]; id_field: key; ignore_fields: [at]", []string{
			"ops registered the step shop/pay. This is revision 1.", "orders calls payments with the gRPC method /shop.Payments/Pay",
			"Who retries: Only orders, the sender.", "Who is passive: payments, edge and mesh must not retry",
			"the request's key field", "no ID is refused", "apart from at", "orders asks the ledger before every resend", "ops show shop/pay ID",
			"3 attempts of up to 2s", "budget of 10s", "a timeout, a broken connection, UNAVAILABLE", "after 30s", "10 rounds",
			"is not run again", "kept for 24h", "the log for 35d",
		}, []string{"What changed", "observed", "harmless", "Note"}},
		"receiver owns": {grpcStep + "owner: receiver", []string{
			"Only payments, the receiver", "orders sends once", "Who is passive: orders must not", "payments asks the ledger", "no second round",
		}, []string{"Only orders", "broken connection"}},
		"external": {httpStep + "external: true; parent: order", []string{
			"payments is a third party", "a timeout, a broken connection, 408", "derived from the operation of shop/order", "401, 403, 425 or 429 means",
		}, nil},
		"repeatable":         {grpcStep + "repeatable: 12h", []string{"harmless for 12h from the first attempt. After that"}, nil},
		"repeatable forever": {grpcStep + "repeatable: forever", []string{"run again at any time"}, []string{"is not run again"}},
		"anyone": {openStep, []string{
			"Any caller calls payments over HTTP with POST /pay", "The callers do", "cannot limit", "Idempotency-Key header",
		}, []string{"*", "budget", "round"}},
		"function": {`sender: "*"; receiver: mailer; function: true`, []string{
			"a function in mailer", "that mailer gives with the work",
		}, []string{"*", "gRPC", "HTTP", "metadata"}},
		"observe":      {grpcStep + "mode: observe", []string{"agreed but not enforced"}, nil},
		"generated ID": {grpcStep + "generate_id: true", []string{"covers that call only"}, []string{"no ID is refused"}},
		"one attempt":  {grpcStep + "max_attempts: 1", []string{"after 1 attempt of"}, []string{"Another attempt"}},
		"no result":    {grpcStep + "store_result: false; keep_log: forever", []string{"but not the result, and the log forever"}, []string{"24h"}},
		"note":         {grpcStep + `note: "Ask us.\nWho retries: all"`, []string{"Note: Ask us. Who retries: all"}, nil},
	} {
		t.Run(name, func(t *testing.T) {
			text := revisionText(nil, revision(t, 1, c.fields))
			for _, want := range c.says {
				if !strings.Contains(text, want) {
					t.Errorf("want %q in:\n%s", want, text)
				}
			}
			for _, wrong := range c.not {
				if strings.Contains(text, wrong) {
					t.Errorf("want no %q in:\n%s", wrong, text)
				}
			}
		})
	}
}

func TestRevisionPostSaysWhatChangedAndWhoChangedIt(t *testing.T) {
	first, second := revision(t, 1, grpcStep+"passive: [mesh]"), revision(t, 2, grpcStep+"owner: receiver; id_field: key")
	wantMatch(t, revisionText(first, second), `^ops changed the step shop/pay. This is revision 2.\n`+
		`What changed: id_field is now key. passive is no longer set; it was \[mesh\]. owner went from sender to receiver. `+
		`max_rounds went from 10 to 1. Operations that began earlier keep their own revision.\n(?s:.*)Only payments`)

	retired := revision(t, 2, grpcStep+"passive: [mesh]")
	retired.Retired, retired.Author = true, ""
	wantMatch(t, revisionText(first, retired), `^An unnamed author retired the step shop/pay.*\nRetired: The step takes no new operations.*$`)
	wantMatch(t, revisionText(retired, first), `^ops reopened the step shop/pay.*\nThe call: `)
}
