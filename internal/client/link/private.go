package link

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
)

// privateConn keeps a caller's outgoing metadata off the calls made on its
// behalf. That metadata is meant for the receiver and may hold credentials,
// which the ledger must neither see nor take for this service's token.
type privateConn struct{ conn *grpc.ClientConn }

func (c privateConn) Invoke(ctx context.Context, method string, req, reply any, opts ...grpc.CallOption) error {
	return c.conn.Invoke(metadata.NewOutgoingContext(ctx, nil), method, req, reply, opts...)
}

func (c privateConn) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, opts ...grpc.CallOption) (grpc.ClientStream, error) {
	return c.conn.NewStream(metadata.NewOutgoingContext(ctx, nil), desc, method, opts...)
}
