// One service's connection to the ledger, and the reading of its answers.
import { AsyncLocalStorage } from 'node:async_hooks';
import { randomBytes } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import grpc from '@grpc/grpc-js';
import protojson from 'protobufjs/ext/protojson.js';
import { KeyRing } from './keyring.js';
import { encode, invoke, method, millis, now, typeURL } from './protos.js';
import { Refusal, StatusError } from './wire.js';

const MAX_RESULT = 1 << 20;
const CALL_TIMEOUT = 5000;
/** The later fields of an agreement that this guard implements. The ledger refuses it a step that sets any other. */
const UNDERSTOOD = ['id_header', 'match_headers'];

export const newToken = () => randomBytes(16);

/** Inside a guarded handler, holds the count of its guarded calls that have not ended failed. */
export const running = new AsyncLocalStorage();

export class Ledger {
  #client;
  #token;

  constructor(address, service, { keys = new KeyRing(), token, credentials = grpc.credentials.createInsecure() } = {}) {
    this.#client = new grpc.Client(address, credentials, { 'grpc.initial_reconnect_backoff_ms': 100, 'grpc.max_reconnect_backoff_ms': 1000 });
    this.#token = token;
    Object.assign(this, { service, keys });
  }

  close() {
    this.#client.close();
  }

  /**
   * Repeats a request such as "Ledger/Claim" until it is answered or the
   * deadline passes. That is safe because every write carries its token.
   * Enums in the response are names.
   */
  async call(name, request, deadline) {
    const rpc = method(`/retryledger.v1.${name}`);
    const metadata = new grpc.Metadata();
    if (this.#token) metadata.set('authorization', `Bearer ${this.#token}`);
    for (let pause = 20; ; pause = Math.min(2 * pause, 1000)) {
      const limit = Math.min(deadline, now() + millis(request.wait) + CALL_TIMEOUT);
      const { reply, error } = await invoke(this.#client, rpc, encode(rpc.request, { ...request, service: this.service }), metadata, limit);
      if (!error) return rpc.response.toObject(reply, { enums: String, longs: String, defaults: true });

      const { code, reason, retryAfter, message } = StatusError.received(error);
      const transient = code === grpc.status.UNAVAILABLE || code === grpc.status.DEADLINE_EXCEEDED || reason === 'OVERLOADED';
      const delay = retryAfter + pause * (0.5 + Math.random() / 2);
      if (!transient || now() + delay >= deadline) throw new Refusal(reason ?? 'LEDGER_UNAVAILABLE', message);
      await sleep(delay);
    }
  }

  /**
   * Makes a RecordAttempt or a Claim, and again after each STALE. subject holds
   * the operation's key, agreement and keyID, and the request's digests().
   */
  async ask(name, request, subject, deadline) {
    for (let tries = 0; tries < 3; tries++) {
      const { key, agreement, keyID } = subject;
      // Revision 0 is always stale, so the ledger never looks at this digest.
      const fingerprint = agreement
        ? this.keys.fingerprint(keyID, key, subject.digests(supported(agreement)))
        : { scheme: 'v1', key_id: keyID, digest: Buffer.of(0) };
      const response = await this.call(name, { ...request, key, revision: agreement?.revision, fingerprint, understands: UNDERSTOOD }, deadline);
      subject.key = response.key ?? key;
      if (response.answer.decision !== 'DECISION_STALE') return response.answer;
      subject.agreement = response.answer.agreement;
      subject.keyID = response.answer.key_id ?? keyID;
    }
    throw new Refusal('LEDGER_UNAVAILABLE', 'the agreement kept changing');
  }

  /** The fields of a Complete or an Ending that store a reply or an error. */
  store({ key, agreement }, rpc, { reply, error }) {
    if (!agreement.store_result) return {};
    const result = this.keys.seal(key, error
      ? { status: error.encode() }
      : { message: { type_url: typeURL(rpc.response), value: encode(rpc.response, reply) } });
    return result.data.length > MAX_RESULT ? { result_too_large: true } : { result };
  }

  /** Returns the reply in a STORED answer, and throws whatever any other last answer means. */
  conclude({ key }, rpc, answer) {
    if (answer.decision !== 'DECISION_STORED') throw refusalOf(key, answer);
    const outcome = answer.state === 'STATE_COMPLETED' ? 'completed' : 'failed';
    let error;
    try {
      if (answer.body !== 'BODY_STORED') throw new Error(answer.body);
      const stored = this.keys.open(key, answer.result);
      if (outcome === 'completed' && stored.kind === 'message') return rpc.response.decode(stored.message.value);
      if (outcome === 'completed' && stored.kind === 'json') return protojson.fromJsonString(rpc.response, stored.json);
      if (stored.kind !== 'status') throw new Error('not a gRPC reply');
      error = Object.assign(StatusError.decode(stored.status), { outcome });
    } catch (cause) {
      error = new Refusal(cause.reason ?? 'NO_RESULT', `${key.id} is ${outcome}, but its result cannot be read (${answer.body})`, { outcome });
    }
    throw error;
  }
}

function supported(agreement) {
  if (agreement.mode !== 'MODE_ENFORCE' || agreement.external || agreement.fingerprint_scheme !== 'v1') {
    throw new Refusal('BAD_REQUEST', `${agreement.step}: this guard takes no observed or external step, and only fingerprint scheme v1`);
  }
  return agreement;
}

function refusalOf(key, { decision, reason, state, duration }) {
  const word = reason.replace('REASON_', '');
  return new Refusal(word, `${key.id}: ${word}`, {
    outcome: state === 'STATE_NOT_APPLIED' ? 'not_applied' : 'uncertain',
    retryAfter: decision === 'DECISION_IN_PROGRESS' ? Math.min(millis(duration), 1000) : millis(duration),
  });
}
