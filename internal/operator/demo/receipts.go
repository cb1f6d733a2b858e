package demo

import (
	"context"
	"net"
	"sync"

	"google.golang.org/grpc"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
)

const receiptID = "receipt-1"

// receipts is a service that is slow for as long as its scene needs.
type receipts struct {
	shopv1.UnimplementedReceiptsServer
	journal journal
	addr    string
	// started is called as the work begins, which then waits for proceed to be closed.
	started func()
	proceed chan struct{}
	// finish lets the work end, waits for that, and stops the service.
	finish func()
}

func (d *Demo) startReceipts(ctx context.Context, started func()) (*receipts, error) {
	rl, err := dial(ctx, d.addr(), "receipts", "receipts-1")
	if err != nil {
		return nil, err
	}
	d.onClose(rl.Close)
	listener, err := net.Listen("tcp", AnyPort)
	if err != nil {
		return nil, err
	}
	r := &receipts{journal: d.journal, addr: listener.Addr().String(), started: started, proceed: make(chan struct{})}
	srv := grpc.NewServer(grpc.WaitForHandlers(true), grpc.ChainUnaryInterceptor(r.noteArrival, rl.UnaryServerInterceptor()))
	shopv1.RegisterReceiptsServer(srv, r)
	go srv.Serve(listener) //nolint:errcheck // callers notice if it fails
	r.finish = sync.OnceFunc(func() {
		close(r.proceed)
		srv.Stop()
	})
	return r, nil
}

func (r *receipts) noteArrival(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if err := r.journal.write(entry{Event: arrived, ID: receiptID}); err != nil {
		return nil, err
	}
	return handler(ctx, req)
}

func (r *receipts) SendReceipt(context.Context, *shopv1.SendReceiptRequest) (*shopv1.SendReceiptResponse, error) {
	r.started()
	<-r.proceed
	return &shopv1.SendReceiptResponse{}, r.journal.write(entry{Event: applied, ID: receiptID})
}
