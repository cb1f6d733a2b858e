package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log"
	"os/exec"
	"regexp"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/redis/go-redis/v9"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/internal/testkit/pgtest"
)

// The recipe is the least that a team would write by hand: no fingerprint, lease, log or expiry.
const (
	recipeTable = `CREATE TABLE idempotency (id text PRIMARY KEY, state text NOT NULL, result bytea)`
	recipeCount = `SELECT count(*) FROM idempotency WHERE state = 'completed' AND length(result) >= 256`
)

// result is 256 bytes that do not compress.
var result = func() []byte {
	b := make([]byte, 256)
	rand.Read(b)
	return b
}()

var errNotNew = errors.New("a new ID was taken for a known one")

func runRecipe(ctx context.Context, pool *pgxpool.Pool, id string, result []byte) error {
	if err := recipeInsert(ctx, pool, id); err != nil {
		return err
	}
	return recipeUpdate(ctx, pool, id, result)
}

func recipeInsert(ctx context.Context, pool *pgxpool.Pool, id string) error {
	tag, err := pool.Exec(ctx, `INSERT INTO idempotency (id, state) VALUES ($1, 'processing') ON CONFLICT DO NOTHING`, id)
	if err != nil || tag.RowsAffected() != 1 {
		return errors.Join(err, errNotNew)
	}
	return nil
}

func recipeUpdate(ctx context.Context, pool *pgxpool.Pool, id string, result []byte) error {
	_, err := pool.Exec(ctx, `UPDATE idempotency SET state = 'completed', result = $2 WHERE id = $1`, id, result)
	return err
}

// remoteRecipe is the recipe with each statement behind a gRPC call: the least that any ledger server could cost.
func (l *lab) remoteRecipe(ctx context.Context, name string) *contestant {
	dsn := l.recipeDatabase(ctx)
	client := shop.NewPaymentsClient(l.conn(l.self(ctx, halvesRole, dsn, "1").addr))
	return &contestant{name: name, stored: l.counter(ctx, dsn, recipeCount), work: func(ctx context.Context, id string) error {
		if _, err := client.Charge(ctx, &shop.ChargeRequest{RequestId: id}); err != nil {
			return err
		}
		_, err := client.Charge(ctx, &shop.ChargeRequest{RequestId: id, Customer: chargeID})
		return err
	}}
}

func (l *lab) recipeDatabase(ctx context.Context) string {
	dsn := l.database(ctx)
	l.exec(ctx, dsn, recipeTable)
	return dsn
}

func (l *lab) counter(ctx context.Context, dsn, sql string) func() int64 {
	return func() int64 { return query[int64](ctx, l, dsn, sql) }
}

func (l *lab) recipe(ctx context.Context, name string, poolSize int) *contestant {
	dsn := l.recipeDatabase(ctx)
	pool, err := newPool(ctx, dsn, poolSize)
	if l.check(err) {
		l.cleanup(pool.Close)
	}
	return &contestant{
		name:   name,
		work:   func(ctx context.Context, id string) error { return runRecipe(ctx, pool, id, result) },
		stored: l.counter(ctx, dsn, recipeCount),
	}
}

// bestPool finds the pool size at which the recipe is fastest.
func (l *lab) bestPool(ctx context.Context) int {
	if l.pool > 0 {
		return l.pool
	}
	defer l.cleanUpTo(len(l.cleanups))
	sizes := []int{8, 16, 32, 64, 128, 256}
	pools := make([]*contestant, len(sizes))
	for i, size := range sizes {
		pools[i] = l.recipe(ctx, "recipe", size)
	}
	// They take turns, or the machine's changes of pace would choose. The first turn warms up.
	for turn := 0; turn <= 4 && l.err == nil; turn++ {
		for _, c := range pools {
			if s, err := l.measure(ctx, c, warmUp); l.check(err) && turn > 0 {
				c.samples = append(c.samples, s)
			}
		}
	}
	best, fastest := 1, 0.0
	for i := 0; i < len(pools) && l.err == nil; i++ {
		rate := pools[i].spread(perSecond).Median
		log.Printf("recipe with a pool of %-22d %8.0f/s", sizes[i], rate)
		if rate > fastest {
			best, fastest = sizes[i], rate
		}
	}
	return best
}

// redis is the recipe on a Redis that syncs each write before it answers.
func (l *lab) redis(ctx context.Context) *contestant {
	program, err := pgtest.Find("redis-server")
	l.check(err)
	port := l.freePort()
	l.start(ctx, exec.Command(program, "--bind", "127.0.0.1", "--port", port, "--dir", l.folder,
		"--save", "", "--appendonly", "yes", "--appendfsync", "always"), regexp.MustCompile("Ready to accept connections"))
	client := redis.NewClient(&redis.Options{Addr: "127.0.0.1:" + port, PoolSize: l.callers})
	l.cleanup(func() { _ = client.Close() })
	return &contestant{
		name: "Redis, appendfsync always",
		work: func(ctx context.Context, id string) error {
			if won, err := client.SetNX(ctx, id, "processing", 0).Result(); !won {
				return fmt.Errorf("claim: %w", errors.Join(err, errNotNew))
			}
			return client.Set(ctx, id, result, 0).Err()
		},
		stored: func() int64 {
			n, err := client.DBSize(ctx).Result()
			l.check(err)
			return n
		},
	}
}
