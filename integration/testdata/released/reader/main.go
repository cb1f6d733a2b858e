// Command reader prints, as the service orders, an operation's outcome and the state in its step's first settlement.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/retryledger/retryledger/sdk"
)

func main() {
	ctx, ledger, step, id := context.Background(), os.Args[1], os.Args[2], os.Args[3]
	rl, err := sdk.Dial(ctx, ledger, sdk.AsService("orders"))
	if err != nil {
		log.Fatal(err)
	}
	defer rl.Close()
	op, err := rl.Status(ctx, step, id)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(op.Outcome())
	for settlement, err := range rl.Settlements(ctx, step, 0) {
		if err != nil {
			log.Fatal(err)
		}
		fmt.Println(settlement.GetState())
		break
	}
}
