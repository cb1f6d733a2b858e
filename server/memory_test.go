package server

import (
	"bufio"
	"fmt"
	"net"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/rpcerr"
	"github.com/retryledger/retryledger/internal/server/memory"
)

// fillMemory takes all that a priority may, until release.
func (n *node) fillMemory(p memory.Priority) (release func()) {
	hold, release := n.s.api.Memory.HoldOf(n.t.Context())
	for bytes := 1 << 20; bytes > 0; {
		if hold.Take(bytes, p) != nil {
			bytes /= 2
		}
	}
	return release
}

func TestFullMemoryRefusesWaitsFirstAndReportsLast(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	small, large := n.claimed("small"), n.claimed("large")

	// A margin, as the replies above may still hold memory.
	n.fillMemory(memory.Optional + 1)
	refused(t, errOf(n.waitLater(small.GetKey(), 1)()), pb.Reason_REASON_OVERLOADED)
	n.claimed("beside the waits")

	release := n.fillMemory(memory.Ordinary + 1)
	_, err := n.Claim(t.Context(), claimRequest("refused"))
	refused(t, err, pb.Reason_REASON_OVERLOADED)
	equal(t, "says when to retry", rpcerr.From(err).RetryAfter > 0, true)
	equal(t, "the refused claim's record", n.stored(keyOf(hook, "refused")), nil)
	n.complete(success(small, "receipt"))

	report := success(large, largeResult+largeResult+largeResult)
	refused(t, errOf(n.Complete(t.Context(), report)), pb.Reason_REASON_OVERLOADED)
	release()
	n.complete(report)
}

func TestIdleWebConnectionsMakeRoomForAHealthCheck(t *testing.T) {
	t.Parallel()
	n := start(t, sqliteFile(t))
	for range maxWebConnections + 10 {
		conn := must(net.Dial("tcp", n.web))(t)
		defer conn.Close()
		must(fmt.Fprint(conn, "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"))(t)
		equal(t, "status", must(bufio.NewReader(conn).ReadString('\n'))(t), "HTTP/1.1 200 OK\r\n")
	}
}
