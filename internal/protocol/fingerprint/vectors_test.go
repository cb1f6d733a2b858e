package fingerprint_test

import (
	"bytes"
	"encoding/hex"
	"encoding/json"
	"os"
	"reflect"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/fingerprint"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/internal/protocol/keyring"
	"github.com/retryledger/retryledger/internal/protocol/permit"
)

type hexBytes []byte

func (h *hexBytes) UnmarshalText(text []byte) (err error) {
	*h, err = hex.AppendDecode(nil, text)
	return err
}

// hashed is what the vectors of every kind of request share.
type hashed struct {
	About           string
	Ignore, Match   []string
	Headers         map[string][]string
	Digest          hexBytes
	CanonicalDigest hexBytes `json:"canonical_digest"`
	WholeDigest     hexBytes `json:"whole_digest"`
}

func (v hashed) header(name string) []string { return v.Headers[name] }

func (v hashed) check(t *testing.T, digest func(*pb.Agreement) fingerprint.Digest) {
	t.Helper()
	got, want := digest(&pb.Agreement{IgnoreFields: v.Ignore, MatchHeaders: v.Match}), fingerprint.Digest{Sum: v.Digest, Canonical: v.CanonicalDigest, Whole: v.WholeDigest}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %x, want %x", v.About, got, want)
	}
}

// vectors is docs/protocol-vectors.json, which examples/node checks with code of its own.
type vectors struct {
	Sums []struct {
		Parts  []string
		Digest hexBytes
	}
	GRPC []struct {
		hashed
		Method, Type              string
		Wire, Canonical, Verbatim hexBytes
	}
	HTTP []struct {
		hashed
		Method, Target, Body string
		Media, Form          []string
	}
	Functions []struct {
		hashed
		Payload string
	}
	DerivedKeys []struct {
		Operation *pb.OperationKey
		Key       string
	} `json:"derived_keys"`
	Scopes []struct {
		Operation *pb.OperationKey
		Header    string
		Digest    hexBytes `json:"scope_digest"`
	}
	ChildIDs []struct {
		Parent         *pb.OperationKey
		Step, Name, ID string
	} `json:"child_ids"`
	KeyRing           string `json:"key_ring"`
	KeyedFingerprints []struct {
		Operation     *pb.OperationKey
		KeyID         string `json:"key_id"`
		Digest, Keyed hexBytes
	} `json:"keyed_fingerprints"`
	Results []struct {
		Operation   *pb.OperationKey
		Scheme      string
		KeyID       string `json:"key_id"`
		Data, Reply hexBytes
	}
	Permits []struct {
		Permit    string
		Revision  uint32
		Operation *pb.OperationKey
	}
}

func readVectors(t testing.TB) vectors {
	t.Helper()
	text, err := os.ReadFile("../../../docs/protocol-vectors.json")
	must(t, err)
	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.DisallowUnknownFields()
	var v vectors
	must(t, decoder.Decode(&v))
	sizes := []int{len(v.Sums), len(v.GRPC), len(v.HTTP), len(v.Functions), len(v.DerivedKeys), len(v.Scopes), len(v.ChildIDs), len(v.KeyedFingerprints), len(v.Results), len(v.Permits)}
	if slices.Contains(sizes, 0) {
		t.Fatalf("a section is empty: %v", sizes)
	}
	return v
}

func TestDigestsMatchThePublishedVectors(t *testing.T) {
	t.Parallel()
	all := readVectors(t)
	for _, v := range all.Sums {
		if got := fingerprint.Hash(v.Parts...); !bytes.Equal(got, v.Digest) {
			t.Errorf("%q: got %x, want %x", v.Parts, got, v.Digest)
		}
	}
	for _, v := range all.GRPC {
		v.check(t, fingerprint.GRPC{Method: v.Method, Header: v.header, Message: decode(t, v.Type, v.Wire)}.Digest)
		if v.Match == nil && !bytes.Equal(fingerprint.Hash("grpc", v.Method, string(v.Canonical)), v.Digest) {
			t.Errorf("%s: the digest is not that of the canonical bytes", v.About)
		}
	}
	for _, v := range all.HTTP {
		v.check(t, fingerprint.HTTP{Method: v.Method, Target: v.Target, Header: v.header, Body: v.Body}.Digest)
	}
	for _, v := range all.Functions {
		v.check(t, func(*pb.Agreement) fingerprint.Digest { return fingerprint.Function([]byte(v.Payload)) })
	}
}

func TestNamesMatchThePublishedVectors(t *testing.T) {
	t.Parallel()
	all := readVectors(t)
	for _, v := range all.DerivedKeys {
		if got := ident.DerivedKey(v.Operation); got != v.Key {
			t.Errorf("derived key of %v: got %s, want %s", v.Operation, got, v.Key)
		}
	}
	for _, v := range all.Scopes {
		if tag := ident.ScopeTag(v.Operation); tag != v.Header || !bytes.Equal(ident.ScopeDigest(tag), v.Digest) {
			t.Errorf("scope of %v: got %s and %x", v.Operation, tag, ident.ScopeDigest(tag))
		}
	}
	for _, v := range all.ChildIDs {
		if got := ident.ChildID(v.Parent, v.Step, v.Name); got != v.ID {
			t.Errorf("child %q: got %s, want %s", v.Name, got, v.ID)
		}
	}
	for _, v := range all.Permits {
		if got, err := permit.Parse(v.Permit); err != nil || got.Revision != v.Revision || !ident.SameKey(got.Key, v.Operation) {
			t.Errorf("%s: got %v, %v", v.Permit, got, err)
		}
	}
}

func TestKeysMatchThePublishedVectors(t *testing.T) {
	t.Parallel()
	all := readVectors(t)
	ring, err := keyring.Parse([]byte(all.KeyRing))
	must(t, err)
	for _, v := range all.KeyedFingerprints {
		got, err := ring.Fingerprint(v.KeyID, v.Operation, fingerprint.Digest{Sum: v.Digest})
		if err != nil || !bytes.Equal(got.GetDigest(), v.Keyed) {
			t.Errorf("fingerprint of %v: got %x, %v, want %x", v.Operation, got.GetDigest(), err, v.Keyed)
		}
	}
	for _, v := range all.Results {
		want := &pb.Reply{}
		must(t, proto.Unmarshal(v.Reply, want))
		got, err := ring.Decode(v.Operation, &pb.Result{Scheme: v.Scheme, KeyId: v.KeyID, Data: v.Data})
		if err != nil || !proto.Equal(got, want) {
			t.Errorf("result %x: got %v, %v, want %v", v.Data, got, err, want)
		}
	}
}
