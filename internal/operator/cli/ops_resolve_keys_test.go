package cli

import (
	"bytes"
	"encoding/base64"
	"fmt"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/keyring"
)

func ringOf(names ...string) (text string) {
	for _, name := range names {
		text += name + "=" + base64.StdEncoding.EncodeToString([]byte(strings.Repeat(name, 32)[:32])) + "\n"
	}
	return text
}

// keyedOrder makes an uncertain operation under the key k1.
func (f *fixture) keyedOrder(id string) *pb.OperationKey {
	f.t.Helper()
	key, token := orderKey("", id), newToken()
	keyed := &pb.Fingerprint{Scheme: "v1", KeyId: "k1", Digest: []byte{1}}
	_, err := f.ledger.Claim(f.t.Context(), &pb.ClaimRequest{Key: key, Service: "orders", Revision: 1, Token: token, Fingerprint: keyed})
	f.must(err)
	_, err = f.ledger.Complete(f.t.Context(), &pb.CompleteRequest{Key: key, Service: "orders", ClaimToken: token, Outcome: pb.Outcome_OUTCOME_UNCERTAIN})
	f.must(err)
	return key
}

func (f *fixture) wantEncryptedReply(key *pb.OperationKey, want string) {
	f.t.Helper()
	ring, err := keyring.Parse([]byte(ringOf("k1")))
	f.must(err)
	stored := f.read(key).GetResult()
	if reply, err := ring.Decode(key, stored); err != nil || reply.GetJson() != want || bytes.Contains(stored.GetData(), []byte(want)) {
		f.t.Errorf("%v stores %v, which reads as %v (error %v), want %s encrypted", key, stored, reply, err, want)
	}
}

func TestReplyOfAKeyedOperationNeedsItsKeyRing(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	key, noReply, older := f.keyedOrder("a"), f.keyedOrder("b"), orderKey("", "c")
	f.orders(pb.Outcome_OUTCOME_UNCERTAIN, older)
	ring := "--key-ring=" + scratchFile(t, "keys", ringOf("k1"))
	const reply = `{"card": "4242"}`

	f.resolve(key, "completed", "--reply", reply).want(exitFailure, `"k1"`, "in the clear", "--key-ring")
	f.resolve(key, "completed", "--reply", reply, "--key-ring", scratchFile(t, "keys", ringOf("k2"))).want(exitFailure, `lacks the key "k1"`)
	f.resolve(key, "completed", "--reply", reply, "--key-ring", scratchFile(t, "keys", "k1=hunter2")).want(exitFailure, "line 1").without("hunter2")
	f.resolve(key, "completed", "--reply", reply, "--key-ring=").want(exitFailure, "--key-ring: ")
	// This fits in the clear, but not with its nonce and tag.
	f.resolve(key, "completed", "--reply", `"`+strings.Repeat("x", ident.MaxResult-10)+`"`, ring).want(exitWrongCall, "over the limit")
	f.wantState(pb.State_STATE_UNCERTAIN, key)

	f.resolve(key, "completed", "--reply", reply, ring).want(exitOK).without("without a key ring")
	f.wantEncryptedReply(key, reply)
	f.resolve(noReply, "completed").want(exitOK)
	f.resolve(older, "completed", "--reply", reply, ring).want(exitOK, "1 operation began without a key ring")
	f.wantEncryptedReply(older, reply)
}

func TestRerunTellsACorrectedReplyFromAnEncryptedOne(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	key, noReply := f.keyedOrder("order-1"), f.keyedOrder("order-2")
	s := f.export()
	run := func(keys ...string) printed {
		args := []string{"ops", "resolve", "--from", "-", "--as", "completed", "--why", "looked"}
		if len(keys) > 0 {
			args = append(args, "--key-ring", scratchFile(t, "keys", ringOf(keys...)))
		}
		return f.pipe(s.String(), args...)
	}
	line := s.set("order-1", "reply", `{"order": 1}`)
	run().want(exitFailure, "nothing was recorded", fmt.Sprintf("stdin:%d: the operation is stored under the key", line))
	f.wantState(pb.State_STATE_UNCERTAIN, key, noReply)

	run("k1").want(exitOK, "Recorded 2 verdicts")
	run("k1").want(exitOK, "2 already recorded")
	run("k2", "k1").want(exitOK, "2 already recorded")
	s.set("order-1", "reply", `{"order": "corrected"}`)
	run("k1").want(exitFailure, "1 already recorded; 1 skipped")
	f.wantEncryptedReply(key, `{"order": 1}`)
}
