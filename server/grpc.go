package server

import (
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"

	"github.com/retryledger/retryledger/internal/server/transport"
)

const (
	maxMetadataBytes = 16 << 10
	// streamWorkers keep their grown stacks from call to call. Further calls get new goroutines.
	streamWorkers = 512
	// A fixed window spares both ends the pings that would tune it. It is also the most that arrives in one burst.
	connectionWindow = 1 << 20
)

// newGRPCServer registers the services. exposed means that other machines can reach them.
func (s *Server) newGRPCServer(exposed bool) *grpc.Server {
	creds := insecure.NewCredentials()
	if s.certificates != nil {
		creds = credentials.NewTLS(s.certificates.config())
	}
	rpc := transport.NewServer(s.api.Memory, creds,
		grpc.ChainUnaryInterceptor(s.parts.Telemetry.Unary, s.api.Unary),
		grpc.ChainStreamInterceptor(s.parts.Telemetry.Stream(), s.api.Stream),
		grpc.MaxHeaderListSize(maxMetadataBytes),
		// Waits alone can never fill a connection, or they would hold up the Complete that they wait for.
		grpc.MaxConcurrentStreams(uint32(s.limits.Waiters+s.limits.Followers+s.limits.QueuedJobs)),
		grpc.NumStreamWorkers(streamWorkers),
		grpc.StaticConnWindowSize(connectionWindow),
		grpc.ConnectionTimeout(10*time.Second),
		// Half of the 10 s that grpc-go allows a client at the least, so that an early ping does not end the connection.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute, Timeout: 20 * time.Second}),
	)
	s.api.Register(rpc, exposed)
	healthpb.RegisterHealthServer(rpc, s.health)
	reflection.Register(rpc)
	return rpc.Server
}
