// Package auth is authorization: the access tokens, who bears each, and what each role may call.
package auth

import (
	"context"
	"log/slog"
	"maps"
	"strings"
	"sync/atomic"
	"time"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/journal"
	"github.com/retryledger/retryledger/internal/server/store"
)

var (
	// ErrNoToken refuses a caller who bears no token.
	ErrNoToken      = unauthenticated("this server needs an access token")
	errWrongToken   = unauthenticated("the access token is not known")
	errUnusedToken  = unauthenticated("the access token is not known: this server has none, so call it without one")
	errRevokedToken = unauthenticated("the access token was revoked")
	errNotBearer    = unauthenticated(`authorization must be given once, as "Bearer TOKEN"`)
)

func unauthenticated(message string) error {
	return rpcerr.New(pb.Reason_REASON_UNAUTHENTICATED, "%s", message)
}

// Identity is who is calling. The zero value is somebody who did not say.
type Identity struct {
	Name string
	role pb.Role
	// Trusted means that the server has no tokens, so the caller may be anybody it names.
	Trusted bool
	// Valid, unless nil, ends when the identity does, with the refusal as its cause.
	Valid context.Context
	end   context.CancelCauseFunc
	// expires is zero for a token that does not.
	expires time.Time
}

func newIdentity(name string, role pb.Role) Identity {
	valid, end := context.WithCancelCause(context.Background())
	return Identity{Name: name, role: role, Valid: valid, end: end}
}

// expire ends the identity if its time is up.
func (id Identity) expire(now func() time.Time) {
	if !id.expires.IsZero() && id.Valid.Err() == nil && !now().Before(id.expires) {
		id.end(unauthenticated("the access token expired at " + id.expires.Format(time.RFC3339)))
	}
}

// Authorizer admits callers by its copy of the tokens.
type Authorizer struct {
	*journal.Copy
	// maxAge is how long a copy that cannot be refreshed still admits callers.
	maxAge time.Duration
	// now is the database's clock, so that all servers end a token together.
	now func() time.Time
	// byHash never changes once stored. It keeps revoked and expired tokens.
	byHash   atomic.Pointer[map[secretHash]Identity]
	everyone Identity
}

// New returns an Authorizer that must be refreshed before it is used.
func New(db *database.DB, log *slog.Logger, maxAge time.Duration) *Authorizer {
	a := &Authorizer{maxAge: maxAge, now: db.Now, everyone: newIdentity("", pb.Role_ROLE_UNSPECIFIED)}
	a.everyone.Trusted = true
	a.Copy = journal.New(db, log, Journal, a.extend)
	a.byHash.Store(&map[secretHash]Identity{})
	return a
}

// Required reports whether callers need a token. It stays true once there has been one,
// even in a database restored from before that.
func (a *Authorizer) Required() bool { return a.everyone.Valid.Err() != nil }

// Expire ends the waits and streams of the tokens whose time is up. New calls do not depend on it.
func (a *Authorizer) Expire() {
	for _, id := range *a.byHash.Load() {
		id.expire(a.now)
	}
}

func (a *Authorizer) extend(entries []store.Entry, anew bool) error {
	byHash, listed := maps.Clone(*a.byHash.Load()), map[secretHash]bool{}
	for _, entry := range entries {
		token, err := decodeToken(entry)
		if err != nil {
			return err
		}
		hash := secretHash(token.GetHash())
		listed[hash] = true
		if _, known := byHash[hash]; !known {
			id := newIdentity(token.GetName(), token.GetRole())
			if token.GetExpiresAt() != nil {
				id.expires = token.GetExpiresAt().AsTime()
			}
			byHash[hash] = id
		}
		if token.GetRevokedAt() != nil {
			byHash[hash].end(errRevokedToken)
		}
	}
	for hash, id := range byHash {
		// Nobody could revoke a token that the database has forgotten. One that was revoked stays so.
		if anew && !listed[hash] && id.Valid.Err() == nil {
			id.end(errWrongToken)
			delete(byHash, hash)
		}
	}
	a.byHash.Store(&byHash)
	a.everyone.end(ErrNoToken)
	return nil
}

func (a *Authorizer) find(secret string) (Identity, error) {
	if secret == "" {
		return a.everyone, context.Cause(a.everyone.Valid)
	}
	id, known := (*a.byHash.Load())[hashOf(secret)]
	switch {
	case known:
		id.expire(a.now)
		return id, context.Cause(id.Valid)
	case a.Required():
		return Identity{}, errWrongToken
	default:
		return Identity{}, errUnusedToken
	}
}

// Admit applies the rule of an RPC or a route to the values of an authorization
// header. A caller without a token is trusted until the first one is made.
func (a *Authorizer) Admit(ctx context.Context, target string, authorization []string) (Identity, error) {
	if host, ok := ctx.Value(hostKey{}).(*Identity); ok {
		return *host, host.May(target)
	}
	if allowed := Rules[target]; allowed == probes || allowed == public && len(authorization) == 0 {
		return Identity{}, nil
	}
	var secret string
	if len(authorization) > 0 {
		scheme, rest, _ := strings.Cut(authorization[0], " ")
		if secret = strings.TrimSpace(rest); len(authorization) > 1 || !strings.EqualFold(scheme, "Bearer") || secret == "" {
			return Identity{}, errNotBearer
		}
	}
	id, err := a.find(secret)
	// Another server may have made the token a moment ago. And a copy that could
	// not be refreshed may lack a revocation, so it admits nobody.
	unknown := id.Valid == nil
	if unknown || err == nil && time.Since(a.AsOf()) >= a.maxAge {
		if err := a.Refresh(ctx); err != nil {
			return Identity{}, err
		}
		id, err = a.find(secret)
	}
	if err != nil {
		return Identity{}, err
	}
	return id, id.May(target)
}
