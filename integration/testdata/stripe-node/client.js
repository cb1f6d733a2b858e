// Creates a payment intent for each amount with Stripe's Node library, its own retries on,
// and prints what the library's caller sees.
import Stripe from 'stripe';

const [base, amounts, key] = process.argv.slice(2);
const { hostname, port } = new URL(base);
if (hostname !== '127.0.0.1') throw new Error(`${base} is not on 127.0.0.1`);

const stripe = new Stripe('sk_test_local', { host: hostname, port, protocol: 'http', maxNetworkRetries: 2, telemetry: false });
for (const amount of amounts.split(',')) {
  try {
    const intent = await stripe.paymentIntents.create({ amount: Number(amount), currency: 'eur' }, key ? { idempotencyKey: key } : undefined);
    console.log(JSON.stringify({ id: intent.id, status: intent.lastResponse.statusCode }));
  } catch (error) {
    console.log(JSON.stringify({ error: error.message, status: error.statusCode, kind: error.type }));
  }
}
// The library never reads a reply that it retries, and that connection would keep the process alive.
process.stdout.write('', () => process.exit());
