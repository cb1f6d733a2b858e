package telemetry

import (
	"context"
	"log/slog"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/logging"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// Unary counts and logs calls. It runs only for registered methods, which bounds its label.
func (t *Telemetry) Unary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	began := time.Now()
	resp, err := handler(ctx, req)
	code := status.Code(err)
	t.calls.WithLabelValues(info.FullMethod, code.String()).Inc()
	t.callTime.WithLabelValues(info.FullMethod).Observe(time.Since(began).Seconds())
	// Preparing a log entry that is then dropped would cost more than deciding the call.
	if !t.log.Enabled(ctx, slog.Level(callLevel(code))) {
		return resp, err
	}
	log := logging.UnaryServerInterceptor(logging.LoggerFunc(t.logCall), logOptions...)
	return log(ctx, req, info, func(context.Context, any) (any, error) { return resp, err })
}

// Stream returns the interceptor that logs streams.
func (t *Telemetry) Stream() grpc.StreamServerInterceptor {
	return logging.StreamServerInterceptor(logging.LoggerFunc(t.logCall), logOptions...)
}

var logOptions = []logging.Option{logging.WithLogOnEvents(logging.FinishCall), logging.WithLevels(callLevel)}

func (t *Telemetry) logCall(ctx context.Context, level logging.Level, msg string, fields ...any) {
	// A unary call is logged only once it is over, so these would be false.
	facts := logging.Fields(fields)
	facts.Delete("grpc.start_time")
	facts.Delete("grpc.time_ms")
	t.log.Log(ctx, slog.Level(level), msg, facts...)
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
