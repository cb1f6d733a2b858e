-- oldest schema: 1

-- A server of schema 1 or 2 writes only some of a row's terms. Later ones begin the terms
-- with a space as a stamp, and set needs_stamp, or leave both NULL on an ordinary row. An older server's
-- insert takes the default, and its update drops the stamp. Either puts the row in this index.
ALTER TABLE retryledger_operations ADD COLUMN needs_stamp INTEGER DEFAULT 1;

CREATE INDEX retryledger_operations_unindexed ON retryledger_operations (created_at, key)
    WHERE needs_stamp = 1 AND substr(terms, 1, 1) IS NOT ' ';
