package transport

import (
	"context"
	"net"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"

	"github.com/retryledger/retryledger/internal/server/memory"
)

// admission admits each connection before its handshake.
type admission struct {
	credentials.TransportCredentials
	memory *memory.Memory
}

func (a admission) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	bytes := int64(connectionBytes)
	if a.Info().SecurityProtocol == "tls" {
		bytes += tlsBytes
	}
	client, err := a.memory.Connect(bytes, func() { raw.Close() })
	if err != nil {
		return nil, nil, err
	}
	conn, info, err := a.TransportCredentials.ServerHandshake(raw)
	if err != nil {
		client.Close()
		return nil, nil, err
	}
	return clientConn{conn, client}, clientInfo{info, client}, nil
}

type clientConn struct {
	net.Conn
	client *memory.Client
}

func (c clientConn) Close() error {
	defer c.client.Close()
	return c.Conn.Close()
}

// clientInfo leads from a call to its connection.
type clientInfo struct {
	credentials.AuthInfo
	client *memory.Client
}

func clientOf(ctx context.Context) *memory.Client {
	p, _ := peer.FromContext(ctx)
	return p.AuthInfo.(clientInfo).client
}
