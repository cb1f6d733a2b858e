// Command sender makes one guarded POST as the service orders, and prints the outcome and any error.
package main

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"os"
	"strings"

	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

func main() {
	ctx, ledger, url, id := context.Background(), os.Args[1], os.Args[2], os.Args[3]
	rl, err := sdk.Dial(ctx, ledger, sdk.AsService("orders"))
	if err != nil {
		log.Fatal(err)
	}
	defer rl.Close()
	req, err := http.NewRequestWithContext(httpguard.NewContext(ctx, sdk.OperationID(id)), http.MethodPost, url, strings.NewReader("amount=100"))
	if err != nil {
		log.Fatal(err)
	}
	resp, err := (&http.Client{Transport: httpguard.Transport(rl, nil)}).Do(req)
	fmt.Println(httpguard.OutcomeOf(resp, err))
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		return
	}
	resp.Body.Close()
}
