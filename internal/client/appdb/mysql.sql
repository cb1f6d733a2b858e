-- The receipts and the outbox, in the application's own MySQL or MariaDB database.
--
-- Text is stored as bytes, so that no collation takes two names for one. Times are in UTC.

-- postgres.sql describes the kinds of row.
CREATE TABLE IF NOT EXISTS retryledger_receipts (
    operation  VARBINARY(64) NOT NULL,
    attempt    BIGINT        NOT NULL,
    marker     BOOLEAN       NOT NULL,
    -- The next five are NULL in a marker.
    kind       VARBINARY(7) GENERATED ALWAYS AS (CASE
        WHEN marker THEN NULL
        WHEN operation > x'ffffffffffffff02' THEN 'receipt'
        WHEN operation > x'ffffffffffffff01' THEN 'reply'
        ELSE 'claim' END) STORED,
    step       VARBINARY(255),
    scope      VARBINARY(255),
    id         VARBINARY(255),
    result     LONGBLOB,
    written_at DATETIME(6)   NOT NULL,
    PRIMARY KEY (operation, attempt),
    -- Of two live claims, only one can commit. Markers do not conflict, as their kind is NULL.
    UNIQUE KEY one_effect (operation, kind),
    KEY by_age (step, kind, written_at)
) ENGINE = InnoDB;

CREATE TABLE IF NOT EXISTS retryledger_outbox (
    serial       BIGINT         NOT NULL AUTO_INCREMENT PRIMARY KEY,
    destination  VARBINARY(255) NOT NULL,
    scope        VARBINARY(255) NOT NULL,
    id           VARBINARY(255) NOT NULL,
    payload      LONGBLOB       NOT NULL,
    written_at   DATETIME(6)    NOT NULL,
    tries        INT            NOT NULL DEFAULT 0,
    -- When a relay may next take the message. NULL while it is parked.
    due_at       DATETIME(6),
    last_error   VARBINARY(1024) NOT NULL DEFAULT '',
    -- A message waits until every earlier one with its key is gone.
    ordering_key VARBINARY(255),
    -- As JSON: the references and the trace context that it was written with, and what its deliveries have found.
    origin       LONGBLOB,
    progress     LONGBLOB,
    KEY due (destination, due_at),
    KEY ordered (ordering_key, serial)
) ENGINE = InnoDB;

-- A transaction locks an ordering key by the row for its hash. Rows stay, as those who wait for one deadlock if it vanishes.
CREATE TABLE IF NOT EXISTS retryledger_outbox_locks (
    slot INT NOT NULL PRIMARY KEY
) ENGINE = InnoDB;
