package ledger

import (
	"cmp"
	"crypto/sha256"
	"slices"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol"
	"github.com/retryledger/retryledger/internal/protocol/ident"
)

// This file says when two operations ask for the same, for refuse_duplicates and for the audit.

// RequestHash stands for a step, a scope and a request apart from its ID. An operation
// has one for each key and spelling. Two operations are twins if they share any.
type RequestHash [sha256.Size]byte

func checkLikenesses(likenesses []*pb.Likeness) error {
	if len(likenesses) > protocol.MaxLikenesses {
		return badRequest("there are %d likenesses, over the limit of %d", len(likenesses), protocol.MaxLikenesses)
	}
	for _, l := range likenesses {
		if len(l.GetDigest()) != protocol.LikenessSize {
			return badRequest("a likeness needs a digest of %d bytes", protocol.LikenessSize)
		}
		if err := cmp.Or(checkLabel("a likeness's key_id", l.GetKeyId()), checkUnknown("a likeness", l)); err != nil {
			return err
		}
	}
	return nil
}

// likenesses are those of the command's request. On a step with sender "*" they take
// in the scope that the sender gave, which the operation's key may lack.
func (c Command) likenesses() []*pb.Likeness {
	claim := c.item.GetClaim()
	if claim == nil {
		return c.item.GetRecordAttempt().GetLikenesses()
	}
	return withinScope(claim.GetLikenesses(), claim.GetFingerprint())
}

func withinScope(likenesses []*pb.Likeness, f *pb.Fingerprint) []*pb.Likeness {
	if len(f.GetScopeDigest()) == 0 {
		return likenesses
	}
	var scoped []*pb.Likeness
	for _, l := range likenesses {
		sum := ident.Sum(string(f.ScopeDigest), string(l.Digest))
		scoped = append(scoped, &pb.Likeness{KeyId: l.KeyId, Digest: sum[:protocol.LikenessSize]})
	}
	return scoped
}

// likenessesOf is what op's record can show of its request. Without exact, a twin may
// have other likenesses: the client sent none, and its fingerprint depends on the ID.
func likenessesOf(op *pb.Operation, a *pb.Agreement) (likenesses []*pb.Likeness, exact bool) {
	if len(op.Likenesses) > 0 {
		return op.Likenesses, true
	}
	f := cmp.Or(op.SenderFingerprint, op.ReceiverFingerprint)
	if f == nil || f.KeyId != "" {
		return nil, false
	}
	for _, digest := range protocol.Spellings(a, f.Digest, f.CanonicalDigest) {
		likenesses = append(likenesses, &pb.Likeness{Digest: digest[:min(len(digest), protocol.LikenessSize)]})
	}
	return withinScope(likenesses, f), !protocol.DigestCoversID(a)
}

func requestHashes(key *pb.OperationKey, likenesses []*pb.Likeness) []RequestHash {
	hashes := make([]RequestHash, len(likenesses))
	for i, l := range likenesses {
		hashes[i] = ident.Sum("request", key.GetStep(), key.GetScope(), string(l.GetDigest()))
	}
	return hashes
}

func overlap(a, b []RequestHash) bool {
	return slices.ContainsFunc(a, func(h RequestHash) bool { return slices.Contains(b, h) })
}
