-- oldest schema: 1

-- Times are microseconds since 1970.
CREATE TABLE retryledger_operations (
    key        BLOB NOT NULL PRIMARY KEY,
    version    INTEGER NOT NULL,
    scope      INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    due_at     INTEGER,
    inspect_at INTEGER,
    findings   INTEGER NOT NULL,
    state      INTEGER NOT NULL,
    rare_state INTEGER,          -- state, if failed, not applied or uncertain
    in_flight  INTEGER NOT NULL, -- pending or processing
    step       BLOB NOT NULL,
    terms      TEXT,             -- a JSON array of integers
    record     BLOB NOT NULL,
    result     BLOB
) STRICT;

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

-- SQLite cannot index the members of an array, so triggers keep this table.
CREATE TABLE retryledger_terms (
    term INTEGER NOT NULL,
    key  BLOB NOT NULL,
    PRIMARY KEY (term, key)
) STRICT, WITHOUT ROWID;

CREATE TRIGGER retryledger_terms_insert AFTER INSERT ON retryledger_operations
WHEN new.terms IS NOT NULL BEGIN
    INSERT INTO retryledger_terms SELECT DISTINCT value, new.key FROM json_each(new.terms);
END;

CREATE TRIGGER retryledger_terms_update AFTER UPDATE OF terms ON retryledger_operations
WHEN new.terms IS NOT old.terms BEGIN
    DELETE FROM retryledger_terms WHERE key = old.key AND term IN (SELECT value FROM json_each(old.terms));
    INSERT INTO retryledger_terms SELECT DISTINCT value, new.key FROM json_each(new.terms);
END;

-- The last position of each step's feed. It outlives the settlements, so that no
-- position is used twice.
CREATE TABLE retryledger_feeds (
    step     BLOB NOT NULL PRIMARY KEY,
    position INTEGER NOT NULL
) STRICT;

CREATE TABLE retryledger_settlements (
    step     BLOB NOT NULL,
    position INTEGER NOT NULL,
    key      BLOB NOT NULL,
    data     BLOB NOT NULL,
    PRIMARY KEY (step, position)
) STRICT;
CREATE INDEX retryledger_settlements_by_key ON retryledger_settlements (key);

CREATE TRIGGER retryledger_operations_delete AFTER DELETE ON retryledger_operations BEGIN
    DELETE FROM retryledger_terms WHERE key = old.key AND term IN (SELECT value FROM json_each(old.terms));
    DELETE FROM retryledger_settlements WHERE key = old.key;
END;

CREATE TABLE retryledger_journals (
    journal  BLOB NOT NULL,
    position INTEGER NOT NULL CHECK (position > 0),
    data     BLOB NOT NULL,
    PRIMARY KEY (journal, position)
) STRICT;
