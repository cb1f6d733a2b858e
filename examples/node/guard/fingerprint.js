// The hashes of scheme v1.
import { createHash } from 'node:crypto';
import protobuf from 'protobufjs';
import { root } from './protos.js';

const { Reader, Writer, types, util } = protobuf;
const MAX_ANY_DEPTH = 8;
const NAN = { float: Buffer.from('0000c07f', 'hex'), double: Buffer.from('000000000000f87f', 'hex') };
const NOTHING = Buffer.alloc(0);

/** SHA-256 of strings or buffers, each behind its length. */
export function sum(...parts) {
  const hash = createHash('sha256');
  for (const part of parts) {
    const length = Buffer.alloc(4);
    length.writeUInt32BE(Buffer.byteLength(part));
    hash.update(length).update(part);
  }
  return hash.digest();
}

/** The digests of a decoded gRPC request under an agreement. header(name) gives the values of its metadata. */
export function digests({ path, request }, message, { ignore_fields: ignore, match_headers: names }, header) {
  const headers = names.toSorted().flatMap((name) => header(name).flatMap((value) => [name, value]));
  const hash = (options) => sum('grpc', path, canonical(request, message, options), ...headers);
  const [digest, verbatim] = [hash({ ignore }), hash({ ignore, verbatim: true })];
  return {
    digest,
    canonical_digest: verbatim.equals(digest) ? undefined : verbatim,
    whole_digest: ignore.length > 0 ? hash() : undefined,
  };
}

/**
 * The wire format of a decoded message, with nothing left to a library's choice.
 * With verbatim, each NaN and Any stays as it is.
 */
export function canonical(type, message, { ignore = [], verbatim = false, anyDepth = 0 } = {}) {
  if (type.fullName === '.google.protobuf.Any' && !verbatim) message = repack(message, anyDepth);
  const known = type.fieldsArray
    .filter(({ name }) => Object.hasOwn(message, name) && message[name] != null && !ignore.includes(name))
    .map((field) => {
      const below = ignore.filter((path) => path.startsWith(`${field.name}.`)).map((path) => path.slice(field.name.length + 1));
      return { number: field.id, bytes: fieldBytes(field, message[field.name], { ignore: below, verbatim, anyDepth }) };
    });
  const unknown = (message.$unknowns ?? []).map((bytes) => ({ number: Reader.create(bytes).uint32() >>> 3, bytes }));
  return Buffer.concat([...known, ...unknown].sort((a, b) => a.number - b.number).map((f) => f.bytes));
}

function repack(any, depth) {
  if (depth >= MAX_ANY_DEPTH) return any;
  try {
    const type = root.lookupType(`.${any.type_url.split('/').pop()}`);
    return { type_url: any.type_url, value: canonical(type, type.decode(any.value), { anyDepth: depth + 1 }), $unknowns: any.$unknowns };
  } catch {
    return any; // Its type is unknown, or its bytes are not of that type.
  }
}

function fieldBytes(field, value, options) {
  const nested = field.resolvedType instanceof protobuf.Type;
  const kind = field.resolvedType instanceof protobuf.Enum ? 'int32' : field.type;
  const bytesOf = (v) => Number.isNaN(v) && !options.verbatim ? NAN[kind] : scalar(kind, v);
  const one = (number, v) => {
    if (!nested) return Buffer.concat([tag(number, types.basic[kind]), bytesOf(v)]);
    const inner = canonical(field.resolvedType, v, options);
    return field.delimited ? Buffer.concat([tag(number, 3), inner, tag(number, 4)]) : withLength(number, inner);
  };

  if (field.map) {
    const { keyType } = field;
    const entries = Object.entries(value).map(([key, v]) => [mapKey(keyType, key), v]).sort(([a], [b]) => compareKeys(a, b));
    return Buffer.concat(entries.map(([key, v]) =>
      withLength(field.id, Buffer.concat([tag(1, types.mapKey[keyType]), scalar(keyType, key), one(2, v)]))));
  }
  if (field.repeated) {
    const packed = field.packed && kind in types.packed && value.length > 0;
    return packed
      ? withLength(field.id, Buffer.concat(value.map(bytesOf)))
      : Buffer.concat(value.map((v) => one(field.id, v)));
  }
  // Every scalar's default, and nothing else, is written as zeros.
  const unset = !nested && !field.hasPresence && scalar(kind, value).every((byte) => byte === 0);
  return unset ? NOTHING : one(field.id, value);
}

/** Turns a property name back into the key that it stands for. */
function mapKey(kind, name) {
  if (kind === 'string') return name;
  if (kind === 'bool') return Number(util.boolFromKey(name));
  return kind in types.long ? util.longFromKey(name, kind === 'uint64' || kind === 'fixed64') : Number(name);
}

function compareKeys(a, b) {
  // JavaScript's own order is that of UTF-16.
  if (typeof a === 'string') return Buffer.compare(Buffer.from(a), Buffer.from(b));
  return Number(BigInt(a.toString()) - BigInt(b.toString()));
}

const scalar = (kind, value) => Writer.create()[kind](value).finish();
const tag = (number, wireType) => scalar('uint32', number * 8 + wireType);
const withLength = (number, bytes) => Buffer.concat([tag(number, 2), scalar('bytes', bytes)]);
