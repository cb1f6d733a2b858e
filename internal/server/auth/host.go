package auth

import (
	"context"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

// Host is the application that a server is embedded in. It has the rights of its service's token without
// one, which could protect nothing from a process that holds the database's own credentials.
func Host(service string) *Identity { return &Identity{Name: service, role: pb.Role_ROLE_SERVICE} }

type hostKey struct{}

// As returns a context whose calls are admitted as the host's, whatever header they bear.
func As(ctx context.Context, host *Identity) context.Context {
	return context.WithValue(ctx, hostKey{}, host)
}
