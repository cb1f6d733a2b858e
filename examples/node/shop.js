// What both programs share: the shop's protos, and the flags that reach the ledger.
import { readFileSync } from 'node:fs';
import { parseArgs } from 'node:util';
import { KeyRing } from './guard/keyring.js';
import { Ledger } from './guard/ledger.js';
import { load } from './guard/protos.js';

load(new URL('../checkout/proto/', import.meta.url), 'shop/v1/shop.proto');

export const STEP = 'checkout/charge';

/** Reads --server, --keys and the program's own flags, which are given with their defaults. */
export function start(service, defaults) {
  const all = { server: process.env.RETRYLEDGER_SERVER ?? '127.0.0.1:7411', keys: '', ...defaults };
  const options = Object.fromEntries(Object.entries(all).map(([name, value]) => [name, { type: 'string', default: value }]));
  const { values: flags } = parseArgs({ options });
  const keys = new KeyRing(flags.keys ? readFileSync(flags.keys, 'utf8') : undefined);
  return { flags, ledger: new Ledger(flags.server, service, { keys, token: process.env.RETRYLEDGER_TOKEN }) };
}
