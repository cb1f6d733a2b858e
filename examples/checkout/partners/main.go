// Partners stands in for the two services that payments calls: a card provider
// that knows nothing of the ledger, and a guarded mailer.
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"flag"
	"log"
	"net"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
)

var (
	ledgerAddr = flag.String("ledger", "127.0.0.1:7411", "the ledger's address")
	listenAddr = flag.String("listen", "127.0.0.1:7422", "the address to serve on")
)

// cards notes each request's key, but would authorize the same one twice.
type cards struct {
	shopv1.UnimplementedCardsServer
	mu    sync.Mutex
	byKey map[string]string
}

func (c *cards) Authorize(ctx context.Context, req *shopv1.AuthorizeRequest) (*shopv1.AuthorizeResponse, error) {
	if req.GetCustomer() == "declined" {
		return nil, status.Error(codes.FailedPrecondition, "the card was declined")
	}
	key, id := cmp.Or(metadata.ValueFromIncomingContext(ctx, "idempotency-key")...), "auth-"+rand.Text()[:8]
	c.mu.Lock()
	defer c.mu.Unlock()
	c.byKey[key] = id
	log.Printf("authorized %d cents for %s", req.GetAmount(), req.GetCustomer())
	if req.GetCustomer() == "unlucky" {
		return nil, status.Error(codes.Unavailable, "the provider's gateway lost the reply")
	}
	return &shopv1.AuthorizeResponse{AuthorizationId: id}, nil
}

func (c *cards) FindAuthorization(_ context.Context, req *shopv1.FindAuthorizationRequest) (*shopv1.FindAuthorizationResponse, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return &shopv1.FindAuthorizationResponse{AuthorizationId: c.byKey[req.GetKey()]}, nil
}

type mailer struct {
	shopv1.UnimplementedReceiptsServer
}

func (mailer) SendReceipt(_ context.Context, req *shopv1.SendReceiptRequest) (*shopv1.SendReceiptResponse, error) {
	log.Printf("mailed %s a receipt for %s", req.GetCustomer(), req.GetChargeId())
	return &shopv1.SendReceiptResponse{}, nil
}

func main() {
	flag.Parse()
	log.Fatal(run(context.Background()))
}

func run(ctx context.Context) error {
	rl, err := sdk.Dial(ctx, *ledgerAddr, sdk.AsService("mailer"))
	if err != nil {
		return err
	}
	defer rl.Close()

	// The guard lets the provider's methods through: no step has the mailer receive them.
	srv := grpc.NewServer(grpc.ChainUnaryInterceptor(rl.UnaryServerInterceptor()))
	shopv1.RegisterReceiptsServer(srv, mailer{})
	shopv1.RegisterCardsServer(srv, &cards{byKey: map[string]string{}})

	listener, err := net.Listen("tcp", *listenAddr)
	if err != nil {
		return err
	}
	log.Println("listening on", listener.Addr())
	return srv.Serve(listener)
}
