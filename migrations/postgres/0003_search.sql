-- oldest schema: 1

-- A server of schema 1 or 2 writes only some of a row's terms. Later ones begin the terms
-- with the stamp '+', and set needs_stamp, or leave both NULL on an ordinary row. An older server's
-- insert takes the default, and its update drops the stamp. Either puts the row in this index.
ALTER TABLE retryledger_operations ADD COLUMN IF NOT EXISTS needs_stamp boolean DEFAULT true;

CREATE INDEX CONCURRENTLY retryledger_operations_unindexed ON retryledger_operations (created_at, key)
    WHERE needs_stamp AND terms[1] IS DISTINCT FROM '+';
