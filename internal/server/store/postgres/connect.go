package postgres

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/retryledger/retryledger/internal/server/store"
)

const (
	defaultPoolSize       = 10
	defaultConnectTimeout = 10 * time.Second
)

func connect(ctx context.Context, rawURL string, poolSize int32) (*pgxpool.Pool, error) {
	config, err := ParseURL(rawURL)
	if err != nil {
		return nil, err
	}
	if !strings.Contains(rawURL, "pool_max_conns=") {
		config.MaxConns = poolSize
	}
	config.AfterConnect = func(_ context.Context, conn *pgx.Conn) error { return acceptArrays(conn.TypeMap()) }
	conn := config.ConnConfig
	if conn.ConnectTimeout == 0 {
		conn.ConnectTimeout = defaultConnectTimeout
	}
	if conn.RuntimeParams["application_name"] == "" {
		conn.RuntimeParams["application_name"] = "retryledger"
	}
	conn.OnNotice = func(conn *pgconn.PgConn, notice *pgconn.Notice) {
		noteWarning(conn, notice)
		noteCancelledWait(conn, notice)
	}
	if conn.ValidateConnect == nil {
		conn.ValidateConnect = refuseStandby
	}
	pooled, err := behindPooler(ctx, conn)
	if err != nil {
		return nil, err
	}
	if pooled || conn.DefaultQueryExecMode != pgx.QueryExecModeCacheStatement {
		// Still one round trip and binary arguments, but nothing stays prepared.
		conn.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
	return pgxpool.NewWithConfig(context.WithoutCancel(ctx), config)
}

// Unreachable reports whether Open failed for a reason that time may mend, and not for a wrong setting.
func Unreachable(err error) bool {
	if refusal, ok := errors.AsType[*pgconn.PgError](err); ok {
		// The classes are: a broken connection, too many of them, and a server that is starting or stopping.
		return slices.Contains([]string{"08", "53", "57"}, refusal.Code[:min(2, len(refusal.Code))])
	}
	_, network := errors.AsType[*net.OpError](err)
	_, lookup := errors.AsType[*net.DNSError](err)
	return network || lookup || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.EOF) ||
		errors.Is(err, store.ErrStandby)
}

// refuseStandby makes pgx go on to the URL's next host, if it has one.
func refuseStandby(ctx context.Context, conn *pgconn.PgConn) error {
	result := conn.ExecParams(ctx, "SELECT 1 WHERE pg_is_in_recovery()", nil, nil, nil, nil).Read()
	if len(result.Rows) > 0 {
		return errStandby
	}
	return result.Err
}

// behindPooler relies on a pooler making up the process ID that it reports,
// since no one process will serve the client.
func behindPooler(ctx context.Context, config *pgx.ConnConfig) (bool, error) {
	conn, err := pgx.ConnectConfig(ctx, config)
	if err != nil {
		return false, err
	}
	defer conn.Close(ctx)
	var pid uint32
	err = conn.QueryRow(ctx, "SELECT pg_backend_pid()", pgx.QueryExecModeExec).Scan(&pid)
	return pid != conn.PgConn().PID(), err
}
