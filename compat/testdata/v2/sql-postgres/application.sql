SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA recorded_ledger;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE recorded_ledger.retryledger_outbox (
    serial bigint NOT NULL,
    destination text NOT NULL,
    scope text NOT NULL,
    id text NOT NULL,
    payload bytea NOT NULL,
    written_at timestamp with time zone DEFAULT now() NOT NULL,
    tries integer DEFAULT 0 NOT NULL,
    due_at timestamp with time zone DEFAULT now(),
    last_error text DEFAULT ''::text NOT NULL,
    ordering_key text,
    origin jsonb,
    progress jsonb
);
ALTER TABLE recorded_ledger.retryledger_outbox ALTER COLUMN serial ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME recorded_ledger.retryledger_outbox_serial_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE recorded_ledger.retryledger_receipts (
    operation bytea NOT NULL,
    attempt bigint NOT NULL,
    marker boolean NOT NULL,
    step text,
    scope text,
    id text,
    result bytea,
    written_at timestamp with time zone DEFAULT now() NOT NULL
);
COPY recorded_ledger.retryledger_outbox (serial, destination, scope, id, payload, written_at, tries, due_at, last_error, ordering_key, origin, progress) FROM stdin;
6	mail		parked	\\x00ff	2026-12-31 04:06:16.648323+00	1	\N	no such address	\N	\N	{}
3	/shop.v1.Payments/Charge		cancelled	\\x0a0963616e63656c6c656412045a6fc3ab18e820	2026-12-31 04:06:16.641971+00	1	2026-12-31 04:10:35.062907+00	the outcome function failed: not now	\N	\N	{"ended": 1, "final": {"reason": 16, "status": "CAkSTnJldHJ5bGVkZ2VyOiBzaG9wL2NoYXJnZSAiY2FuY2VsbGVkIjogbm90IGFwcGxpZWQ6IHRoZSBvcGVyYXRpb24gd2FzIGNhbmNlbGxlZBpECih0eXBlLmdvb2dsZWFwaXMuY29tL2dvb2dsZS5ycGMuRXJyb3JJbmZvEhgKCUNBTkNFTExFRBILcmV0cnlsZWRnZXI=", "outcome": 3}}
2	/shop.v1.Payments/Charge		declined	\\x0a086465636c696e656412045a6fc3ab18e820	2026-12-31 04:06:16.640396+00	1	2026-12-31 04:09:07.162422+00	the outcome function failed: not now	\N	\N	{"ended": 1, "final": {"reply": "EhEIAxINY2FyZCBkZWNsaW5lZA==", "status": "CAMSDWNhcmQgZGVjbGluZWQ=", "outcome": 2}}
1	/shop.v1.Payments/Charge		completed	\\x0a09636f6d706c6574656412045a6fc3ab18e820	2026-12-31 04:06:16.635748+00	1	2026-12-31 04:11:00.356511+00	the outcome function failed: not now	\N	\N	{"ended": 1, "final": {"reply": "CjwKKnR5cGUuZ29vZ2xlYXBpcy5jb20vc2hvcC52MS5DaGFyZ2VSZXNwb25zZRIOCgxjaF9jb21wbGV0ZWQ=", "outcome": 1}, "doubts": ["shop/charge"]}
4	/shop.v1.Payments/Charge		superseded	\\x0a0a7375706572736564656412045a6fc3ab18e820	2026-12-31 04:06:16.644266+00	1	2026-12-31 04:09:18.432042+00	retryledger: shop/charge "superseded": not applied: retries stopped after attempt 1: the attempts are spent (last status UNAVAILABLE: card declined)	\N	\N	{"ended": 1, "waits": 1, "successors": [{"id": "superseded", "step": "shop/charge", "scope": "", "successor": "successor-15667e82acb2da79dd1f2f53b5f05696"}]}
5	/shop.v1.Payments/Charge		doubted	\\x0a07646f756274656412045a6fc3ab18e820	2026-12-31 04:06:16.646735+00	1	2026-12-31 04:06:16.860773+00	retryledger: shop/charge "doubted": uncertain: the work may have applied, so it was not tried again (last status INTERNAL: card declined)	\N	\N	{"ended": 1, "waits": 1, "doubts": ["shop/charge"], "uncertain": true}
7	/shop.v1.Payments/Charge	tenant-1	untried	\\x0a07756e747269656412045a6fc3ab18e820	2026-12-31 04:06:16.882614+00	0	2026-12-31 04:06:16.882614+00		customer-1	{"trace": {"traceparent": "00-cdcdcdcdcdcdcdcdcdcdcdcdcdcdcdcd-0100000000000000-00"}, "references": [{"name": "invoice", "value": "8472"}]}	\N
\.
COPY recorded_ledger.retryledger_receipts (operation, attempt, marker, step, scope, id, result, written_at) FROM stdin;
\\xffffffffffffff02487c3e6dfaa7804f38e40d7e0e8ea672	1	f	shop/charge		receipt	\\x0a10f831a4cee48988acc3b2043c40a9248b120c08b8a9d7d90610c0c69efd011a02100122260a0276311a20cee3b9b8a1e1b466943ae4c912ac228bc6ee78be83b2a65c4b9088210a650df6	2026-12-31 04:06:16.564292+00
\\xf831a4cee48988acc3b2043c40a9248b	1	f	shop/charge		receipt	\\x1a3c0a3a0a2a747970652e676f6f676c65617069732e636f6d2f73686f702e76312e436861726765526573706f6e7365120c0a0a63685f72656365697074	2026-12-31 04:06:16.564292+00
\\xffffffffffffff01487c3e6dfaa7804f38e40d7e0e8ea672	1	f	shop/charge		receipt	\\x1a3c0a3a0a2a747970652e676f6f676c65617069732e636f6d2f73686f702e76312e436861726765526573706f6e7365120c0a0a63685f72656365697074	2026-12-31 04:06:16.564292+00
\\xd9b459bf6ed9771e7b89236663be2bcc	1	f	shop/charge		partial	\N	2026-12-31 04:06:16.605395+00
\\xffffffffffffff02d7495d1aae81feba7bc9783612165e43	1	f	shop/charge		partial	\\x0a10d9b459bf6ed9771e7b89236663be2bcc120c08b8a9d7d90610a8d0f099021a02100122260a0276311a20ec59b38b3de8714df244c14c09568c9b41ff641b54d1446100465ee5bc2657d62801	2026-12-31 04:06:16.605395+00
\\xffffffffffffff02eb30d4b2b9be8a342d51f9cd04535eb4	1	f	shop/charge		completed	\\x0a105d0cc8ce0081aebb44f8dd9a6be2299c120c08b8a9d7d90610e0cfa6de021a02100122260a0276311a20866ef1de7ca8611c31a36cb9c5de6ac1502b0e9842e2daacfe2e2bc435a4b222	2026-12-31 04:06:16.75423+00
\\x5d0cc8ce0081aebb44f8dd9a6be2299c	1	f	shop/charge		completed	\\x1a3e0a3c0a2a747970652e676f6f676c65617069732e636f6d2f73686f702e76312e436861726765526573706f6e7365120e0a0c63685f636f6d706c65746564	2026-12-31 04:06:16.75423+00
\\xffffffffffffff01eb30d4b2b9be8a342d51f9cd04535eb4	1	f	shop/charge		completed	\\x1a3e0a3c0a2a747970652e676f6f676c65617069732e636f6d2f73686f702e76312e436861726765526573706f6e7365120e0a0c63685f636f6d706c65746564	2026-12-31 04:06:16.75423+00
\\xb91d9a4eb128515187d2cfed5a1aa0f1	1	t	\N	\N	\N	\N	2026-12-31 04:06:16.955123+00
\.
SELECT pg_catalog.setval('recorded_ledger.retryledger_outbox_serial_seq', 7, true);
ALTER TABLE ONLY recorded_ledger.retryledger_outbox
    ADD CONSTRAINT retryledger_outbox_pkey PRIMARY KEY (serial);
ALTER TABLE ONLY recorded_ledger.retryledger_receipts
    ADD CONSTRAINT retryledger_receipts_pkey PRIMARY KEY (operation, attempt);
CREATE INDEX retryledger_outbox_due ON recorded_ledger.retryledger_outbox USING btree (destination, due_at);
CREATE INDEX retryledger_outbox_ordered ON recorded_ledger.retryledger_outbox USING btree (ordering_key, serial) WHERE (ordering_key IS NOT NULL);
CREATE INDEX retryledger_receipts_by_age ON recorded_ledger.retryledger_receipts USING btree (step, written_at) WHERE (operation > '\xffffffffffffff02'::bytea);
CREATE INDEX retryledger_receipts_claims_by_id ON recorded_ledger.retryledger_receipts USING btree (id, scope) WHERE ((NOT marker) AND (operation < '\xffffffffffffff01'::bytea));
CREATE UNIQUE INDEX retryledger_receipts_one_effect ON recorded_ledger.retryledger_receipts USING btree (operation) WHERE (NOT marker);
CREATE INDEX retryledger_receipts_replies_by_age ON recorded_ledger.retryledger_receipts USING btree (step, written_at) WHERE ((operation > '\xffffffffffffff01'::bytea) AND (operation < '\xffffffffffffff02'::bytea));
