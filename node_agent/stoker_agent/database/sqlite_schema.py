"""The lead's SQLite files."""

LEDGER_FILE = "lead.db"
LEDGER_VERSION = 1
LEDGER_SCHEMA = """
    CREATE TABLE operations (id INTEGER PRIMARY KEY, ended INTEGER NOT NULL, operation TEXT NOT NULL, plan TEXT);
    CREATE TABLE settings (id INTEGER PRIMARY KEY, settings TEXT NOT NULL);
"""

USAGE_FILE = "usage.db"
SIMULATED_USAGE_FILE = "simulated-usage.db"  # so that nothing made up enters a real bill
USAGE_VERSION = 1
# A row has the prices of its time, so that a new price leaves earlier bills as they were.
USAGE_SCHEMA = """
    CREATE TABLE uses (
        span_s INTEGER, start INTEGER, tenant TEXT, key TEXT, model TEXT,
        input_price REAL, cached_price REAL, output_price REAL,
        requests INTEGER, input_tokens INTEGER, cached_tokens INTEGER, output_tokens INTEGER,
        affinity_requests INTEGER, queued_requests INTEGER, limited_requests INTEGER,
        PRIMARY KEY (span_s, start, tenant, key, model, input_price, cached_price, output_price)
    ) WITHOUT ROWID;
    CREATE TABLE gpu_time (
        span_s INTEGER, start INTEGER, model TEXT, hour_price REAL, gpu_s REAL,
        PRIMARY KEY (span_s, start, model, hour_price)
    ) WITHOUT ROWID;
    CREATE TABLE gpu_clock (counted_until REAL NOT NULL);
    INSERT INTO gpu_clock VALUES (0);
    CREATE TABLE sources (source TEXT PRIMARY KEY, serial INTEGER NOT NULL, at REAL NOT NULL);
"""

QUEUE_FILE = "queue.db"
SIMULATED_QUEUE_FILE = "simulated-queue.db"  # so that no real batch is ever answered with made-up text
QUEUE_VERSION = 1
# An item is a row of `pending` until it becomes a row of `results`, whose key admits only one. Its body lies apart,
# so that taking a lease rewrites a few bytes.
QUEUE_SCHEMA = """
    CREATE TABLE queue (identity TEXT NOT NULL, settings BLOB NOT NULL, credit_serial INTEGER NOT NULL, credit BLOB);
    INSERT INTO queue VALUES (lower(hex(randomblob(16))), '{}', 0, NULL);
    CREATE TABLE lanes (
        id INTEGER PRIMARY KEY, model TEXT NOT NULL, tenant TEXT NOT NULL, bytes INTEGER NOT NULL DEFAULT 0,
        succeeded INTEGER NOT NULL DEFAULT 0, failed INTEGER NOT NULL DEFAULT 0, turn INTEGER NOT NULL DEFAULT 0,
        UNIQUE (model, tenant)
    );
    CREATE TABLE batches (
        id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, lane INTEGER NOT NULL, state TEXT NOT NULL,
        created_at REAL NOT NULL, ended_at REAL, fetched INTEGER NOT NULL DEFAULT 0, items INTEGER NOT NULL,
        succeeded INTEGER NOT NULL DEFAULT 0, failed INTEGER NOT NULL DEFAULT 0,
        bytes INTEGER NOT NULL DEFAULT 0, result_bytes INTEGER NOT NULL DEFAULT 0,
        input_tokens INTEGER NOT NULL DEFAULT 0, cached_tokens INTEGER NOT NULL DEFAULT 0,
        output_tokens INTEGER NOT NULL DEFAULT 0, origin BLOB NOT NULL
    );
    CREATE INDEX batches_by_end ON batches (ended_at, lane);
    CREATE INDEX fetched_batches ON batches (ended_at) WHERE fetched;
    CREATE TRIGGER batch_resized AFTER UPDATE OF bytes ON batches BEGIN
        UPDATE lanes SET bytes = bytes + new.bytes - old.bytes WHERE id = new.lane;
    END;
    CREATE TABLE pending (
        id INTEGER PRIMARY KEY, batch INTEGER NOT NULL, position INTEGER NOT NULL, lane INTEGER NOT NULL,
        lease INTEGER, holder TEXT, not_before REAL NOT NULL DEFAULT 0,
        faults INTEGER NOT NULL DEFAULT 0, losses INTEGER NOT NULL DEFAULT 0, reference TEXT
    );
    CREATE INDEX pending_by_batch ON pending (batch);
    CREATE INDEX waiting ON pending (lane, id, not_before) WHERE lease IS NULL;
    CREATE UNIQUE INDEX leased ON pending (lease) WHERE lease IS NOT NULL;
    CREATE TABLE bodies (item INTEGER PRIMARY KEY, body BLOB NOT NULL);
    CREATE TABLE results (
        batch INTEGER NOT NULL, position INTEGER NOT NULL, reference TEXT, succeeded INTEGER NOT NULL, content BLOB,
        PRIMARY KEY (batch, position)
    );
    CREATE TABLE unbilled (
        minute INTEGER NOT NULL, key TEXT NOT NULL, tenant TEXT NOT NULL, model TEXT NOT NULL,
        requests INTEGER NOT NULL, input_tokens INTEGER NOT NULL, cached_tokens INTEGER NOT NULL,
        output_tokens INTEGER NOT NULL, affinity_requests INTEGER NOT NULL, PRIMARY KEY (minute, key, tenant, model)
    );
    CREATE TABLE events (
        id INTEGER PRIMARY KEY AUTOINCREMENT, batch TEXT NOT NULL, name TEXT NOT NULL, body BLOB NOT NULL,
        attempts INTEGER NOT NULL DEFAULT 0, due_at REAL NOT NULL
    );
    CREATE INDEX events_by_batch ON events (batch);
"""
