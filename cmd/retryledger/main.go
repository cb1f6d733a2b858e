// Command retryledger runs the server and is the operator's tool for it.
package main

import (
	"os"

	"github.com/retryledger/retryledger/internal/operator/cli"
)

func main() {
	os.Exit(cli.Main())
}
