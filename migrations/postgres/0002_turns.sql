-- oldest schema: 1

-- A server of schema 1 leaves urgency as it is. That can only change the order of turns.
ALTER TABLE retryledger_operations ADD COLUMN IF NOT EXISTS urgency integer NOT NULL DEFAULT 0;

-- The test of urgency always holds. It keeps queries that name none on by_inspection, which has their order.
CREATE INDEX IF NOT EXISTS retryledger_operations_by_turn ON retryledger_operations (step, urgency, inspect_at, key)
    WHERE inspect_at IS NOT NULL AND urgency >= 0;
