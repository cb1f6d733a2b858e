// The sender: asks for one payment, and prints its outcome as JSON.
import grpc from '@grpc/grpc-js';
import { sender } from './guard/sender.js';
import { STEP, start } from './shop.js';

const { flags, ledger } = start('orders', { payments: '127.0.0.1:7420', id: '', customer: 'customer-1', amount: '4200' });

const charge = await sender(ledger, STEP, flags.payments, grpc.credentials.createInsecure());
try {
  const { charge_id } = await charge(flags.id, { customer: flags.customer, amount: flags.amount, client_time: Date.now() });
  console.log(JSON.stringify({ outcome: 'completed', charge_id }));
} catch (error) {
  const { outcome = 'uncertain', reason, code, message } = error;
  console.log(JSON.stringify({ outcome, reason, status: grpc.status[code], message }));
} finally {
  ledger.close();
}
