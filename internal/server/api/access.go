package api

import (
	"context"
	"log/slog"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/auth"
	"github.com/retryledger/retryledger/internal/server/database"
	"github.com/retryledger/retryledger/internal/server/fault"
	"github.com/retryledger/retryledger/internal/server/limits"
)

// accessService keeps the tokens.
type accessService struct {
	pb.UnimplementedAccessServer
	db     *database.DB
	tokens *auth.Authorizer
	log    *slog.Logger
	// exposed means that other machines can reach the gRPC port.
	exposed bool
}

func (s *accessService) CreateToken(ctx context.Context, req *pb.CreateTokenRequest) (*pb.CreateTokenResponse, error) {
	return s.create(ctx, auth.Grant{Name: req.GetName(), Role: req.GetRole()})
}

func (s *accessService) CreateExpiringToken(ctx context.Context, req *pb.CreateExpiringTokenRequest) (*pb.CreateExpiringTokenResponse, error) {
	lifetime := req.GetLifetime()
	if !lifetime.IsValid() || lifetime.AsDuration() <= 0 {
		return nil, fault.BadRequest("lifetime must be a duration above zero")
	}
	made, err := s.create(ctx, auth.Grant{Name: req.GetName(), Role: req.GetRole(), Lifetime: lifetime.AsDuration()})
	return &pb.CreateExpiringTokenResponse{Token: made.GetToken(), Secret: made.GetSecret()}, err
}

func (s *accessService) create(ctx context.Context, grant auth.Grant) (resp *pb.CreateTokenResponse, err error) {
	caller := callerOf(ctx)
	if caller.Trusted && s.exposed {
		return nil, rpcerr.New(pb.Reason_REASON_FORBIDDEN, "the server is not on loopback, so its first token must be made with `retryledger token create --db`")
	}
	err = s.tokens.Write(ctx, func(ctx context.Context) (err error) {
		resp, err = auth.Create(ctx, s.db, grant, caller)
		return err
	})
	if err != nil {
		return nil, err
	}
	s.logToken("token created", resp.GetToken(), caller)
	return resp, nil
}

func (s *accessService) RevokeToken(ctx context.Context, req *pb.RevokeTokenRequest) (*pb.RevokeTokenResponse, error) {
	if callerOf(ctx).Trusted {
		// There may be a token that this server has yet to learn of.
		return nil, auth.ErrNoToken
	}
	var token *pb.Token
	err := s.tokens.Write(ctx, func(ctx context.Context) (err error) {
		token, err = auth.Revoke(ctx, s.db, req.GetId(), callerOf(ctx).Name)
		return err
	})
	if err != nil {
		return nil, err
	}
	s.logToken("token revoked", token, callerOf(ctx))
	return &pb.RevokeTokenResponse{Token: token}, nil
}

func (s *accessService) ListTokens(ctx context.Context, req *pb.ListTokensRequest) (*pb.ListTokensResponse, error) {
	if callerOf(ctx).Trusted {
		return &pb.ListTokensResponse{}, nil
	}
	bounded, cancel := context.WithTimeout(ctx, limits.StoreTimeout)
	defer cancel()
	all, err := auth.List(bounded, s.db)
	if err != nil {
		return nil, err
	}
	resp := &pb.ListTokensResponse{}
	resp.Tokens, resp.NextPageToken, err = pageOf(all, req.GetPageToken(), pageSize(req.GetPageSize(), limits.OperationsPage))
	return resp, err
}

func (s *accessService) logToken(event string, token *pb.Token, caller auth.Identity) {
	s.log.Info(event, "id", token.GetId(), "name", token.GetName(), "role", token.GetRole().String(), "by", caller.Name)
}
