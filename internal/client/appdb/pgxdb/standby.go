package pgxdb

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/retryledger/retryledger/internal/client/appdb"
)

const (
	cancelTime = time.Second

	// durable also says whether there is a synchronous standby.
	durable = `SELECT current_setting('synchronous_standby_names') <> '', ` + appdb.PostgresDurable
)

// commitDurably sends the statements and the commit in one write, and leaves conn in an empty transaction.
func commitDurably(ctx context.Context, conn *pgx.Conn, first []string, queue func(*appdb.Batch), witness func() appdb.Witness) error {
	var standby bool
	err := send(ctx, conn, batchOf(func(b *appdb.Batch) {
		for _, sql := range first {
			b.Exec(sql)
		}
		b.Query(appdb.Into(&standby, nil), durable)
		queue(b)
		b.Exec(`COMMIT AND CHAIN`)
	}))
	if err != nil || !standby {
		return err
	}
	if write := witness(); len(write) > 0 {
		return awaitStandby(ctx, conn, strings.Join(write, "; "))
	}
	return nil
}

// awaitStandby returns nil once the synchronous standby has all that conn has
// committed or seen. conn must have just run COMMIT AND CHAIN, which keeps a
// pooler from moving it to another server, and is left in that state.
//
// A commit whose wait for the standby is cancelled succeeds with only a warning,
// and its rows can be read. So this commits write, which must change some row,
// and watches for that warning. pgx gives warnings only to the pool's own
// handler, which is why the answer is read message by message.
func awaitStandby(ctx context.Context, conn *pgx.Conn, write string) error {
	pg := conn.PgConn()
	pg.Frontend().SendQuery(&pgproto3.Query{String: `SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
		SET LOCAL client_min_messages = warning; ` + durable + `; ` + write + `; COMMIT AND CHAIN`})
	var doubt error
	for err := pg.Frontend().Flush(); err == nil; {
		var message pgproto3.BackendMessage
		message, err = pg.ReceiveMessage(ctx)
		switch m := message.(type) {
		case *pgproto3.ErrorResponse:
			// Not wrapped: it must not pass for the refusal of the commit before it.
			doubt = errors.New(pgconn.ErrorResponseToPgError(m).Error())
		case *pgproto3.NoticeResponse:
			if m.SeverityUnlocalized == "WARNING" {
				doubt = errors.New(m.Message)
			}
		case *pgproto3.ReadyForQuery:
			return unconfirmed(doubt)
		case nil:
			doubt = err
		}
	}
	// The answer is still to come, so the connection is of no more use. The
	// cancel frees its server, which would wait for as long as the standby is away.
	abandon(ctx, pg)
	return unconfirmed(cmp.Or(doubt, errors.New("the connection broke")))
}

func abandon(ctx context.Context, pg *pgconn.PgConn) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cancelTime)
	defer cancel()
	_ = pg.CancelRequest(ctx)
	_ = pg.Close(ctx)
}

func unconfirmed(cause error) error {
	if cause == nil {
		return nil
	}
	return fmt.Errorf("%w: %w", appdb.ErrUnconfirmed, cause)
}
