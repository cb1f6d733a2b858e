-- oldest schema: 1

-- A server of schema 1 or 2 writes only some of a row's terms. Later ones begin the terms
-- with the stamp '+', and set needs_stamp, or leave both NULL on an ordinary row. An older server's
-- insert takes the default, and its update drops the stamp. Either puts the row in this index.
ALTER TABLE retryledger_operations ADD COLUMN IF NOT EXISTS needs_stamp boolean DEFAULT true;

-- Every scoped or traced row now has terms. Each search reads all those that wait to enter the
-- index, and one commit moves them in, so the default of 4 MB would hold up both.
ALTER INDEX retryledger_operations_by_term SET (gin_pending_list_limit = 256);

CREATE INDEX CONCURRENTLY retryledger_operations_unindexed ON retryledger_operations (created_at, key)
    WHERE needs_stamp AND terms[1] IS DISTINCT FROM '+';
