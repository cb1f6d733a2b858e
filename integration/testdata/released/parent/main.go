// Command parent runs the function shop/order for one tenant, whose handler makes
// one child call. It prints the outcome and the child's reply. With "doubt" the
// handler ends uncertain after the call, so that the next run is a rerun.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	shop "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

func main() {
	ledger, provider, naming, tenant, end := os.Args[1], os.Args[2], os.Args[3], os.Args[4], os.Args[5]
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	rl, err := sdk.Dial(ctx, ledger, sdk.AsService("orders"))
	if err != nil {
		log.Fatal(err)
	}
	defer rl.Close()

	post := func(ctx context.Context, key string) ([]byte, error) {
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, provider+"/pay", strings.NewReader("amount=100"))
		if err != nil {
			return nil, err
		}
		if key != "" {
			req.Header.Set("Idempotency-Key", key)
		}
		resp, err := (&http.Client{Transport: httpguard.Transport(rl, nil)}).Do(req)
		if err != nil {
			return nil, err
		}
		defer resp.Body.Close()
		return io.ReadAll(resp.Body)
	}
	child := map[string]func(context.Context) ([]byte, error){
		"derived":     func(ctx context.Context) ([]byte, error) { return post(ctx, "") },
		"made-up-key": func(ctx context.Context) ([]byte, error) { return post(ctx, rand.Text()) },
		"named-and-keyed": func(ctx context.Context) ([]byte, error) {
			return post(httpguard.NewContext(ctx, sdk.ChildName("pay")), rand.Text())
		},
		"named-with-own-key": func(ctx context.Context) ([]byte, error) {
			return post(httpguard.NewContext(ctx, sdk.ChildName("pay")), "invoice-1")
		},
		"grpc-own-key": func(ctx context.Context) ([]byte, error) {
			conn, err := grpc.NewClient(provider, append(rl.DialOptions(), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
			if err != nil {
				return nil, err
			}
			defer conn.Close()
			reply, err := shop.NewPaymentsClient(conn).Charge(metadata.AppendToOutgoingContext(ctx, "idempotency-key", "invoice-1"), &shop.ChargeRequest{})
			return []byte(reply.GetChargeId()), err
		},
		"own-id": func(ctx context.Context) ([]byte, error) {
			return post(httpguard.NewContext(ctx, sdk.OperationID("invoice-1")), "")
		},
		"function": func(ctx context.Context) ([]byte, error) {
			return rl.Do(ctx, "shop/ship", "invoice-1", nil, func(context.Context) ([]byte, error) {
				resp, err := http.Post(provider+"/ship", "", nil)
				if err != nil {
					return nil, err
				}
				defer resp.Body.Close()
				return io.ReadAll(resp.Body)
			})
		},
	}[naming]

	reply, err := rl.Do(ctx, "shop/order", "order-1", nil, func(ctx context.Context) ([]byte, error) {
		reply, err := child(ctx)
		if err == nil && end == "doubt" {
			err = errors.New("the commit failed")
		}
		return reply, err
	}, sdk.Scope(tenant))
	fmt.Println(sdk.OutcomeOf(err), string(reply))
	fmt.Fprintln(os.Stderr, err)
}
