// Http is a service to put behind the proxy. It knows nothing of the ledger,
// and makes a new charge for every request that it gets.
package main

import (
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"sync/atomic"
	"time"
)

func main() {
	listen := flag.String("listen", "127.0.0.1:3000", "the address to serve on")
	flag.Parse()

	var charges atomic.Int64
	http.HandleFunc("POST /charges", func(w http.ResponseWriter, _ *http.Request) {
		n := charges.Add(1)
		log.Println("made charge", n)
		w.Header().Set("Content-Type", "application/json")
		fmt.Fprintf(w, "{\"charge\": %d}\n", n)
	})
	listener, err := net.Listen("tcp", *listen)
	if err != nil {
		log.Fatal(err)
	}
	log.Println("listening on", listener.Addr())
	log.Fatal((&http.Server{ReadHeaderTimeout: 10 * time.Second}).Serve(listener))
}
