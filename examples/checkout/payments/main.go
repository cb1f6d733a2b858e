// Payments takes the money at a card provider, and then books the charge in its own database.
// A line that ends in "// rl" is here because of retryledger.
package main

import (
	"context"
	"errors"
	"flag"
	"io"
	"log"
	"net"
	"net/http"
	"net/url"
	"strconv"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"           // rl
	"github.com/retryledger/retryledger/sdk/httpguard" // rl
	"github.com/retryledger/retryledger/sdk/pgtx"      // rl
)

var (
	listenAddr  = flag.String("listen", "127.0.0.1:7421", "the address to serve on")
	providerURL = flag.String("provider", "http://127.0.0.1:7422", "the card provider's URL")
	dsn         = flag.String("db", "", "the URL of this service's PostgreSQL database")
)

func main() {
	if flag.Parse(); *dsn == "" {
		log.Fatal("-db is missing: give a postgres:// URL")
	}
	ctx := context.Background()
	p := &payments{pool: must(pgxpool.New(ctx, *dsn))}
	must(p.pool.Exec(ctx, `CREATE TABLE IF NOT EXISTS charges (order_id text NOT NULL, capture text NOT NULL)`))

	rl := must(sdk.Dial(ctx, "", sdk.AsService("payments")))                  // rl
	check(pgtx.Setup(ctx, rl, p.pool, "checkout/charge"))                     // rl
	check(rl.Verify("checkout/capture", p.findCapture))                       // rl
	p.provider.Transport = httpguard.Transport(rl, http.DefaultTransport)     // rl
	srv := grpc.NewServer(grpc.UnaryInterceptor(rl.UnaryServerInterceptor())) // rl

	shopv1.RegisterPaymentsServer(srv, p)
	listener := must(net.Listen("tcp", *listenAddr))
	log.Println("listening on", listener.Addr())
	check(srv.Serve(listener))
}

var errDeclined = errors.New("the capture was declined")

type payments struct {
	shopv1.UnimplementedPaymentsServer
	pool     *pgxpool.Pool
	provider http.Client
}

// Charge returns its errors as they come. If it is run again, it gets the provider's first reply.
func (p *payments) Charge(ctx context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	form := url.Values{"order": {req.GetRequestId()}, "customer": {req.GetCustomer()}, "amount": {strconv.FormatInt(req.GetAmount(), 10)}}
	switch code, capture, err := p.ask(ctx, http.MethodPost, "/captures", form); {
	case errors.Is(err, errDeclined):
		return nil, status.Error(codes.FailedPrecondition, err.Error())
	case code != http.StatusOK || err != nil:
		return nil, status.Errorf(codes.Unavailable, "the provider did not confirm the capture: status %d, error %v", code, err)
	default:
		return pgtx.Run(ctx, p.pool, func(tx pgx.Tx) (*shopv1.ChargeResponse, error) { // rl
			_, err := tx.Exec(ctx, `INSERT INTO charges VALUES ($1, $2)`, req.GetRequestId(), capture)
			return &shopv1.ChargeResponse{ChargeId: capture}, err
		}) // rl
	}
}

// findCapture asks the provider what became of a request that got no clear answer.
// That request may still be on its way, so the ledger takes "not applied" only after run_timeout.
func (p *payments) findCapture(ctx context.Context, op sdk.Operation) (sdk.Verdict, error) { // rl
	code, capture, err := p.ask(ctx, http.MethodGet, "/captures?key="+url.QueryEscape(op.DerivedKey()), nil) // rl
	switch code {                                                                                            // rl
	case http.StatusOK: // rl
		return sdk.Verdict{Outcome: sdk.Completed, Reply: httpguard.Reply(code, nil, []byte(capture))}, err // rl
	case http.StatusNoContent: // rl
		return sdk.Verdict{Outcome: sdk.NotApplied}, err // rl
	} // rl
	return sdk.Verdict{}, err // rl
} // rl

// ask makes a request of the provider, and returns its status and body.
func (p *payments) ask(ctx context.Context, method, path string, form url.Values) (int, string, error) {
	req, err := http.NewRequestWithContext(ctx, method, *providerURL+path, strings.NewReader(form.Encode()))
	if err != nil {
		return 0, "", err
	}
	req.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	resp, err := p.provider.Do(req)
	if err == nil {
		defer resp.Body.Close()
	}
	switch {
	case method == http.MethodPost && httpguard.OutcomeOf(resp, err) == sdk.Failed: // rl
		return 0, "", errDeclined
	case err != nil:
		return 0, "", err
	}
	body, err := io.ReadAll(resp.Body)
	return resp.StatusCode, string(body), err
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
