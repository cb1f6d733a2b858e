package sdk_test

import (
	"bytes"
	"encoding/base64"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

// keyed is a pair of services that hold the named keys, the first being the primary.
func (w *world) keyed(h handler, keys ...string) shop.PaymentsClient {
	var (
		text string
		ring *sdk.KeyRing
	)
	for _, name := range keys {
		text += name + "=" + base64.StdEncoding.EncodeToString([]byte(strings.Repeat(name, 32)[:32])) + "\n"
	}
	if len(keys) > 0 {
		var err error
		if ring, err = sdk.ParseKeyRing([]byte(text)); err != nil {
			w.Fatal(err)
		}
	}
	return w.dial(w.receive(w.Client("payments", sdk.WithKeyRing(ring)), h), w.Client("orders", sdk.WithKeyRing(ring)).DialOptions()...)
}

func TestLedgerCannotReadAResultOrLinkEqualRequests(t *testing.T) {
	w := newWorld(t)
	client := w.keyed(w.charge, "k1")
	w.wantReply("ch_1")(w.call(client, "a"))
	w.wantReply("ch_2")(w.call(client, "b"))
	w.wantReply("ch_1")(w.call(client, "a"))
	resp, err := w.stub().Status(t.Context(), &pb.StatusRequest{Key: &pb.OperationKey{Step: step, Id: "a"}, WithResult: true})
	if stored, _ := proto.Marshal(resp); err != nil || resp.GetResult().GetKeyId() != "k1" || bytes.Contains(stored, []byte("ch_1")) {
		t.Errorf("the ledger holds %v, %v", resp, err)
	}
	if ops := w.operations(); proto.Equal(ops[0].GetSenderFingerprint(), ops[1].GetSenderFingerprint()) {
		t.Error("equal requests have equal fingerprints")
	}
}

func TestRotatingKeysTurnsNoRetryIntoAConflict(t *testing.T) {
	for name, before := range map[string][]string{"from another key": {"k1"}, "from none": nil} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "cooldown: 0s")
			w.wantReply("ch_1")(w.call(w.keyed(w.charge, before...), "done"))
			_ = w.wantError(sdk.NotApplied, pb.Reason_REASON_STOPPED)(w.call(w.keyed(failing(errReleased), before...), "released"))
			rotated := w.keyed(w.charge, "k2", "k1")
			w.wantReply("ch_1")(w.call(rotated, "done"))
			w.wantReply("ch_5")(w.call(rotated, "released"))
			_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_PAYLOAD_CHANGED)(rotated.Charge(t.Context(), &shop.ChargeRequest{}, sdk.OperationID("done")))
		})
	}
}

func TestMissingKeyIsNamedAndRunsNothing(t *testing.T) {
	w := newWorld(t)
	w.wantReply("ch_1")(w.call(w.keyed(w.charge, "k1"), "a"))
	for _, keys := range [][]string{{"k2"}, nil} {
		if err := w.wantError(sdk.Uncertain, pb.Reason_REASON_MISSING_KEY)(w.call(w.keyed(w.charge, keys...), "a")); !strings.Contains(err.Error(), `"k1"`) {
			t.Errorf("%v does not name the key", err)
		}
	}
	w.wantCounts(1, 1)
}

func TestResultThatIsNotStoredNeverLeavesTheReceiver(t *testing.T) {
	w := newWorld(t, "store_result: false")
	rl := w.Client("payments", tapLedger(func(items []*pb.BatchItem, send func() error) error {
		if result := items[0].GetComplete().GetResult(); result != nil {
			t.Errorf("the ledger was sent %v", result)
		}
		return send()
	}))
	w.wantReply("ch_1")(w.call(w.dial(w.receive(rl, w.charge), w.Client("orders").DialOptions()...), "a"))
}
