package protocol

import (
	"bytes"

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
