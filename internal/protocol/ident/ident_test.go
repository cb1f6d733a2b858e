package ident

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"regexp"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Stored rows and third parties hold these values, so they must never change.
func TestHashesAreStable(t *testing.T) {
	key := &pb.OperationKey{Step: "checkout/charge", Scope: "shop-1", Id: "order-1"}
	hash := Hash(key)
	for _, c := range [][2]string{
		{hex.EncodeToString(hash[:]), "6bad61fe85c619bf4873cd8799677e4e"},
		{DerivedKey(key), "e1a0251ae5e5d66c576ace970fef0ff5"},
		{ChildID(key, "checkout/reserve", "first"), "child-34a63f935c641c4fd8c00796142f5dc6"},
	} {
		if c[0] != c[1] {
			t.Errorf("got %s, want %s", c[0], c[1])
		}
	}
}

func TestSumIsTheSameWhereverItsBufferEnds(t *testing.T) {
	for length := range 1100 {
		parts := []string{strings.Repeat("abc", length)[:length], "", strings.Repeat("de", 300)}
		var whole []byte
		for _, part := range parts {
			whole = append(binary.BigEndian.AppendUint32(whole, uint32(len(part))), part...)
		}
		if Sum(parts...) != sha256.Sum256(whole) {
			t.Errorf("the sum differs with a part of %d bytes", length)
		}
	}
}

func TestReferenceNeedsAPlainNameAndAValue(t *testing.T) {
	for _, c := range []struct {
		name, value string
		ok          bool
	}{
		{"stripe.charge_id-2", "ch 1", true},
		{strings.Repeat("a", 32), strings.Repeat("a", MaxLength), true},
		{strings.Repeat("a", 33), "1", false},
		{"", "1", false},
		{"Invoice", "1", false},
		{"a b", "1", false},
		{"a", "", false},
		{"a", "1\n", false},
		{"a", strings.Repeat("a", MaxLength+1), false},
	} {
		if err := CheckReference(&pb.Reference{Name: c.name, Value: c.value}); (err == nil) != c.ok {
			t.Errorf("%q = %q: got %v, want accepted: %t", c.name, c.value, err, c.ok)
		}
	}
}

func FuzzCheckID(f *testing.F) {
	for _, id := range []string{"", " ", "\t", "a", "a b", " a", "a ", "~!", "a\n", "a\x7f", "é", "\xff", strings.Repeat("a", 255), strings.Repeat("a", 256)} {
		f.Add(id)
	}
	valid := regexp.MustCompile(`^[!-~]([ -~]{0,253}[!-~])?$`)
	f.Fuzz(func(t *testing.T, id string) {
		err := CheckID(id)
		if (err == nil) != valid.MatchString(id) {
			t.Fatalf("%q: got %v", id, err)
		}
		if err != nil && CheckText("the message", err.Error()) != nil {
			t.Errorf("the message %q is not fit for a header", err)
		}
	})
}

func FuzzDifferentKeysShareNothing(f *testing.F) {
	f.Add("w/s", "a:b", "c", "w/s", "a", "b:c")
	f.Add("w/s", "ab", "c", "w/s", "a", "bc")
	f.Add("w/s", "", "a", "w/t", "", "a")
	f.Add("w/s", "a", "x", "w/s", "b", "x")
	f.Add("w/s", "", "\x00\x00\x00\x01a", "w/s", "\x00\x00\x00\x05", "a")
	f.Add("w/s", "a", "b", "w/s", "a", "b")
	f.Fuzz(func(t *testing.T, stepA, scopeA, idA, stepB, scopeB, idB string) {
		a, b := &pb.OperationKey{Step: stepA, Scope: scopeA, Id: idA}, &pb.OperationKey{Step: stepB, Scope: scopeB, Id: idB}
		want := stepA == stepB && scopeA == scopeB && idA == idB
		for name, same := range map[string]bool{
			"SameKey":    SameKey(a, b),
			"Hash":       Hash(a) == Hash(b),
			"DerivedKey": DerivedKey(a) == DerivedKey(b),
			"ChildID":    ChildID(a, "w/child", "") == ChildID(b, "w/child", ""),
		} {
			if same != want {
				t.Errorf("%s of %v and %v: same is %t", name, a, b, same)
			}
		}
		if err := CheckID(ChildID(a, stepB, idB)); err != nil {
			t.Error(err)
		}
	})
}
