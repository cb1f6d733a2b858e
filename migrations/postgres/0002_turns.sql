-- oldest schema: 1

-- A server of schema 1 leaves urgency as it is. That can only change the order of turns.
ALTER TABLE retryledger_operations ADD COLUMN IF NOT EXISTS urgency integer NOT NULL DEFAULT 0;

-- Room that is kept free on a page is never used for new rows, not even after a vacuum.
-- A tenth holds one claim's version of a row. Where more claim at once, the others move.
ALTER TABLE retryledger_operations SET (fillfactor = 90);

-- The test of urgency always holds. It keeps queries that name none on by_inspection, which has their order.
CREATE INDEX CONCURRENTLY retryledger_operations_by_turn ON retryledger_operations (step, urgency, inspect_at, key)
    WHERE inspect_at IS NOT NULL AND urgency >= 0;
