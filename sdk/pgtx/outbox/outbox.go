// Package outbox sends messages if, and only if, a PostgreSQL transaction commits.
//
// [Call] and [Publish] write a message in the transaction. A [Relay] delivers
// it at least once, always under the same operation ID, so a guarded consumer
// has one effect. Messages are not ordered. pgtx.Migrate creates the table.
package outbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"iter"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/retryledger/retryledger/internal/client/guard"
	option "github.com/retryledger/retryledger/internal/guard"
	"github.com/retryledger/retryledger/internal/protocol/ident"
	"github.com/retryledger/retryledger/sdk"
)

const (
	listPage = 100

	columns       = `serial, destination, scope, id, payload, written_at, tries, due_at, last_error`
	insertMessage = `INSERT INTO retryledger_outbox (destination, scope, id, payload) VALUES ($1, $2, $3, $4)`
	selectPage    = `SELECT ` + columns + ` FROM retryledger_outbox WHERE serial > $1 ORDER BY serial LIMIT $2`
	requeue       = `UPDATE retryledger_outbox SET tries = 0, due_at = now() WHERE serial = $1 AND due_at IS NULL`
	deleteMessage = `DELETE FROM retryledger_outbox WHERE serial = $1`
)

// Message is a message that has not been delivered yet.
type Message struct {
	// Serial names the message in this outbox.
	Serial int64
	// Destination is a gRPC method, or the name given to [Publish].
	Destination string
	// Scope and ID name its operation, and are the same in every delivery.
	Scope, ID string
	Payload   []byte
	WrittenAt time.Time
	// Tries counts the deliveries begun since it was written or requeued.
	Tries int
	// DueAt is when a relay may next take it. It is zero if the message is
	// parked: no relay takes it until [Requeue].
	DueAt time.Time
	// LastError says why the latest try that ended did not deliver it.
	LastError string
}

func scanMessage(row pgx.CollectableRow) (m Message, err error) {
	var due *time.Time
	err = row.Scan(&m.Serial, &m.Destination, &m.Scope, &m.ID, &m.Payload, &m.WrittenAt, &m.Tries, &due, &m.LastError)
	if due != nil {
		m.DueAt = *due
	}
	return m, err
}

// Publish writes a message for the route named destination, which is sent once tx commits.
//
// Of the options it uses [sdk.OperationID] and [sdk.Scope]. By default the ID is
// random, and the scope is that of the guarded handler that ctx belongs to, or empty.
func Publish(ctx context.Context, tx pgx.Tx, destination string, payload []byte, opts ...sdk.CallOption) error {
	clues := guard.Request{Options: option.Collect(opts)}.Clues(ctx)
	// A message is written once, so a random ID serves, where a call's would be derived.
	clues.ID = cmp.Or(clues.ID, new("outbox-"+rand.Text()))
	name, err := clues.Name(nil)
	err = cmp.Or(err, ident.CheckText("the destination", destination))
	if destination == "" {
		err = errors.New("the destination is missing")
	}
	if payload == nil {
		payload = []byte{}
	}
	if err == nil {
		_, err = tx.Exec(ctx, insertMessage, destination, name.Key.GetScope(), name.Key.GetId(), payload)
	}
	if err != nil {
		return fmt.Errorf("outbox: write a message: %w", err)
	}
	return nil
}

// List yields every message that has not been delivered, parked or not, oldest
// first. It ends after yielding an error.
func List(ctx context.Context, pool *pgxpool.Pool) iter.Seq2[Message, error] {
	return func(yield func(Message, error) bool) {
		for after := int64(0); ; {
			rows, _ := pool.Query(ctx, selectPage, after, listPage) // CollectRows returns the error.
			page, err := pgx.CollectRows(rows, scanMessage)
			if err != nil {
				yield(Message{}, fmt.Errorf("outbox: list the messages: %w", err))
				return
			}
			for _, m := range page {
				if after = m.Serial; !yield(m, nil) {
					return
				}
			}
			if len(page) < listPage {
				return
			}
		}
	}
}

// Requeue gives a parked message its tries again, under the same operation ID.
func Requeue(ctx context.Context, pool *pgxpool.Pool, serial int64) error {
	return changeParked(ctx, pool, "requeue", requeue, serial)
}

// Discard removes a parked message for good.
func Discard(ctx context.Context, pool *pgxpool.Pool, serial int64) error {
	return changeParked(ctx, pool, "discard", deleteMessage+` AND due_at IS NULL`, serial)
}

func changeParked(ctx context.Context, pool *pgxpool.Pool, verb, sql string, serial int64) error {
	tag, err := pool.Exec(ctx, sql, serial)
	if err == nil && tag.RowsAffected() == 0 {
		err = errors.New("there is no such message, or it is not parked")
	}
	if err != nil {
		return fmt.Errorf("outbox: %s message %d: %w", verb, serial, err)
	}
	return nil
}
