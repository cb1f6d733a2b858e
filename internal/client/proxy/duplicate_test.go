package proxy

import (
	"context"
	"net/http"
	"sync"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func TestClientThatHungUpIsCaughtUnderANewID(t *testing.T) {
	t.Parallel()
	for step, change := range map[string]func(*Config){"top-up": func(*Config) {}, "payout": outgoing} {
		t.Run(step, func(t *testing.T) {
			t.Parallel()
			running, left := make(chan struct{}, 3), make(chan struct{})
			r := newRig(t, func(http.ResponseWriter, *http.Request) {
				running <- struct{}{}
				select {
				case <-left:
				case <-t.Context().Done():
				}
			}, change)
			forwarder, noticed := r.proxy.forwarder, sync.OnceFunc(func() { close(left) })
			r.proxy.forwarder = http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
				context.AfterFunc(req.Context(), noticed)
				forwarder.ServeHTTP(w, req)
			})
			send := func(body string) call {
				return r.send("POST /"+step+"s", []string{"Account: acme", "Content-Type: application/json"}, body)
			}
			first := send(`{"id":"first","amount":1}`)
			<-running
			first.conn.Close()
			r.reaches("shop/"+step, "first", pb.State_STATE_COMPLETED)

			send(`{"amount": 1, "id": "second"}`).gets(http.StatusPreconditionFailed, "uncertain", `"reason":"DUPLICATE"`, `"duplicate_of":"first"`)
			r.saw(1)
			send(`{"id":"first","amount":1}`).gets(http.StatusOK, "completed")
			send(`{"id":"third","amount":1}`).gets(http.StatusOK, "completed")
			r.saw(2)
		})
	}
}
