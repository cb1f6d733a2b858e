package demo

import (
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"net"
	"os"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
)

// doomedCustomer is the one after whose first charge the process waits to be killed.
const doomedCustomer = "doomed"

// ServePayments is the payments service, as a process of its own. It serves
// twice, without the guard and with it, and prints the two addresses. It ends
// with ctx or with stdin, so that it cannot outlive the demo.
func ServePayments(ctx context.Context, ledger, journalFile string, stdin io.Reader, stdout io.Writer) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	go func() {
		_, _ = io.Copy(io.Discard, stdin) // however it ends, the demo is gone
		stop()
	}()
	rl, err := dial(ctx, ledger, "payments", fmt.Sprintf("payments-%d", os.Getpid()))
	if err != nil {
		return err
	}
	defer rl.Close()

	service := &payments{journal: journal(journalFile), stdout: stdout}
	for _, guard := range [][]grpc.UnaryServerInterceptor{nil, {rl.UnaryServerInterceptor()}} {
		listener, err := net.Listen("tcp", AnyPort)
		if err != nil {
			return err
		}
		network := &lossyNetwork{Listener: listener, journal: service.journal, conns: map[string]net.Conn{}, seen: map[string]bool{}}
		srv := grpc.NewServer(grpc.UnaryInterceptor(network.carry), grpc.ChainUnaryInterceptor(guard...))
		shopv1.RegisterPaymentsServer(srv, service)
		go srv.Serve(network) //nolint:errcheck // callers notice if it fails
		defer srv.Stop()
		fmt.Fprintln(stdout, listener.Addr())
	}
	<-ctx.Done()
	return nil
}

// payments charges whenever it is asked to. It knows nothing of retries.
type payments struct {
	shopv1.UnimplementedPaymentsServer
	journal journal
	stdout  io.Writer
}

func (p *payments) Charge(ctx context.Context, req *shopv1.ChargeRequest) (*shopv1.ChargeResponse, error) {
	charge := entry{Event: applied, ID: req.GetRequestId(), Amount: req.GetAmount(), ChargeID: "ch_" + rand.Text()[:8]}
	if err := p.journal.write(charge); err != nil {
		return nil, err
	}
	if req.GetCustomer() == doomedCustomer {
		entries, err := p.journal.read(charge.ID)
		if err != nil {
			return nil, err
		}
		if len(entries[applied]) == 1 {
			fmt.Fprintln(p.stdout, "charged")
			<-ctx.Done()
		}
	}
	return &shopv1.ChargeResponse{ChargeId: charge.ChargeID}, nil
}

// lossyNetwork loses the first reply to every third payment, by closing its
// connection once the work is done.
type lossyNetwork struct {
	net.Listener
	journal journal

	mu    sync.Mutex
	conns map[string]net.Conn
	seen  map[string]bool
}

func (n *lossyNetwork) Accept() (net.Conn, error) {
	conn, err := n.Listener.Accept()
	if err == nil {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.conns[conn.RemoteAddr().String()] = conn
	}
	return conn, err
}

func (n *lossyNetwork) carry(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	id := req.(*shopv1.ChargeRequest).GetRequestId()
	if err := n.journal.write(entry{Event: arrived, ID: id}); err != nil {
		return nil, err
	}
	reply, err := handler(ctx, req)

	n.mu.Lock()
	defer n.mu.Unlock()
	first := !n.seen[id]
	n.seen[id] = true
	if caller, ok := peer.FromContext(ctx); ok && first && len(n.seen)%3 == 0 {
		if err := n.journal.write(entry{Event: replyLost, ID: id}); err != nil {
			return nil, err
		}
		n.conns[caller.Addr.String()].Close()
	}
	return reply, err
}
