// Party is one sender or receiver of a fault run: `party send|receive CONFIG`,
// where CONFIG is a workload.Config in JSON. It stops gracefully on SIGTERM.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/retryledger/retryledger/integration/faultrun/internal/workload"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	parts := map[string]func(context.Context, workload.Config) error{"send": workload.Send, "receive": workload.Receive}
	if len(args) != 2 || parts[args[0]] == nil {
		return errors.New("usage: party send|receive CONFIG")
	}
	var config workload.Config
	if err := json.Unmarshal([]byte(args[1]), &config); err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	return parts[args[0]](ctx, config)
}
