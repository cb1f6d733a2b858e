package cli

import (
	"context"

	"google.golang.org/grpc"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/server/auth"
	"github.com/retryledger/retryledger/internal/server/store"
)

// databaseTokens answers as a server would, from a database that is opened directly.
type databaseTokens struct{ db store.Store }

func (d databaseTokens) CreateToken(ctx context.Context, req *pb.CreateTokenRequest, _ ...grpc.CallOption) (*pb.CreateTokenResponse, error) {
	return auth.Create(ctx, d.db, auth.Grant{Name: req.GetName(), Role: req.GetRole()}, auth.Identity{})
}

func (d databaseTokens) CreateExpiringToken(ctx context.Context, req *pb.CreateExpiringTokenRequest, _ ...grpc.CallOption) (*pb.CreateExpiringTokenResponse, error) {
	made, err := auth.Create(ctx, d.db, auth.Grant{Name: req.GetName(), Role: req.GetRole(), Lifetime: req.GetLifetime().AsDuration()}, auth.Identity{})
	return &pb.CreateExpiringTokenResponse{Token: made.GetToken(), Secret: made.GetSecret()}, err
}

func (d databaseTokens) ListTokens(ctx context.Context, _ *pb.ListTokensRequest, _ ...grpc.CallOption) (*pb.ListTokensResponse, error) {
	tokens, err := auth.List(ctx, d.db)
	return &pb.ListTokensResponse{Tokens: tokens}, err
}

func (d databaseTokens) RevokeToken(ctx context.Context, req *pb.RevokeTokenRequest, _ ...grpc.CallOption) (*pb.RevokeTokenResponse, error) {
	token, err := auth.Revoke(ctx, d.db, req.GetId(), "")
	return &pb.RevokeTokenResponse{Token: token}, err
}
