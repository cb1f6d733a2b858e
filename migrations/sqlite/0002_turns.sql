-- oldest schema: 1

-- A server of schema 1 leaves urgency as it is. That can only change the order of turns.
ALTER TABLE retryledger_operations ADD COLUMN urgency INTEGER NOT NULL DEFAULT 0;

CREATE INDEX retryledger_operations_by_turn ON retryledger_operations (step, urgency, inspect_at, key)
    WHERE inspect_at IS NOT NULL;
