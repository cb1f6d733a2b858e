// The receiver: takes each payment once, and prints a line for each that it takes.
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { promisify } from 'node:util';
import grpc from '@grpc/grpc-js';
import { receiver } from './guard/receiver.js';
import { StatusError } from './guard/wire.js';
import { STEP, start } from './shop.js';

const { flags, ledger } = start('payments', { listen: '127.0.0.1:7420' });

// Some customers' names stand for what can go wrong.
async function charge({ customer, amount }, { key, attempt, signal }) {
  if (customer === 'declined') throw new StatusError(grpc.status.FAILED_PRECONDITION, `card declined (${randomUUID()})`);
  if (customer === 'busy' && attempt === 1) throw new StatusError(grpc.status.UNAVAILABLE, 'try again', { outcome: 'not_applied' });
  if (customer === 'stuck') {
    await once(signal, 'abort');
    throw new StatusError(grpc.status.DEADLINE_EXCEEDED, 'the lease ended');
  }

  const charge_id = `ch_${randomUUID()}`;
  console.log(`charged ${amount} for ${key.id} as ${charge_id}`);
  if (customer === 'broken') throw new StatusError(grpc.status.INTERNAL, 'the database went away');
  return { charge_id };
}

const server = new grpc.Server();
await receiver(ledger, STEP, server, charge);
const port = await promisify(server.bindAsync).call(server, flags.listen, grpc.ServerCredentials.createInsecure());
console.log(`listening on ${flags.listen.replace(/\d+$/, port)}`);
