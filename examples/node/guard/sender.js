// The send loop. It decides nothing: it asks the ledger, and does as it is told.
import { setTimeout as sleep } from 'node:timers/promises';
import grpc from '@grpc/grpc-js';
import { canonical, digests } from './fingerprint.js';
import { newToken, running } from './ledger.js';
import { duration, encode, invoke, method, millis, now } from './protos.js';
import { ID, OUTCOME, PERMIT, PUSHBACK, StatusError } from './wire.js';

/** How long a call that is out of time may take to seal its operation. */
const GRACE = 1000;
const MAX_WAIT = 30_000;

/**
 * Returns a function (id, request, scope, metadata) that makes the step's call. It
 * resolves to the original reply, or rejects with a StatusError that has an outcome.
 */
export async function sender(ledger, step, address, credentials) {
  const { agreement } = await ledger.call('Registry/GetStep', { step }, now() + 10_000);
  // One permit, one send.
  const client = new grpc.Client(address, credentials, { 'grpc.enable_retries': 0 });
  const rpc = method(agreement.grpc);

  return async (id, request, scope = '', own = new grpc.Metadata()) => {
    const parent = running.getStore();
    const message = rpc.request.decode(encode(rpc.request, request));
    // A receiver cannot sort a map that its schema lacks, so the request leaves sorted.
    const wire = canonical(rpc.request, message, { verbatim: true });
    const header = (name) => name === 'host' ? [address.toLowerCase()] : own.get(name);
    const subject = { key: { step, scope, id }, agreement, keyID: ledger.keys.primary, digests: (a) => digests(rpc, message, a, header) };
    if (parent) parent.children++;
    try {
      return await run(ledger, subject, rpc, own, (metadata, deadline) => invoke(client, rpc, wire, metadata, deadline));
    } catch (error) {
      if (parent && error.outcome === 'failed') parent.children--;
      throw Object.assign(error, { ofCall: true });
    }
  };
}

async function run(ledger, subject, rpc, own, send) {
  let deadline = now() + millis(subject.agreement.budget);
  let intent = 'INTENT_SEND';
  let round = 0;
  let ending;
  for (;;) {
    if (now() >= deadline) intent = 'INTENT_GIVE_UP';
    const limit = Math.max(deadline, now()) + GRACE;
    const answer = await ledger.ask('Ledger/RecordAttempt', { token: newToken(), intent, round, ending }, subject, limit);
    round = answer.round;
    ending = undefined;

    if (answer.decision === 'DECISION_SEND') {
      deadline = now() + millis(answer.remaining_budget);
      const metadata = own.clone();
      for (const name of [ID, subject.agreement.id_header || ID]) metadata.set(name, subject.key.id);
      metadata.set(PERMIT, answer.permit);
      const end = await send(metadata, now() + millis(answer.duration));
      const outcomes = end.trailers.get(OUTCOME);
      if (!end.error && outcomes.join() === 'completed') return end.reply;

      ending = { permit: answer.permit, ...statusOf(end) };
      if (!end.error && outcomes.length === 0) Object.assign(ending, { bare_success: true }, ledger.store(subject, rpc, end));
      if (subject.agreement.owner === 'OWNER_RECEIVER') intent = 'INTENT_WATCH';
    } else if (answer.decision === 'DECISION_WAIT') {
      const wait = duration(Math.min(millis(answer.duration), deadline - now(), MAX_WAIT));
      // If the wait fails, the next request says why.
      await ledger.call('Ledger/Status', { key: subject.key, known_version: answer.version, wait }, limit).catch(() => sleep(100));
    } else {
      return ledger.conclude(subject, rpc, answer);
    }
  }
}

/** What the ledger is told of an attempt that did not settle the call. */
function statusOf({ error, trailers }) {
  if (!error) return { status: 'OK' };
  const { code, reason, retryAfter } = StatusError.received(error);
  // This refuses somebody's resend. The reply to the send itself was lost.
  if (reason === 'USED_PERMIT' || reason === 'PASSIVE_RETRY') return { status: 'DISCONNECTED' };

  const pushback = Number(trailers.get(PUSHBACK)[0] ?? 0);
  return {
    status: grpc.status[code] ?? 'UNKNOWN',
    retry_after: duration(Math.max(retryAfter, pushback || 0)),
    no_retry: !(pushback >= 0) && reason !== 'IN_PROGRESS' && reason !== 'UNCERTAIN',
  };
}
