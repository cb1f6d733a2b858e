// Package keyring turns replies and digests into what the ledger stores. With
// keys, the ledger can neither read a reply nor test a guess at a request.
package keyring

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"os"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/textfile"
)

const (
	sealedScheme = "aes256gcm-v1"
	keySize      = 32
)

// ErrMissingKey means that an operation was stored under a key that the ring lacks.
var ErrMissingKey = errors.New("the key ring lacks the key")

// Ring is a set of keys, the first of which is used for all that is new.
// A nil Ring has none, and stores in the clear.
type Ring struct {
	// names are in the file's order.
	names []string
	// secrets are behind pointers, which fmt does not follow.
	secrets map[string]*string
}

// Read parses the named file.
func Read(name string) (*Ring, error) {
	data, err := os.ReadFile(name)
	if err != nil {
		return nil, err
	}
	ring, err := Parse(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return ring, nil
}

// Parse reads lines of the form NAME=BASE64. Blank lines are skipped, and #
// starts a comment. Its errors never quote the text.
func Parse(data []byte) (*Ring, error) {
	text, err := textfile.Decode(data)
	if err != nil {
		return nil, fmt.Errorf("key ring: %w", err)
	}
	ring := &Ring{secrets: map[string]*string{}}
	// Joined files have a byte order mark each.
	for i, line := range strings.Split(textfile.LF(strings.ReplaceAll(text, "\ufeff", "")), "\n") {
		if line, _, _ = strings.Cut(line, "#"); strings.TrimSpace(line) == "" {
			continue
		}
		name, encoded, _ := strings.Cut(line, "=")
		name = strings.TrimSpace(name)
		secret, err := base64.StdEncoding.DecodeString(strings.Trim(strings.TrimSpace(encoded), `"'`))
		switch {
		case ident.CheckName(name) != nil || err != nil || len(secret) != keySize:
			return nil, fmt.Errorf("key ring, line %d: want a name, \"=\" and %d bytes in base64, as from `openssl rand -base64 %[2]d`", i+1, keySize)
		case ring.secrets[name] != nil:
			return nil, fmt.Errorf("key ring, line %d: an earlier line has a key of that name", i+1)
		}
		ring.names = append(ring.names, name)
		ring.secrets[name] = new(string(secret))
	}
	if len(ring.names) == 0 {
		return nil, errors.New("the key ring has no keys")
	}
	return ring, nil
}

// Primary names the key for all that is new, or is empty.
func (r *Ring) Primary() string {
	if r == nil {
		return ""
	}
	return r.names[0]
}

// derive makes a key for one purpose and one operation. That binds a result to
// its operation, and no key is used often enough for random nonces to collide.
func (r *Ring) derive(keyID, purpose string, op *pb.OperationKey) ([]byte, error) {
	if r == nil || r.secrets[keyID] == nil {
		return nil, fmt.Errorf("%w %q, under which the operation is stored", ErrMissingKey, keyID)
	}
	info := ident.Sum(purpose, op.GetStep(), op.GetScope(), op.GetId())
	return hkdf.Expand(sha256.New, []byte(*r.secrets[keyID]), string(info[:]), keySize)
}

// Require returns an error unless the ring has the named key. The empty name needs none.
func (r *Ring) Require(keyID string) (err error) {
	if keyID != "" {
		_, err = r.derive(keyID, "", nil)
	}
	return err
}

// Fingerprint applies the named key, if any, to a request's digest.
func (r *Ring) Fingerprint(keyID string, op *pb.OperationKey, digest fingerprint.Digest) (*pb.Fingerprint, error) {
	if len(digest.Sum) == 0 {
		return nil, errNoDigest
	}
	f := &pb.Fingerprint{Scheme: fingerprint.Scheme, KeyId: keyID, Digest: digest.Sum, WholeDigest: digest.Whole, CanonicalDigest: digest.Canonical}
	if keyID == "" {
		return f, nil
	}
	key, err := r.derive(keyID, "fingerprint", op)
	if err != nil {
		return nil, err
	}
	f.Digest, f.WholeDigest, f.CanonicalDigest = sign(key, digest.Sum), sign(key, digest.Whole), sign(key, digest.Canonical)
	return f, nil
}

// errNoDigest keeps all requests that could not be hashed from passing for the same one.
var errNoDigest = errors.New("the request could not be read back to be hashed")

// Likenesses applies each key to the digest of a request without its ID. Two
// rings that share a key then agree on the request, whichever key each has first.
func (r *Ring) Likenesses(op *pb.OperationKey, digest []byte) ([]*pb.Likeness, error) {
	if len(digest) == 0 {
		return nil, errNoDigest
	}
	if r == nil {
		return []*pb.Likeness{{Digest: digest[:protocol.LikenessSize]}}, nil
	}
	var all []*pb.Likeness
	for _, name := range r.names[:min(len(r.names), protocol.MaxLikenesses)] {
		key, err := r.derive(name, "likeness", &pb.OperationKey{Step: op.GetStep(), Scope: op.GetScope()})
		if err != nil {
			return nil, err
		}
		all = append(all, &pb.Likeness{KeyId: name, Digest: sign(key, digest)[:protocol.LikenessSize]})
	}
	return all, nil
}

func sign(key, digest []byte) []byte {
	if digest == nil {
		return nil
	}
	mac := hmac.New(sha256.New, key)
	mac.Write(digest)
	return mac.Sum(nil)
}

// Encode makes the result that stands for a reply.
func (r *Ring) Encode(op *pb.OperationKey, reply *pb.Reply) (*pb.Result, error) {
	data, err := proto.Marshal(reply)
	if err != nil {
		return nil, err
	}
	if r == nil {
		return &pb.Result{Data: data}, nil
	}
	aead, err := r.aead(r.Primary(), op)
	if err != nil {
		return nil, err
	}
	return &pb.Result{Scheme: sealedScheme, KeyId: r.Primary(), Data: aead.Seal(nil, nil, data, nil)}, nil
}

// Decode reads a result. One stored in the clear stays readable once keys are in use.
func (r *Ring) Decode(op *pb.OperationKey, result *pb.Result) (*pb.Reply, error) {
	data := result.GetData()
	switch result.GetScheme() {
	case "":
	case sealedScheme:
		aead, err := r.aead(result.GetKeyId(), op)
		if err != nil {
			return nil, err
		}
		if data, err = aead.Open(nil, nil, data, nil); err != nil {
			return nil, fmt.Errorf("key %q does not open the result: it is another key of that name, or the result was altered", result.GetKeyId())
		}
	default:
		return nil, fmt.Errorf("the result has scheme %q, which this release does not know", result.GetScheme())
	}
	reply := &pb.Reply{}
	if err := proto.Unmarshal(data, reply); err != nil || reply.GetKind() == nil {
		return nil, errors.New("the stored result is not a retryledger.v1.Reply")
	}
	return reply, nil
}

func (r *Ring) aead(keyID string, op *pb.OperationKey) (cipher.AEAD, error) {
	key, err := r.derive(keyID, "result", op)
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}
