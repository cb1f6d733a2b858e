// What passes between sender and receiver: metadata and errors.
import grpc from '@grpc/grpc-js';
import { duration, encode, millis, root, typeURL } from './protos.js';

export const ID = 'idempotency-key';
export const PERMIT = 'retryledger-permit';
export const SCOPE = 'retryledger-scope';
export const OUTCOME = 'retryledger-outcome';
export const REPLAYED = 'idempotent-replayed';
export const PUSHBACK = 'grpc-retry-pushback-ms';
const DETAILS = 'grpc-status-details-bin';
const DOMAIN = 'retryledger';

const [Status, ErrorInfo, RetryInfo] = ['Status', 'ErrorInfo', 'RetryInfo'].map((name) => root.lookupType(`google.rpc.${name}`));

/**
 * A gRPC error with an outcome: completed, failed, not_applied or uncertain.
 * A handler throws one, and gives the outcome only if it knows better than the code says.
 */
export class StatusError extends Error {
  constructor(code, message, { outcome, details = [] } = {}) {
    super(message);
    Object.assign(this, { code, outcome, details });
  }

  /** Reads a serialized google.rpc.Status. */
  static decode(bytes) {
    const { code, message, details } = Status.decode(bytes);
    return new StatusError(code || grpc.status.UNKNOWN, message, { details });
  }

  /** Reads the error of a grpc-js call. */
  static received({ code, details: message, metadata }) {
    const [bytes] = metadata.get(DETAILS);
    try {
      return new StatusError(code, message, { details: bytes && Status.decode(bytes).details });
    } catch {
      return new StatusError(code, message);
    }
  }

  encode() {
    return encode(Status, { code: this.code, message: this.message, details: this.details });
  }

  /** The error as a grpc-js handler returns it. */
  toSend(trailers) {
    if (this.details.length > 0) trailers.set(DETAILS, this.encode());
    return { code: this.code, details: this.message, metadata: trailers };
  }

  /** Why a guard or the ledger said no. It is undefined for anybody else's error. */
  get reason() {
    return this.#unpack(ErrorInfo).find((info) => info.domain === DOMAIN)?.reason;
  }

  get retryAfter() {
    return millis(this.#unpack(RetryInfo)[0]?.retry_delay);
  }

  #unpack(type) {
    return this.details.filter((any) => any.type_url === typeURL(type)).map((any) => type.decode(any.value));
  }
}

const { ABORTED, FAILED_PRECONDITION, INVALID_ARGUMENT, UNAVAILABLE } = grpc.status;
const CODES = {
  BAD_ID: INVALID_ARGUMENT,
  BAD_REQUEST: INVALID_ARGUMENT,
  TOO_LARGE: INVALID_ARGUMENT,
  IN_PROGRESS: ABORTED,
  LEDGER_UNAVAILABLE: UNAVAILABLE,
  OVERLOADED: UNAVAILABLE,
  NEWER_RECORD: UNAVAILABLE,
};

/** The guard's own no. */
export class Refusal extends StatusError {
  constructor(reason, message, { outcome = 'uncertain', retryAfter = 0 } = {}) {
    const pack = (type, value) => ({ type_url: typeURL(type), value: encode(type, value) });
    const details = [pack(ErrorInfo, { reason, domain: DOMAIN })];
    if (retryAfter > 0) details.push(pack(RetryInfo, { retry_delay: duration(retryAfter) }));
    super(CODES[reason] ?? FAILED_PRECONDITION, `retryledger: ${message}`, { outcome, details });
  }
}
