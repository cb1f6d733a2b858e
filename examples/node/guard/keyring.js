// Turns digests and replies into what the ledger stores, with keys or without.
import { createCipheriv, createDecipheriv, createHmac, randomBytes } from 'node:crypto';
import { sum } from './fingerprint.js';
import { encode, root } from './protos.js';
import { Refusal } from './wire.js';

const Reply = root.lookupType('retryledger.v1.Reply');
const SEALED = 'aes256gcm-v1';
const NONCE = 12;
const TAG = 16;

const hmac = (key, ...parts) => createHmac('sha256', key).update(Buffer.concat(parts)).digest();

export class KeyRing {
  #secrets = new Map();

  /** Reads lines of the form NAME=BASE64. With no text, nothing is keyed or encrypted. */
  constructor(text) {
    for (const [i, line] of (text ?? '').split(/\r\n?|\n/).map((l) => l.replace(/#.*/, '').trim()).entries()) {
      if (line === '') continue;
      const [, name, secret] = /^([\w.-]{1,64})\s*=\s*["']?([A-Za-z0-9+/]{43}=)["']?$/.exec(line) ?? [];
      if (!name || this.#secrets.has(name)) throw new Error(`key ring, line ${i + 1}: want a new name, "=" and 32 bytes in base64`);
      this.#secrets.set(name, Buffer.from(secret, 'base64'));
    }
    if (text !== undefined && this.#secrets.size === 0) throw new Error('the key ring has no keys');
    this.primary = this.#secrets.keys().next().value ?? '';
  }

  #derive(keyID, purpose, { step, scope, id }) {
    if (!this.#secrets.has(keyID)) throw new Refusal('MISSING_KEY', `the key ring lacks the key "${keyID}"`);
    return hmac(this.#secrets.get(keyID), sum(purpose, step, scope, id), Buffer.of(1));
  }

  fingerprint(keyID, operation, { digest, canonical_digest, whole_digest, scope_digest }) {
    const sign = (d) => d && keyID ? hmac(this.#derive(keyID, 'fingerprint', operation), d) : d;
    return { scheme: 'v1', key_id: keyID, digest: sign(digest), canonical_digest: sign(canonical_digest), whole_digest: sign(whole_digest), scope_digest };
  }

  /** Makes the Result for a Reply. */
  seal(operation, reply) {
    const data = encode(Reply, reply);
    if (!this.primary) return { data };
    const nonce = randomBytes(NONCE);
    const cipher = createCipheriv('aes-256-gcm', this.#derive(this.primary, 'result', operation), nonce);
    return { scheme: SEALED, key_id: this.primary, data: Buffer.concat([nonce, cipher.update(data), cipher.final(), cipher.getAuthTag()]) };
  }

  /** Reads the Reply in a Result. */
  open(operation, { scheme, key_id, data }) {
    if (!scheme) return Reply.decode(data);
    if (scheme !== SEALED) throw new Error(`the result has the unknown scheme "${scheme}"`);
    const key = this.#derive(key_id, 'result', operation);
    const cipher = createDecipheriv('aes-256-gcm', key, data.subarray(0, NONCE), { authTagLength: TAG }).setAuthTag(data.subarray(-TAG));
    return Reply.decode(Buffer.concat([cipher.update(data.subarray(NONCE, -TAG)), cipher.final()]));
  }
}
