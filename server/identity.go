package server

import (
	"context"
	"maps"
	"strings"
	"sync/atomic"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/access"
	"github.com/retryledger/retryledger/internal/server/store"
)

var (
	errNoToken      = unauthenticated("this server needs an access token")
	errWrongToken   = unauthenticated("the access token is not known")
	errUnusedToken  = unauthenticated("the access token is not known: this server has none, so call it without one")
	errRevokedToken = unauthenticated("the access token was revoked")
	errNotBearer    = unauthenticated(`authorization must be given once, as "Bearer TOKEN"`)
)

func unauthenticated(message string) error {
	return rpcerr.New(pb.Reason_REASON_UNAUTHENTICATED, "%s", message)
}

// identity is who is calling. The zero value is somebody who did not say.
type identity struct {
	name string
	role pb.Role
	// trusted means that the server has no tokens, so the caller may be anybody it names.
	trusted bool
	// valid, unless nil, ends when the identity does, with the refusal as its cause.
	valid context.Context
	end   context.CancelCauseFunc
}

func newIdentity(name string, role pb.Role) identity {
	valid, end := context.WithCancelCause(context.Background())
	return identity{name: name, role: role, valid: valid, end: end}
}

type identityKey struct{}

// callerOf is the identity that the access rules admitted to a call or a page.
func callerOf(ctx context.Context) identity {
	id, _ := ctx.Value(identityKey{}).(identity)
	return id
}

// tokens is this server's copy of the tokens.
type tokens struct {
	*journal
	// byHash never changes once stored. It keeps revoked tokens.
	byHash   atomic.Pointer[map[access.Hash]identity]
	everyone identity
}

func newTokens(db store.Store) *tokens {
	t := &tokens{everyone: newIdentity("", pb.Role_ROLE_UNSPECIFIED)}
	t.everyone.trusted = true
	t.journal = newJournal(db, access.Journal, t.extend)
	t.byHash.Store(&map[access.Hash]identity{})
	return t
}

// required stays true once there has been a token, even in a database restored from before that.
func (t *tokens) required() bool { return t.everyone.valid.Err() != nil }

func (t *tokens) extend(entries []store.Entry, anew bool) error {
	if len(entries) == 0 && !anew {
		return nil
	}
	byHash, listed := maps.Clone(*t.byHash.Load()), map[access.Hash]bool{}
	for _, entry := range entries {
		token, err := access.Decode(entry)
		if err != nil {
			return err
		}
		hash := access.Hash(token.GetHash())
		listed[hash] = true
		if _, known := byHash[hash]; !known {
			byHash[hash] = newIdentity(token.GetName(), token.GetRole())
		}
		if token.GetRevokedAt() != nil {
			byHash[hash].end(errRevokedToken)
		}
	}
	for hash, id := range byHash {
		// Nobody could revoke a token that the database has forgotten. One that was revoked stays so.
		if anew && !listed[hash] && id.valid.Err() == nil {
			id.end(errWrongToken)
			delete(byHash, hash)
		}
	}
	t.byHash.Store(&byHash)
	t.everyone.end(errNoToken)
	return nil
}

func (t *tokens) find(secret string) (identity, error) {
	if secret == "" {
		return t.everyone, context.Cause(t.everyone.valid)
	}
	id, known := (*t.byHash.Load())[access.HashOf(secret)]
	switch {
	case known:
		return id, context.Cause(id.valid)
	case t.required():
		return identity{}, errWrongToken
	default:
		return identity{}, errUnusedToken
	}
}

// authenticate says whose a token is. The empty token is trusted until the
// first one is made. Its error is public.
func (s *Server) authenticate(ctx context.Context, secret string) (identity, error) {
	id, err := s.tokens.find(secret)
	// Another server may have made the token a moment ago. And a copy that could
	// not be refreshed may lack a revocation, so it admits nobody.
	unknown := id.valid == nil
	if unknown || err == nil && time.Since(s.tokens.asOf()) >= s.limits.trustFor {
		if err := s.tokens.refresh(ctx); err != nil {
			return identity{}, s.failed(ctx, err)
		}
		id, err = s.tokens.find(secret)
	}
	if err != nil {
		return identity{}, err
	}
	return id, nil
}

// bearer reads the values of an authorization header. With none, the token is empty.
func bearer(values []string) (string, error) {
	if len(values) == 0 {
		return "", nil
	}
	scheme, secret, _ := strings.Cut(values[0], " ")
	if secret = strings.TrimSpace(secret); len(values) > 1 || !strings.EqualFold(scheme, "Bearer") || secret == "" {
		return "", errNotBearer
	}
	return secret, nil
}
