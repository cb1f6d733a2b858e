// Webhook receives signed events. With -ledger it runs the guard itself.
// Without, it knows nothing of the ledger, and belongs behind the proxy.
package main

import (
	"bytes"
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"flag"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/retryledger/retryledger/sdk"
	"github.com/retryledger/retryledger/sdk/httpguard"
)

var (
	ledgerAddr = flag.String("ledger", "", "the ledger's address, unless the proxy guards this service")
	listenAddr = flag.String("listen", "127.0.0.1:3000", "the address to serve on")
)

func main() {
	flag.Parse()
	secret := os.Getenv("WEBHOOK_SECRET")
	if secret == "" {
		log.Fatal("WEBHOOK_SECRET is missing: set it to the secret that events are signed with")
	}
	log.Fatal(run([]byte(secret)))
}

func run(secret []byte) error {
	routes := http.NewServeMux()
	for _, route := range []string{"POST /builds", "POST /payments", "POST /pings"} {
		routes.HandleFunc(route, handle)
	}
	var handler http.Handler = routes
	if *ledgerAddr != "" {
		rl, err := sdk.Dial(context.Background(), *ledgerAddr, sdk.AsService("hooks"))
		if err != nil {
			return err
		}
		defer rl.Close()
		handler = httpguard.Middleware(rl)(handler)
	}
	listener, err := net.Listen("tcp", *listenAddr)
	if err != nil {
		return err
	}
	log.Println("listening on", listener.Addr())
	// The signature is checked first, so that a forged delivery never reaches this process's guard.
	return (&http.Server{Handler: signed(secret, handler), ReadTimeout: 10 * time.Second}).Serve(listener)
}

// handle does the work anew for every request that it gets.
func handle(w http.ResponseWriter, r *http.Request) {
	log.Println("handled", r.Pattern)
	w.WriteHeader(http.StatusNoContent)
}

// signed turns away a delivery unless its Webhook-Signature is the HMAC of its
// Webhook-Id, a line break, and its body.
func signed(secret []byte, next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, 1<<20))
		mac := hmac.New(sha256.New, secret)
		mac.Write([]byte(r.Header.Get("Webhook-Id") + "\n"))
		mac.Write(body)
		if err != nil || !hmac.Equal([]byte(r.Header.Get("Webhook-Signature")), hex.AppendEncode(nil, mac.Sum(nil))) {
			// Behind the proxy, a 401 releases the event's ID. A 400 would be stored as its outcome.
			http.Error(w, "the signature does not match", http.StatusUnauthorized)
			return
		}
		r.Body = io.NopCloser(bytes.NewReader(body))
		next.ServeHTTP(w, r)
	})
}
