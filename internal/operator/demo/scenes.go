package demo

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/grpc"

	shopv1 "github.com/retryledger/retryledger/examples/checkout/shop/v1"
	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
	"github.com/retryledger/retryledger/sdk"
)

const (
	orderCount = 90
	// tries is how often the shop's own retry loop makes a call.
	tries = 3
	// price is in cents.
	price = 4200
)

// stage is the orders service, which makes the calls of every scene.
type stage struct {
	*Demo
	orders   *sdk.Client
	payments *process
}

func (s stage) paymentsAt(addr string, opts ...grpc.DialOption) (shopv1.PaymentsClient, error) {
	conn, err := s.connect(addr, opts...)
	return shopv1.NewPaymentsClient(conn), err
}

func (s stage) loseReplies(ctx context.Context, r *Report) (err error) {
	r.LostReplies.Orders = orderCount
	if r.LostReplies.Unguarded, err = s.placeOrders(ctx, "unguarded", s.payments.plain); err != nil {
		return err
	}
	r.LostReplies.Guarded, err = s.placeOrders(ctx, "order", s.payments.guarded, s.orders.DialOptions()...)
	return err
}

// placeOrders is the same code with the guard and without: it retries on any error.
func (s stage) placeOrders(ctx context.Context, prefix, addr string, opts ...grpc.DialOption) (Tally, error) {
	client, err := s.paymentsAt(addr, opts...)
	if err != nil {
		return Tally{}, err
	}
	ids, replies := make([]string, orderCount), map[string]string{}
	for i := range ids {
		ids[i] = fmt.Sprintf("%s-%d", prefix, i+1)
		for range tries {
			reply, err := client.Charge(ctx, &shopv1.ChargeRequest{RequestId: ids[i], Amount: price})
			if err == nil {
				replies[ids[i]] = reply.GetChargeId()
				break
			}
		}
	}

	entries, err := s.journal.read(ids...)
	tally := Tally{RepliesLost: len(entries[replyLost]), Charges: len(entries[applied])}
	charges := map[string]int{}
	for _, charge := range entries[applied] {
		charges[charge.ID]++
		switch {
		case charges[charge.ID] == 2:
			tally.ChargedTwice++
		case charges[charge.ID] == 1 && replies[charge.ID] == charge.ChargeID:
			tally.OriginalReplies++
		}
	}
	return tally, err
}

func (s stage) retryPassively(ctx context.Context, r *Report) error {
	impatient, giveUp := context.WithCancel(ctx)
	defer giveUp()
	service, err := s.startReceipts(ctx, giveUp)
	if err != nil {
		return err
	}
	defer service.finish()
	conn, err := s.connect(service.addr, s.orders.DialOptions()...)
	if err != nil {
		return err
	}
	send := func(ctx context.Context) error {
		_, err := shopv1.NewReceiptsClient(conn).SendReceipt(ctx, &shopv1.SendReceiptRequest{Amount: price}, sdk.OperationID(receiptID))
		return err
	}
	err = send(impatient)
	for try := 1; try < tries && err != nil; try++ {
		err = send(ctx)
	}
	r.PassiveRetry.Answer = answer(err)
	service.finish()

	op, err := s.orders.Status(ctx, receiptStep, receiptID)
	if err != nil {
		return err
	}
	for _, finding := range op.Record.GetFindings() {
		if finding.GetKind() == pb.FindingKind_FINDING_KIND_PASSIVE_RETRY {
			r.PassiveRetry.Blamed = finding.GetLayer()
		}
	}
	entries, err := s.journal.read(receiptID)
	r.PassiveRetry.Arrivals, r.PassiveRetry.Receipts = len(entries[arrived]), len(entries[applied])
	return err
}

func (s stage) changePayload(ctx context.Context, r *Report) error {
	client, err := s.paymentsAt(s.payments.guarded, s.orders.DialOptions()...)
	if err != nil {
		return err
	}
	r.ChangedPayload.ID = "order-1"
	_, err = client.Charge(ctx, &shopv1.ChargeRequest{RequestId: r.ChangedPayload.ID, Amount: 10 * price})
	r.ChangedPayload.Answer = answer(err)

	entries, err := s.journal.read(r.ChangedPayload.ID)
	for _, charge := range entries[applied] {
		r.ChangedPayload.Charges++
		r.ChangedPayload.Cents += charge.Amount
	}
	return err
}

func (s stage) crash(ctx context.Context, r *Report) error {
	req := &shopv1.ChargeRequest{RequestId: fmt.Sprintf("order-%d", orderCount+1), Customer: doomedCustomer, Amount: price}
	client, err := s.paymentsAt(s.payments.guarded, s.orders.DialOptions()...)
	if err != nil {
		return err
	}
	killed := make(chan error, 1)
	go func() {
		_, err := s.payments.line()
		s.payments.kill()
		killed <- err
	}()
	_, err = client.Charge(ctx, req)
	answers := []string{sdk.OutcomeOf(err).String()}
	s.payments.kill() // in case the call never reached it
	if err := <-killed; err != nil {
		return err
	}

	successor, err := s.startPayments(ctx)
	if err != nil {
		return err
	}
	defer successor.kill()
	if client, err = s.paymentsAt(successor.guarded, s.orders.DialOptions()...); err != nil {
		return err
	}
	for range tries - 1 {
		_, err = client.Charge(ctx, req)
		answers = append(answers, sdk.OutcomeOf(err).String())
	}

	op, err := s.orders.Status(ctx, chargeStep, req.GetRequestId())
	if err != nil {
		return err
	}
	entries, err := s.journal.read(op.ID)
	r.Crash = Crash{
		Step: op.Step, ID: op.ID, State: enum.Name(op.Record.GetState()),
		Answer: strings.Join(slices.Compact(answers), ", then "), Charges: len(entries[applied]),
	}
	return err
}

// answer is the guard's reason for refusing a call, or else the call's outcome.
func answer(err error) string {
	if reason := sdk.Reason(err); reason != pb.Reason_REASON_UNSPECIFIED {
		return enum.Name(reason)
	}
	return sdk.OutcomeOf(err).String()
}
