-- oldest schema: 1

-- Names are bytea because text rejects NUL and depends on the database's encoding.
-- A row is inserted small and more than doubles by its end. The room left on its
-- page lets a claim be a heap-only update, which touches no index.
CREATE TABLE retryledger_operations (
    key        uuid PRIMARY KEY,
    version    bigint NOT NULL,
    scope      bigint NOT NULL,
    created_at timestamptz NOT NULL,
    due_at     timestamptz,
    inspect_at timestamptz,
    findings   integer NOT NULL,
    -- No index may name state, or claims stop being heap-only. The next two
    -- columns stand in for it, and a claim changes neither.
    state      integer NOT NULL,
    rare_state integer,          -- state, if failed, not applied or uncertain
    in_flight  boolean NOT NULL, -- pending or processing
    step       bytea NOT NULL,
    terms      text[] COLLATE "C",
    record     bytea NOT NULL,
    result     bytea
) WITH (
    fillfactor = 40,
    autovacuum_vacuum_scale_factor = 0.05
);

-- Every row enters these two.
CREATE INDEX retryledger_operations_by_time ON retryledger_operations (created_at, key, step);
CREATE INDEX retryledger_operations_by_due ON retryledger_operations (in_flight, due_at);

-- An ordinary row without a scope enters none of these.
CREATE INDEX retryledger_operations_by_scope ON retryledger_operations (scope, created_at, key)
    WHERE scope <> 0;
CREATE INDEX retryledger_operations_by_state ON retryledger_operations (rare_state, created_at, key)
    WHERE rare_state IS NOT NULL;
CREATE INDEX retryledger_operations_by_finding ON retryledger_operations (created_at, key)
    WHERE findings <> 0;
CREATE INDEX retryledger_operations_by_inspection ON retryledger_operations (step, created_at, key)
    WHERE inspect_at IS NOT NULL;
CREATE INDEX retryledger_operations_by_term ON retryledger_operations USING gin (terms)
    WHERE terms IS NOT NULL;

-- The last position of each step's feed. It outlives the settlements, so that no
-- position is used twice.
CREATE TABLE retryledger_feeds (
    step     bytea PRIMARY KEY,
    position bigint NOT NULL
);

CREATE TABLE retryledger_settlements (
    step     bytea NOT NULL,
    position bigint NOT NULL,
    key      uuid NOT NULL,
    replaces bigint NOT NULL, -- the row's version before it settled, or 0
    data     bytea NOT NULL,
    PRIMARY KEY (step, position)
);
CREATE INDEX retryledger_settlements_by_key ON retryledger_settlements (key);

CREATE TABLE retryledger_journals (
    journal  bytea NOT NULL,
    position bigint NOT NULL CHECK (position > 0),
    data     bytea NOT NULL,
    PRIMARY KEY (journal, position)
);
