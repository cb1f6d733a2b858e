package protocol

import (
	"bytes"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Differs reports two requests that are not the same under any spelling.
func Differs(known, given *pb.Fingerprint) bool {
	if known == nil || given == nil {
		return false
	}
	same := bytes.Equal(known.Digest, given.Digest) || bytes.Equal(canonical(known), canonical(given)) ||
		// A replica whose schema lacks an ignored field cannot leave it out.
		len(known.WholeDigest) > 0 && bytes.Equal(known.WholeDigest, given.WholeDigest)
	// Two tenants' requests are never the same, though only their sender can tell them apart.
	otherTenant := len(known.ScopeDigest) > 0 && len(given.ScopeDigest) > 0 && !bytes.Equal(known.ScopeDigest, given.ScopeDigest)
	return known.Scheme != given.Scheme || !same || otherTenant
}

func canonical(f *pb.Fingerprint) []byte {
	if len(f.CanonicalDigest) > 0 {
		return f.CanonicalDigest
	}
	return f.Digest
}

// A request has a likeness of LikenessSize bytes under each of at most MaxLikenesses keys.
const (
	LikenessSize  = 16
	MaxLikenesses = 8
)

// DigestCoversID reports a step on which a request's fingerprint may change with its ID.
func DigestCoversID(a *pb.Agreement) bool {
	ignored := a.GetIgnoreFields()
	return a.GetIdField() != "" && !slices.Contains(ignored, a.GetIdField()) && !slices.Contains(ignored, "*")
}

// Spellings are a request's distinct hashes on step a. The first is the one that most spellings of it share.
func Spellings(a *pb.Agreement, digest, canonical []byte) [][]byte {
	switch {
	case len(canonical) == 0:
		return [][]byte{digest}
	case a.GetGrpc() != "":
		// There the digest is the one that normalizes what an Any holds.
		return [][]byte{digest, canonical}
	}
	return [][]byte{canonical, digest}
}
