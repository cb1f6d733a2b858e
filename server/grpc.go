package server

import (
	"context"
	"log/slog"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/recovery"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

const (
	maxMetadataBytes = 16 << 10
	// streamWorkers keep their grown stacks from call to call. Further calls get new goroutines.
	streamWorkers = 512
	// A fixed window spares both ends the pings that would tune it.
	streamWindow, connectionWindow = 256 << 10, 4 << 20
)

// newGRPCServer registers the services. exposed means that other machines can reach them.
func (s *Server) newGRPCServer(exposed bool) *grpc.Server {
	logger := logging.LoggerFunc(func(ctx context.Context, level logging.Level, msg string, fields ...any) {
		// A unary call is logged only once it is over, so these would be false.
		facts := logging.Fields(fields)
		facts.Delete("grpc.start_time")
		facts.Delete("grpc.time_ms")
		s.log.Log(ctx, slog.Level(level), msg, facts...)
	})
	logOptions := []logging.Option{logging.WithLogOnEvents(logging.FinishCall), logging.WithLevels(callLevel)}
	onPanic := recovery.WithRecoveryHandler(s.panicked)
	creds := insecure.NewCredentials()
	if s.certificates != nil {
		creds = credentials.NewTLS(s.certificates.config())
	}
	rpc := grpc.NewServer(
		grpc.Creds(creds),
		grpc.ChainUnaryInterceptor(s.metrics.countCall,
			s.ifLogged(logging.UnaryServerInterceptor(logger, logOptions...)), recovery.UnaryServerInterceptor(onPanic), s.guardUnary),
		grpc.ChainStreamInterceptor(
			logging.StreamServerInterceptor(logger, logOptions...), recovery.StreamServerInterceptor(onPanic), s.guardStream),
		grpc.MaxRecvMsgSize(maxMessageBytes),
		grpc.MaxHeaderListSize(maxMetadataBytes),
		grpc.MaxConcurrentStreams(s.limits.streams()),
		grpc.NumStreamWorkers(streamWorkers),
		grpc.StaticStreamWindowSize(streamWindow),
		grpc.StaticConnWindowSize(connectionWindow),
		grpc.ConnectionTimeout(10*time.Second),
		// Half of the 10 s that clients use, so that a ping that is early is no offence.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: 5 * time.Second, PermitWithoutStream: true}),
		grpc.KeepaliveParams(keepalive.ServerParameters{Time: time.Minute, Timeout: 20 * time.Second}),
	)
	pb.RegisterLedgerServer(rpc, ledgerService{Server: s})
	pb.RegisterRegistryServer(rpc, registryService{Server: s})
	pb.RegisterThreadsServer(rpc, threadService{Server: s})
	pb.RegisterAuditorServer(rpc, auditService{Server: s})
	pb.RegisterAccessServer(rpc, accessService{Server: s, exposed: exposed})
	healthpb.RegisterHealthServer(rpc, healthService{s.health, s.running})
	reflection.Register(rpc)
	return rpc
}

// ifLogged shows log a finished call only if its line would be kept. Preparing
// one for every call would cost more than deciding it.
func (s *Server) ifLogged(log grpc.UnaryServerInterceptor) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		resp, err := handler(ctx, req)
		if !s.log.Enabled(ctx, slog.Level(callLevel(status.Code(err)))) {
			return resp, err
		}
		return log(ctx, req, info, func(context.Context, any) (any, error) { return resp, err })
	}
}

// callLevel keeps quiet about what is routine, and about what comes in floods:
// overload shows in the metrics, and a database's failure is logged with its cause.
func callLevel(code codes.Code) logging.Level {
	switch code {
	case codes.OK, codes.Canceled, codes.DeadlineExceeded, codes.NotFound, codes.ResourceExhausted, codes.Unavailable:
		return logging.LevelDebug
	case codes.Unauthenticated, codes.PermissionDenied:
		return logging.LevelWarn
	case codes.Internal, codes.Unknown:
		return logging.LevelError
	default:
		return logging.LevelInfo
	}
}
