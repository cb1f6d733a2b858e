// Provider stands in for a card provider. It knows nothing of retryledger: it notes
// each request's idempotency key, but would take the money for the same one twice.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

var (
	listenAddr = flag.String("listen", "127.0.0.1:7422", "the address to serve on")
	dsn        = flag.String("db", "", "the URL of the provider's PostgreSQL database")
	outage     = flag.Duration("outage", 0, "answer 503 for this long from the first capture, and take every third all the same")
	delay      = flag.Duration("delay", 0, "wait this long between taking the money and answering")
)

type provider struct {
	pool *pgxpool.Pool
	// back is when the outage ends. It is nil before the first capture.
	back     atomic.Pointer[time.Time]
	requests atomic.Int64
}

func (p *provider) down() bool { return p.back.Load() != nil && time.Now().Before(*p.back.Load()) }

func (p *provider) capture(w http.ResponseWriter, r *http.Request) {
	p.back.CompareAndSwap(nil, new(time.Now().Add(*outage)))
	down := p.down()
	switch {
	case down && p.requests.Add(1)%3 != 0:
		http.Error(w, "try later", http.StatusServiceUnavailable)
		return
	case r.FormValue("customer") == "unknown":
		http.Error(w, "there is no such customer", http.StatusBadRequest)
		return
	case r.FormValue("customer") == "declined":
		http.Error(w, "the card was declined", http.StatusPaymentRequired)
		return
	}
	var id int64
	err := p.pool.QueryRow(r.Context(), `INSERT INTO captures (key, order_id) VALUES ($1, $2) RETURNING id`,
		r.Header.Get("Idempotency-Key"), r.FormValue("order")).Scan(&id)
	if err == nil {
		log.Printf("took %q cents for %q", r.FormValue("amount"), r.FormValue("order"))
	}
	time.Sleep(*delay)
	answer(w, id, down || err != nil)
}

// find answers 204 for a key under which no money was taken.
func (p *provider) find(w http.ResponseWriter, r *http.Request) {
	var id int64
	err := p.pool.QueryRow(r.Context(), `SELECT id FROM captures WHERE key = $1`, r.FormValue("key")).Scan(&id)
	if errors.Is(err, pgx.ErrNoRows) && !p.down() {
		w.WriteHeader(http.StatusNoContent)
		return
	}
	answer(w, id, p.down() || err != nil)
}

func answer(w http.ResponseWriter, id int64, failed bool) {
	if failed {
		http.Error(w, "try later", http.StatusServiceUnavailable)
		return
	}
	fmt.Fprint(w, "capture-", id)
}

func main() {
	if flag.Parse(); *dsn == "" {
		log.Fatal("-db is missing: give a postgres:// URL")
	}
	log.Fatal(run(context.Background()))
}

func run(ctx context.Context) error {
	pool, err := pgxpool.New(ctx, *dsn)
	if err != nil {
		return err
	}
	defer pool.Close()
	if _, err := pool.Exec(ctx, `CREATE TABLE IF NOT EXISTS captures (id bigserial, key text NOT NULL, order_id text NOT NULL)`); err != nil {
		return err
	}
	p := &provider{pool: pool}
	http.HandleFunc("POST /captures", p.capture)
	http.HandleFunc("GET /captures", p.find)
	listener, err := net.Listen("tcp", *listenAddr)
	if err != nil {
		return err
	}
	log.Println("listening on", listener.Addr())
	return (&http.Server{ReadHeaderTimeout: time.Minute}).Serve(listener)
}
