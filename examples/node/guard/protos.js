// Loads the protos at run time, and converts their few special values.
import { fileURLToPath } from 'node:url';
import protobuf from 'protobufjs';

// A fingerprint covers the fields that this build does not know.
protobuf.Reader.discardUnknown = false;

export const root = new protobuf.Root();

/** Loads files that import each other relative to folder, a file: URL. */
export function load(folder, ...files) {
  root.resolvePath = (_, file) => fileURLToPath(new URL(file, folder));
  // Agreements name fields as the protos do.
  root.loadSync(files, { keepCase: true }).resolveAll();
}

load(new URL('../../../proto/', import.meta.url),
  'retryledger/v1/ledger.proto', 'retryledger/v1/registry.proto', 'retryledger/v1/reply.proto');

// The parts of google/rpc/status.proto and error_details.proto that the protocol uses.
protobuf.parse(`
  syntax = "proto3";
  package google.rpc;
  message Status { int32 code = 1; string message = 2; repeated google.protobuf.Any details = 3; }
  message ErrorInfo { string reason = 1; string domain = 2; }
  message RetryInfo { google.protobuf.Duration retry_delay = 1; }
`, root, { keepCase: true });
root.resolveAll();

export const encode = (type, value) => Buffer.from(type.encode(type.fromObject(value)).finish());
export const typeURL = (type) => `type.googleapis.com/${type.fullName.slice(1)}`;

/** Describes a unary method, such as "/shop.v1.Payments/Charge". */
export function method(path) {
  const [, service, name] = path.split('/');
  const { resolvedRequestType: request, resolvedResponseType: response } = root.lookupService(service).methods[name];
  return { path, request, response };
}

/** The clock of every deadline. Unlike Date.now, it is never set back. */
export const now = () => performance.now();

/** Sends an encoded request once, and resolves to { reply, error, trailers } however the call ends. */
export function invoke(client, { path, response }, wire, metadata, deadline) {
  return new Promise((resolve) => {
    const end = {};
    const options = { deadline: Date.now() + Math.ceil(deadline - now()) };
    client
      .makeUnaryRequest(path, (bytes) => bytes, (bytes) => response.decode(bytes), wire, metadata, options,
        (error, reply) => Object.assign(end, { error, reply }))
      .on('status', (status) => resolve({ ...end, trailers: status.metadata }));
  });
}

export const millis = (d) => Number(d?.seconds ?? 0) * 1000 + (d?.nanos ?? 0) / 1e6;
export const duration = (ms) => ms > 0 ? { seconds: Math.floor(ms / 1000), nanos: Math.floor((ms % 1000) * 1e6) } : undefined;
