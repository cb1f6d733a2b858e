-- The receipts and the outbox, in the application's own PostgreSQL database.

-- The start of `operation` says what a row is.
--
--   ffffffffffffff02  A receipt: the operation has committed. It is named by step,
--                     scope and ID alone, so it is found whatever the ledger forgot.
--   ffffffffffffff01  The reply of that receipt.
--   anything lower    A claim's row, named by the ledger's record. It says that the
--                     claim committed or, as a marker, keeps it from ever doing so.
--                     The primary key lets only one of the two be written.
CREATE TABLE IF NOT EXISTS retryledger_receipts (
    operation  bytea       NOT NULL,
    attempt    bigint      NOT NULL,
    marker     boolean     NOT NULL,
    -- The rest is NULL in a marker.
    step       text,
    scope      text,
    id         text,
    -- A retryledger.v1.Receipt in a receipt. Otherwise a retryledger.v1.Result, or NULL.
    result     bytea,
    written_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (operation, attempt)
);

-- Of two live claims, only one can commit.
CREATE UNIQUE INDEX IF NOT EXISTS retryledger_receipts_one_effect
    ON retryledger_receipts (operation) WHERE NOT marker;

CREATE TABLE IF NOT EXISTS retryledger_outbox (
    serial      bigint      GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    destination text        NOT NULL,
    scope       text        NOT NULL,
    id          text        NOT NULL,
    payload     bytea       NOT NULL,
    written_at  timestamptz NOT NULL DEFAULT now(),
    tries       integer     NOT NULL DEFAULT 0,
    -- When a relay may next take the message. NULL while it is parked.
    due_at      timestamptz DEFAULT now(),
    last_error  text        NOT NULL DEFAULT ''
);

CREATE INDEX IF NOT EXISTS retryledger_outbox_due
    ON retryledger_outbox (destination, due_at);

-- The outbox's later columns.

ALTER TABLE retryledger_outbox
    -- A message waits until every earlier one with its key is gone.
    ADD COLUMN IF NOT EXISTS ordering_key text,
    -- The references and the trace context that it was written with.
    ADD COLUMN IF NOT EXISTS origin       jsonb,
    -- What its deliveries have found so far.
    ADD COLUMN IF NOT EXISTS progress     jsonb;

CREATE INDEX IF NOT EXISTS retryledger_outbox_ordered
    ON retryledger_outbox (ordering_key, serial) WHERE ordering_key IS NOT NULL;

-- The indexes below are only for speed.

CREATE INDEX IF NOT EXISTS retryledger_receipts_by_age
    ON retryledger_receipts (step, written_at) WHERE operation > '\xffffffffffffff02';

CREATE INDEX IF NOT EXISTS retryledger_receipts_replies_by_age
    ON retryledger_receipts (step, written_at) WHERE operation > '\xffffffffffffff01' AND operation < '\xffffffffffffff02';

CREATE INDEX IF NOT EXISTS retryledger_receipts_claims_by_id
    ON retryledger_receipts (id, scope) WHERE NOT marker AND operation < '\xffffffffffffff01';
