package auth

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/store"
	"github.com/retryledger/retryledger/registry"
)

const (
	// Journal is the name of the tokens' journal. Each entry is a token's new state.
	Journal = "tokens"
	idBytes = 6
)

func decodeToken(entry store.Entry) (*pb.Token, error) {
	token := &pb.Token{}
	if err := proto.Unmarshal(entry.Data, token); err != nil || len(token.GetHash()) != len(secretHash{}) {
		return nil, fmt.Errorf("entry %d of the tokens is damaged", entry.Position)
	}
	return flipIfExpiring(token), nil
}

// flipIfExpiring turns a token into its stored form, and back. A server of release 1 would honour
// an expiring token for ever, so the stored hash of one is a hash that no secret has.
func flipIfExpiring(token *pb.Token) *pb.Token {
	if token.GetExpiresAt() == nil {
		return token
	}
	token = proto.CloneOf(token)
	for i := range token.Hash {
		token.Hash[i] ^= 0xff
	}
	return token
}

// Grant is what a new token is to be.
type Grant struct {
	Name string
	Role pb.Role
	// Lifetime is zero for a token that does not expire.
	Lifetime time.Duration
}

func (g Grant) check() error {
	if err := registry.CheckName(g.Name); err != nil {
		return fault.BadRequest("the token's name: %v", err)
	}
	if !enum.Known(g.Role) {
		return fault.BadRequest("role must be SERVICE, AUTHOR, VIEWER, DEPLOYER or OPERATOR")
	}
	return nil
}

func (g Grant) token(hash secretHash, now time.Time, by string) *pb.Token {
	token := &pb.Token{
		Id: hex.EncodeToString(hash[:idBytes]), Name: g.Name, Role: g.Role,
		CreatedAt: timestamppb.New(now), CreatedBy: by, Hash: hash[:],
	}
	if g.Lifetime != 0 {
		token.ExpiresAt = timestamppb.New(now.Add(g.Lifetime))
	}
	return token
}

// Create makes a token for the caller by, whose zero value is whoever holds the
// database. A trusted caller, who bears no token, may make only the first.
func Create(ctx context.Context, db store.Store, g Grant, by Identity) (*pb.CreateTokenResponse, error) {
	if err := g.check(); err != nil {
		return nil, err
	}
	secret := newSecret()
	token, err := change(ctx, db, func(tokens []*pb.Token) (*pb.Token, bool, error) {
		switch {
		case by.Trusted && len(tokens) > 0:
			return nil, false, unauthenticated("the first token has been made, so this call needs an operator's")
		case by.Trusted && g.Role != pb.Role_ROLE_OPERATOR:
			return nil, false, fault.BadRequest("the first token must be an operator's, or nobody could make a second")
		}
		return g.token(hashOf(secret), db.Now(), by.Name), true, nil
	})
	if err != nil {
		return nil, err
	}
	return &pb.CreateTokenResponse{Token: token, Secret: secret}, nil
}

// Adopt makes a token of a secret that was chosen by whoever holds the database. If the secret is that
// token's already, nothing changes: one that was revoked or has expired never comes back.
func Adopt(ctx context.Context, db store.Store, g Grant, secret string) (_ *pb.Token, created bool, _ error) {
	if err := cmp.Or(g.check(), CheckSecret(secret)); err != nil {
		return nil, false, err
	}
	hash := hashOf(secret)
	token, err := change(ctx, db, func(tokens []*pb.Token) (*pb.Token, bool, error) {
		i := slices.IndexFunc(tokens, func(t *pb.Token) bool { return secretHash(t.GetHash()) == hash })
		if created = i < 0; created {
			return g.token(hash, db.Now(), ""), true, nil
		}
		t := tokens[i]
		switch {
		case t.GetName() != g.Name || t.GetRole() != g.Role:
			return nil, false, fmt.Errorf("the secret is already that of token %s, of %s %s: use a new one", t.GetId(), enum.Word(t.GetRole()), t.GetName())
		case (t.GetExpiresAt() != nil) != (g.Lifetime != 0):
			return nil, false, fmt.Errorf("the secret is already that of token %s, and whether a token expires cannot change: use a new one", t.GetId())
		}
		return t, false, nil
	})
	return token, created, err
}

// Revoke ends a token, unless it has ended.
func Revoke(ctx context.Context, db store.Store, id, by string) (*pb.Token, error) {
	return change(ctx, db, func(tokens []*pb.Token) (*pb.Token, bool, error) {
		i := slices.IndexFunc(tokens, func(t *pb.Token) bool { return t.GetId() == id })
		if i < 0 {
			// Not quoted, as it may be a secret given by mistake.
			return nil, false, fault.BadRequest("no token has this ID; `retryledger token list` shows the IDs")
		}
		token := tokens[i]
		if token.GetRevokedAt() != nil {
			return token, false, nil
		}
		token.RevokedAt, token.RevokedBy = timestamppb.New(db.Now()), by
		return token, true, nil
	})
}

// List returns every token without its hash, oldest first.
func List(ctx context.Context, db store.Store) ([]*pb.Token, error) {
	tokens, _, err := read(ctx, db)
	for _, token := range tokens {
		token.Hash = nil
	}
	return tokens, err
}

// change appends the token that decide returns, if it changed, and returns it without its hash.
func change(ctx context.Context, db store.Store, decide func([]*pb.Token) (_ *pb.Token, changed bool, _ error)) (*pb.Token, error) {
	for {
		tokens, position, err := read(ctx, db)
		if err != nil {
			return nil, err
		}
		token, changed, err := decide(tokens)
		if changed {
			var data []byte
			if data, err = proto.Marshal(flipIfExpiring(token)); err == nil {
				err = db.Append(ctx, []store.Entry{{Journal: Journal, Position: position + 1, Data: data}})
			}
		}
		switch {
		case err == nil:
			token.Hash = nil
			return token, nil
		case !errors.Is(err, store.ErrTaken):
			return nil, err
		}
	}
}

func read(ctx context.Context, db store.Store) (tokens []*pb.Token, position uint64, err error) {
	entries, err := db.Read(ctx, Journal, 0, 0)
	if err != nil {
		return nil, 0, err
	}
	places := map[secretHash]int{}
	for _, entry := range entries {
		token, err := decodeToken(entry)
		if err != nil {
			return nil, 0, err
		}
		if i, known := places[secretHash(token.GetHash())]; known {
			tokens[i] = token
		} else {
			places[secretHash(token.GetHash())], tokens = len(tokens), append(tokens, token)
		}
		position = entry.Position
	}
	return tokens, position, nil
}
