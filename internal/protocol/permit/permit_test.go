package permit

import (
	"bytes"
	"math"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/registry"
)

var sample = Permit{
	Key:      &pb.OperationKey{Step: "checkout/charge", Scope: "shop-1", Id: "order-1"},
	Revision: 2,
	Attempt:  3,
	Nonce:    []byte("0123456789abcdef"),
}

func same(a, b Permit) bool {
	return ident.SameKey(a.Key, b.Key) && a.Revision == b.Revision && a.Attempt == b.Attempt && bytes.Equal(a.Nonce, b.Nonce)
}

// Permits are in flight during an upgrade, so their form must not change.
func TestFormIsStable(t *testing.T) {
	const want = "rl1.AgMQMDEyMzQ1Njc4OWFiY2RlZg9jaGVja291dC9jaGFyZ2UGc2hvcC0xB29yZGVyLTE"
	if got := sample.String(); got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestLongestKeyFits(t *testing.T) {
	name := "a"
	for registry.CheckName(name+"a") == nil {
		name += "a"
	}
	text := strings.Repeat("~", ident.MaxLength)
	p := Permit{&pb.OperationKey{Step: name + "/" + name, Scope: text, Id: text}, math.MaxUint32, math.MaxUint32, sample.Nonce}
	if got, err := Parse(p.String()); err != nil || !same(got, p) {
		t.Errorf("got %v and %v, want %v", got, err, p)
	}
}

func malformed() []string {
	text := sample.String()
	raw, _ := encoding.DecodeString(text[len(prefix):])
	all := []string{
		"rl2" + text[3:],
		text + "=",
		" " + text,
		prefix + encoding.EncodeToString(append(bytes.Clone(raw), 0)),
		prefix + encoding.EncodeToString(append(protowire.AppendVarint(nil, math.MaxUint32+1), raw[1:]...)),
		Permit{Nonce: make([]byte, maxLength)}.String(),
	}
	for i := range text {
		all = append(all, text[:i])
	}
	return all
}

func TestMalformedPermitIsRefused(t *testing.T) {
	for _, text := range malformed() {
		if p, err := Parse(text); err == nil {
			t.Errorf("%q was read as %v", text, p)
		}
	}
}

func FuzzParse(f *testing.F) {
	f.Add(sample.String())
	for _, text := range malformed() {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		p, err := Parse(text)
		if err != nil {
			return
		}
		if again, err := Parse(p.String()); err != nil || !same(again, p) {
			t.Errorf("%v was read back as %v (%v)", p, again, err)
		}
	})
}

func FuzzRoundTrip(f *testing.F) {
	f.Add("checkout/charge", "a:b", "c", uint32(1), uint32(1), sample.Nonce)
	f.Add("", "", "", uint32(0), uint32(math.MaxUint32), []byte{})
	f.Add("\x00", "\r\n", "\xff", uint32(128), uint32(16384), []byte{0x80})
	f.Fuzz(func(t *testing.T, step, scope, id string, revision, attempt uint32, nonce []byte) {
		p := Permit{&pb.OperationKey{Step: step, Scope: scope, Id: id}, revision, attempt, nonce}
		text := p.String()
		if strings.ContainsFunc(text, func(r rune) bool { return r <= ' ' || r > '~' || r == ',' }) {
			t.Errorf("%q cannot travel in a header", text)
		}
		if got, err := Parse(text); len(text) <= maxLength && (err != nil || !same(got, p)) {
			t.Errorf("%v was read back as %v (%v)", p, got, err)
		}
	})
}
