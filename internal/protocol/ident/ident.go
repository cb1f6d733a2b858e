// Package ident checks and hashes the names of operations, and bounds what they
// hold. The SDK and the ledger share it, so that both refuse the same input in the same words.
package ident

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

const (
	// MaxLength bounds an ID, a scope and a reference's value.
	MaxLength = 255
	// MaxResult is the size of the largest result that is stored, in bytes: a reply
	// of 1 MiB, with room for its headers and its encryption.
	MaxResult = 1<<20 + 64<<10
	// MaxReferences is how many references one operation holds.
	MaxReferences = 16

	maxReferenceName = 32
)

// CheckID says why id cannot name an operation.
func CheckID(id string) error {
	switch {
	case id == "":
		return errors.New("the operation ID is missing")
	case strings.TrimSpace(id) == "":
		return errors.New("the operation ID is blank")
	case id[0] == ' ' || id[len(id)-1] == ' ':
		// Headers lose such spaces in transit, which would merge two IDs.
		return errors.New("the operation ID starts or ends with a space")
	}
	return CheckText("the operation ID", id)
}

// CheckText says why text is not short, printable ASCII. It never quotes the text.
func CheckText(what, text string) error {
	if len(text) > MaxLength {
		return fmt.Errorf("%s is %d bytes long, over the limit of %d", what, len(text), MaxLength)
	}
	for i := range len(text) {
		if c := text[i]; c < ' ' || c > '~' {
			return fmt.Errorf("%s must be printable ASCII, but byte %d is 0x%02x", what, i+1, c)
		}
	}
	return nil
}

// CheckReference says why ref cannot be stored.
func CheckReference(ref *pb.Reference) error {
	name := ref.GetName()
	if name == "" || len(name) > maxReferenceName || strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789_-.") != "" {
		return fmt.Errorf(`a reference's name must be 1 to %d of a-z, 0-9, "_", "-" and "."`, maxReferenceName)
	}
	if ref.GetValue() == "" {
		return fmt.Errorf("reference %s has no value", name)
	}
	return CheckText("reference "+name, ref.GetValue())
}

// CheckReferences says why one request cannot carry refs.
func CheckReferences(refs []*pb.Reference) error {
	if len(refs) > MaxReferences {
		return fmt.Errorf("%d references are over the limit of %d", len(refs), MaxReferences)
	}
	for _, ref := range refs {
		if err := CheckReference(ref); err != nil {
			return err
		}
	}
	return nil
}

// Sum hashes parts, each behind its length, so that no two lists hash alike.
func Sum(parts ...string) [sha256.Size]byte {
	hash, buf := sha256.New(), make([]byte, 0, 512)
	for _, part := range parts {
		buf = binary.BigEndian.AppendUint32(buf, uint32(len(part)))
		for len(buf)+len(part) > cap(buf) {
			// A request's body passes through buf, and is never copied whole.
			n := cap(buf) - len(buf)
			hash.Write(append(buf, part[:n]...))
			buf, part = buf[:0], part[n:]
		}
		buf = append(buf, part...)
	}
	hash.Write(buf)
	return [sha256.Size]byte(hash.Sum(buf[:0]))
}

// Hash is the key of an operation's row.
func Hash(key *pb.OperationKey) [16]byte {
	sum := Sum("operation", key.GetStep(), key.GetScope(), key.GetId())
	return [16]byte(sum[:])
}

// DerivedKey is the idempotency key passed to an external receiver. Two steps
// or tenants that share an ID must not share a key there.
func DerivedKey(key *pb.OperationKey) string {
	sum := Sum("external", key.GetStep(), key.GetScope(), key.GetId())
	return hex.EncodeToString(sum[:16])
}

// HeaderScope is the scope that the proxy makes of a header's value, so that the ledger never holds the value itself.
func HeaderScope(value string) string {
	sum := sha256.Sum256([]byte(value))
	return hex.EncodeToString(sum[:])
}

// ScopeTag stands for a scope that a call has no permit to carry. The receiver
// cannot trust it to choose an operation, but can refuse one that another tenant began.
func ScopeTag(key *pb.OperationKey) string {
	sum := Sum("scope", key.GetStep(), key.GetScope())
	return hex.EncodeToString(sum[:16])
}

// ScopeDigest is what a fingerprint keeps of a request's scope tags, whatever their length.
func ScopeDigest(tags ...string) []byte {
	sum := Sum(tags...)
	return sum[:16]
}

// ChildID is the ID of a call made from parent's handler.
func ChildID(parent *pb.OperationKey, step, name string) string {
	sum := Sum("child", parent.GetStep(), parent.GetScope(), parent.GetId(), step, name)
	return "child-" + hex.EncodeToString(sum[:16])
}

// SuccessorID is the ID under which the work of a superseded operation goes on.
func SuccessorID(key *pb.OperationKey) string {
	sum := Sum("successor", key.GetStep(), key.GetScope(), key.GetId())
	return "successor-" + hex.EncodeToString(sum[:16])
}

// SameKey reports whether a and b name one operation.
func SameKey(a, b *pb.OperationKey) bool {
	return a.GetStep() == b.GetStep() && a.GetScope() == b.GetScope() && a.GetId() == b.GetId()
}
