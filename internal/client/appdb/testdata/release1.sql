-- The tables of sdk/pgtx and sdk/pgtx/outbox, in the application's own database.

-- A row is either the receipt of a claim that committed, or the marker that
-- keeps a claim from ever committing. The primary key lets only one be written.
CREATE TABLE IF NOT EXISTS retryledger_receipts (
    -- A hash of the step, scope and ID, and of when the ledger first saw them:
    -- an ID that is used again after its record was purged is a new operation.
    operation  bytea       NOT NULL,
    attempt    bigint      NOT NULL,
    marker     boolean     NOT NULL,
    -- The rest is NULL in a marker.
    step       text,
    scope      text,
    id         text,
    -- A retryledger.v1.Result, or NULL if the step stores none.
    result     bytea,
    written_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (operation, attempt)
);

-- Of two live claims on a repeatable step, only one can commit.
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
