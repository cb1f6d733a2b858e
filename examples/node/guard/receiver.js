// The claim loop: claim, run under a lease, report, and only then reply.
import { hostname } from 'node:os';
import { setTimeout as sleep } from 'node:timers/promises';
import grpc from '@grpc/grpc-js';
import { digests, sum } from './fingerprint.js';
import { newToken, running } from './ledger.js';
import { duration, encode, method, millis, now } from './protos.js';
import { ID, OUTCOME, PERMIT, PUSHBACK, REPLAYED, SCOPE, Refusal, StatusError } from './wire.js';

const CLAIM_WAIT = 5000;
const REJECTIONS = ['INVALID_ARGUMENT', 'FAILED_PRECONDITION', 'NOT_FOUND', 'ALREADY_EXISTS', 'OUT_OF_RANGE'];

/**
 * Serves the step's method with handler(request, { key, attempt, signal }),
 * which returns a reply or throws a StatusError. The signal is aborted when
 * the lease is lost, and never because the caller left.
 */
export async function receiver(ledger, step, server, handler) {
  const { agreement } = await ledger.call('Registry/GetStep', { step }, now() + 10_000);
  const rpc = method(agreement.grpc);

  async function serve(call, respond) {
    const trailers = new grpc.Metadata();
    try {
      const reply = await receive(ledger, agreement, rpc, call, handler, trailers);
      trailers.set(OUTCOME, 'completed');
      respond(null, reply, trailers);
    } catch (thrown) {
      const error = asStatus(thrown);
      trailers.set(OUTCOME, error.outcome ?? 'uncertain');
      if (error instanceof Refusal && error.code === grpc.status.FAILED_PRECONDITION) trailers.set(PUSHBACK, '-1');
      respond(error.toSend(trailers));
    }
  }
  server.register(rpc.path, serve, (reply) => encode(rpc.response, reply), (bytes) => rpc.request.decode(bytes), 'unary');
}

async function receive(ledger, { step, revision, id_header }, rpc, call, handler, trailers) {
  const { metadata, request } = call;
  const [permits, scopes] = [metadata.get(PERMIT), metadata.get(SCOPE)];
  const idHeader = permits.length === 0 && id_header || ID;
  const ids = metadata.get(idHeader);
  if (ids.length !== 1 || permits.length > 1) throw new Refusal('BAD_ID', `send one ${idHeader}, and at most one ${PERMIT}`);
  const header = (name) => name === 'host' ? [call.getHost().toLowerCase()] : metadata.get(name);
  const scope_digest = permits.length === 0 && scopes.length > 0 ? sum(...scopes).subarray(0, 16) : undefined;
  const subject = {
    // A permit names its own step and scope. The first answer brings them, with the agreement.
    key: permits[0] ? { id: ids[0] } : { step, scope: '', id: ids[0] },
    keyID: ledger.keys.primary,
    digests(agreement) {
      // Other replicas would read the new header, and take this request for another operation.
      if (!permits[0] && agreement.revision > revision && agreement.id_header !== id_header) {
        throw new Refusal('BAD_REQUEST', `the id_header of ${step} has changed: restart its receiver`);
      }
      return { ...digests(rpc, request, agreement, header), scope_digest };
    },
  };
  const token = newToken();
  const sent = now();
  let answer = await claim(ledger, subject, token, permits[0], sent);

  if (answer.decision === 'DECISION_GRANTED') {
    const { key, agreement } = subject;
    if (agreement.grpc !== rpc.path) {
      // Running it would record this method's reply as the outcome of other work.
      release(ledger, key, token).catch(() => {});
      throw new Refusal('NO_PERMIT', 'the permit is not for this method');
    }
    const lease = keepLease(ledger, key, token, sent + millis(answer.duration));
    const end = { children: 0 };
    try {
      end.reply = rpc.response.fromObject(await running.run(end, handler, request, { key, attempt: answer.attempt, signal: lease.signal }));
    } catch (thrown) {
      end.error = asStatus(thrown);
    }
    lease.stop();

    const outcome = classify(agreement, end);
    const settles = outcome === 'completed' || outcome === 'failed';
    const report = {
      key,
      claim_token: token,
      outcome: `OUTCOME_${outcome.toUpperCase()}`,
      explicit: declared(end.error) !== undefined,
      status: grpc.status[end.error?.code ?? grpc.status.OK],
      retry_after: duration(end.error?.retryAfter),
      ...(settles && ledger.store(subject, rpc, end)),
    };
    ({ answer } = await ledger.call('Ledger/Complete', report, now() + millis(agreement.run_timeout)).catch(() => ({})));

    const recorded = answer?.decision === 'DECISION_RECORDED';
    if (recorded && !end.error) return end.reply;
    if (answer?.decision !== 'DECISION_STORED') {
      if (settles && !recorded) throw new Refusal('UNCERTAIN', 'the work ran, but the ledger has not accepted its outcome');
      const { code, message, details } = end.error;
      throw new StatusError(code, message, { details, outcome: recorded ? outcome : 'uncertain' });
    }
  }
  if (answer.decision === 'DECISION_STORED') trailers.set(REPLAYED, 'true');
  return ledger.conclude(subject, rpc, answer);
}

async function claim(ledger, subject, token, permit, sent) {
  try {
    const answer = await ledger.ask('Ledger/Claim', { token, permit, instance: hostname() }, subject, sent + CLAIM_WAIT);
    if (answer.decision !== 'DECISION_GRANTED' || now() < sent + millis(answer.duration)) return answer;
    throw new Refusal('LEDGER_UNAVAILABLE', 'the ledger answered too late');
  } catch (error) {
    if (error.code !== grpc.status.UNAVAILABLE) throw error;
    // If this fails too, the operation ends uncertain, which is safe.
    if (subject.agreement) release(ledger, subject.key, token).catch(() => {});
    throw Object.assign(error, { outcome: 'not_applied' });
  }
}

/** Releases a claim that may have been granted, though nothing will run under it. */
async function release(ledger, key, token) {
  const report = () => ledger.call('Ledger/Complete', { key, claim_token: token, outcome: 'OUTCOME_NOT_APPLIED' }, now() + 60_000);
  // The first may overtake the Claim.
  if ((await report()).answer.decision === 'DECISION_REFUSED') await sleep(1000).then(report);
}

/** Renews a lease that ends at end, until stop is called. The ledger ends it at run_timeout. */
function keepLease(ledger, key, token, end) {
  const [lost, stopped] = [new AbortController(), new AbortController()];
  async function renew() {
    while (now() < end) {
      await sleep(Math.max((end - now()) / 3, 10), undefined, { signal: stopped.signal });
      const sent = now();
      const { answer } = await ledger.call('Ledger/Renew', { key, claim_token: token, token: newToken() }, end);
      if (answer.decision !== 'DECISION_GRANTED') return;
      end = Math.max(end, sent + millis(answer.duration));
    }
  }
  renew().catch(() => {}).then(() => stopped.signal.aborted || lost.abort(new Error('the lease is lost')));
  return { signal: lost.signal, stop: () => stopped.abort() };
}

/** Says what the handler's return means, by the first rule that fits. */
function classify(agreement, { error, children }) {
  if (!error) return 'completed';
  if (declared(error)) return declared(error);
  if (children > 0) return 'uncertain';
  const status = grpc.status[error.code];
  if (agreement.not_applied_on?.names.includes(status)) return 'not_applied';
  return REJECTIONS.includes(status) && !error.reason ? 'failed' : 'uncertain';
}

/** The handler's own word. The error of a call that it made speaks of that call alone. */
const declared = (error) => error?.ofCall ? undefined : error?.outcome;

function asStatus(thrown) {
  if (thrown instanceof StatusError) return thrown;
  console.error(thrown);
  return new StatusError(grpc.status.UNKNOWN, 'the handler failed');
}
