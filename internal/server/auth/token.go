package auth

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"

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
	// secretPrefix lets a scanner find a token that has leaked.
	secretPrefix = "rlt_"
	idBytes      = 6
)

// secretHash is all that is stored of a secret. Secrets are random, so a fast hash is enough.
type secretHash [sha256.Size]byte

func hashOf(secret string) secretHash { return sha256.Sum256([]byte(secret)) }

func decodeToken(entry store.Entry) (*pb.Token, error) {
	token := &pb.Token{}
	if err := proto.Unmarshal(entry.Data, token); err != nil || len(token.GetHash()) != len(secretHash{}) {
		return nil, fmt.Errorf("entry %d of the tokens is damaged", entry.Position)
	}
	return token, nil
}

// Create makes a token on somebody's word: the zero Identity is whoever holds the
// database. A trusted caller, who bears no token, may make only the first.
func Create(ctx context.Context, db store.Store, req *pb.CreateTokenRequest, by Identity) (*pb.CreateTokenResponse, error) {
	if err := registry.CheckName(req.GetName()); err != nil {
		return nil, fault.BadRequest("the token's name: %v", err)
	}
	if !enum.Known(req.GetRole()) {
		return nil, fault.BadRequest("role must be SERVICE, AUTHOR or OPERATOR")
	}
	secret := secretPrefix + rand.Text() + rand.Text()
	hash := hashOf(secret)
	token, err := change(ctx, db, func(tokens []*pb.Token) (*pb.Token, bool, error) {
		switch {
		case by.Trusted && len(tokens) > 0:
			return nil, false, unauthenticated("the first token has been made, so this call needs an operator's")
		case by.Trusted && req.GetRole() != pb.Role_ROLE_OPERATOR:
			return nil, false, fault.BadRequest("the first token must be an operator's, or nobody could make a second")
		}
		return &pb.Token{
			Id: hex.EncodeToString(hash[:idBytes]), Name: req.GetName(), Role: req.GetRole(),
			CreatedAt: timestamppb.New(db.Now()), CreatedBy: by.Name, Hash: hash[:],
		}, true, nil
	})
	if err != nil {
		return nil, err
	}
	return &pb.CreateTokenResponse{Token: token, Secret: secret}, nil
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
			if data, err = proto.Marshal(token); err == nil {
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
