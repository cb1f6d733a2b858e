package server

import (
	"context"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/access"
)

// accessService keeps the tokens.
type accessService struct {
	pb.UnimplementedAccessServer
	*Server
	// exposed means that other machines can reach the gRPC port.
	exposed bool
}

func (s accessService) CreateToken(ctx context.Context, req *pb.CreateTokenRequest) (resp *pb.CreateTokenResponse, err error) {
	caller := callerOf(ctx)
	if caller.trusted && s.exposed {
		return nil, forbidden("the server is not on loopback, so its first token must be made with `retryledger token create --db`")
	}
	err = s.write(ctx, s.tokens.journal, func(ctx context.Context) (err error) {
		if caller.trusted {
			resp, err = access.CreateFirst(ctx, s.store, req)
		} else {
			resp, err = access.Create(ctx, s.store, req, caller.name)
		}
		return err
	})
	if err != nil {
		return nil, s.failed(ctx, err)
	}
	s.logToken("token created", resp.GetToken(), caller)
	return resp, nil
}

func (s accessService) RevokeToken(ctx context.Context, req *pb.RevokeTokenRequest) (*pb.RevokeTokenResponse, error) {
	if callerOf(ctx).trusted {
		// There may be a token that this server has yet to learn of.
		return nil, errNoToken
	}
	var token *pb.Token
	err := s.write(ctx, s.tokens.journal, func(ctx context.Context) (err error) {
		token, err = access.Revoke(ctx, s.store, req.GetId(), callerOf(ctx).name)
		return err
	})
	if err != nil {
		return nil, s.failed(ctx, err)
	}
	s.logToken("token revoked", token, callerOf(ctx))
	return &pb.RevokeTokenResponse{Token: token}, nil
}

func (s accessService) ListTokens(ctx context.Context, req *pb.ListTokensRequest) (*pb.ListTokensResponse, error) {
	if callerOf(ctx).trusted {
		return &pb.ListTokensResponse{}, nil
	}
	bounded, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	all, err := access.List(bounded, s.store)
	if err != nil {
		return nil, s.failed(ctx, err)
	}
	resp := &pb.ListTokensResponse{}
	resp.Tokens, resp.NextPageToken, err = pageOf(all, req.GetPageToken(), pageSize(req.GetPageSize(), maxOperationsPage))
	return resp, err
}

func (s *Server) logToken(event string, token *pb.Token, caller identity) {
	s.log.Info(event, "id", token.GetId(), "name", token.GetName(), "role", token.GetRole().String(), "by", caller.name)
}
