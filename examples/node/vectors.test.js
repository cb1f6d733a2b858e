// Checks this guard against docs/protocol-vectors.json.
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { test } from 'node:test';
import protobuf from 'protobufjs';
import { canonical, digests, sum } from './guard/fingerprint.js';
import { KeyRing } from './guard/keyring.js';
import { encode, load, root } from './guard/protos.js';

const docs = new URL('../../docs/', import.meta.url);
load(docs, 'protocol-vectors.proto');
const vectors = JSON.parse(readFileSync(new URL('protocol-vectors.json', docs)));
const ring = new KeyRing(vectors.key_ring);
const bytes = (text) => Buffer.from(text, 'hex');
const hex = (data) => data?.toString('hex');

function check(section, verify) {
  assert.ok(vectors[section].length > 0, section);
  vectors[section].forEach((v, i) => test(`${section}: ${v.about ?? i}`, () => verify(v)));
}

check('sums', (v) => assert.equal(hex(sum(...v.parts)), v.digest));

check('grpc', ({ ignore = [], match = [], ...v }) => {
  const request = root.lookupType(v.type);
  const message = request.decode(bytes(v.wire));
  const got = digests({ path: v.method, request }, message, { ignore_fields: ignore, match_headers: match }, (name) => v.headers[name]);
  assert.equal(hex(canonical(request, message, { ignore })), v.canonical);
  assert.equal(hex(canonical(request, message, { ignore, verbatim: true })), v.verbatim ?? v.canonical);
  for (const name of ['digest', 'canonical_digest', 'whole_digest']) assert.equal(hex(got[name]), v[name], name);
});

// This guard reads no HTTP body, so it starts from the vector's canonical form.
check('http', ({ match = [], ...v }) => {
  const headers = match.toSorted().flatMap((name) => (v.headers[name] ?? []).flatMap((value) => [name, value]));
  assert.equal(hex(sum('http', v.method, v.target, v.body, ...headers)), v.digest);
  if (v.form) assert.equal(hex(sum('canonical http', v.method, v.target, sum(...v.media), sum(...v.form), ...headers)), v.canonical_digest);
});

check('derived_keys', ({ operation: { step, scope, id }, key }) =>
  assert.equal(hex(sum('external', step, scope, id).subarray(0, 16)), key));

check('scopes', ({ operation: { step, scope }, header, scope_digest }) => {
  assert.equal(hex(sum('scope', step, scope).subarray(0, 16)), header);
  assert.equal(hex(sum(header).subarray(0, 16)), scope_digest);
});

check('child_ids', ({ parent, step, name, id }) =>
  assert.equal(`child-${hex(sum('child', parent.step, parent.scope, parent.id, step, name).subarray(0, 16))}`, id));

check('keyed_fingerprints', (v) =>
  assert.equal(hex(ring.fingerprint(v.key_id, v.operation, { digest: bytes(v.digest) }).digest), v.keyed));

check('results', (v) => {
  const reply = ring.open(v.operation, { ...v, data: bytes(v.data) });
  assert.equal(hex(encode(root.lookupType('retryledger.v1.Reply'), reply)), v.reply);
});

check('permits', (v) => {
  const reader = protobuf.Reader.create(Buffer.from(v.permit.replace(/^rl1\./, ''), 'base64url'));
  const [revision, , , step, scope, id] = ['uint32', 'uint32', 'bytes', 'string', 'string', 'string'].map((kind) => reader[kind]());
  assert.deepEqual({ revision, operation: { step, scope, id } }, { revision: v.revision, operation: v.operation });
});
