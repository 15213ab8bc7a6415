-- The carlos-push database. Times are Unix seconds.
-- Ids marked AUTOINCREMENT are never used twice, so nothing can land on a successor.

PRAGMA application_id = 1129338184;  -- "CPUH"
PRAGMA user_version = 1;             -- the format version

-- Ed25519 keys: one, or two during a rotation. Apps are given the newest.
CREATE TABLE keys (
    id         INTEGER PRIMARY KEY AUTOINCREMENT,
    seed       TEXT NOT NULL,  -- the private half, in hex
    created_at REAL NOT NULL
);

CREATE TABLE accounts (
    name       TEXT PRIMARY KEY,
    created_at REAL NOT NULL
) WITHOUT ROWID;

CREATE TABLE tokens (
    id         TEXT PRIMARY KEY,
    hash       BLOB NOT NULL UNIQUE,  -- SHA-256; the token itself is never stored
    role       TEXT NOT NULL,
    account    TEXT REFERENCES accounts ON DELETE CASCADE,
    created_at REAL NOT NULL,
    CONSTRAINT known_role CHECK (role IN ('admin', 'member', 'operator', 'intake')),
    CONSTRAINT only_tenants_have_accounts
        CHECK ((account IS NOT NULL) = (role IN ('admin', 'member')))
);

-- SNS's signing certificates, so that a restart depends on no fetch.
CREATE TABLE certificates (
    url TEXT PRIMARY KEY,
    pem BLOB NOT NULL
);

CREATE TABLE apps (
    id                INTEGER PRIMARY KEY AUTOINCREMENT,
    account           TEXT NOT NULL REFERENCES accounts,
    name              TEXT NOT NULL,
    trashed_at        REAL,     -- a trashed app keeps its name, and so its host
    stint             INTEGER,  -- its current row in `stints`
    revision          INTEGER NOT NULL DEFAULT 0,  -- rises to end a turn or a rest early

    -- The hook.
    path              TEXT,     -- NULL: the push is off
    types             TEXT,     -- a JSON array; NULL: every type
    owed_from         INTEGER,  -- the app is owed every event from this `seq` on
    suspended_at      REAL,
    suspended_why     TEXT,
    resuming          INTEGER NOT NULL DEFAULT 0,  -- `resume` has yet to finish its replay
    key               INTEGER,  -- the key in the app's config, until its removal succeeds
    leftover_key      TEXT,     -- 'account/app': a former name whose config still has a key

    -- How its POSTs have gone.
    standing          TEXT NOT NULL DEFAULT 'untried',
    failing_since     REAL,
    last_delivered_at REAL,
    last_failure_at   REAL,
    last_error        TEXT,

    sending           INTEGER AS (path IS NOT NULL AND suspended_at IS NULL AND trashed_at IS NULL),
    UNIQUE (account, name),
    CONSTRAINT a_hook_has_its_key CHECK (path IS NULL OR key IS NOT NULL),
    CONSTRAINT only_a_hook_is_suspended CHECK (suspended_at IS NULL OR path IS NOT NULL),
    CONSTRAINT known_standing CHECK (standing IN ('untried', 'sound', 'doubtful'))
);

-- An app as one JSON value, in the order of the `App` record's fields.
CREATE VIEW app_records AS
SELECT *, json_array(
    id, account, name, trashed_at, stint, revision, path, json(types), owed_from,
    suspended_at, suspended_why, key, leftover_key, standing, failing_since,
    last_delivered_at, last_failure_at, last_error
) AS record
FROM apps;

-- IAM names. A released name keeps its row, so that its next app gets no earlier mail.
CREATE TABLE identities (
    name        TEXT PRIMARY KEY COLLATE NOCASE,
    app         INTEGER REFERENCES apps ON DELETE SET NULL,  -- the latest holder
    held        INTEGER NOT NULL,
    aws_account TEXT,  -- when given as an ARN, the sendingAccountId that must match
    since       REAL,  -- when it last changed hands; NULL: never
    CONSTRAINT a_held_name_has_an_app CHECK (NOT held OR app IS NOT NULL)
) WITHOUT ROWID;
CREATE INDEX identities_by_app ON identities (app);

-- The log. Rows never change.
CREATE TABLE events (
    seq         INTEGER PRIMARY KEY AUTOINCREMENT,
    app         INTEGER NOT NULL,  -- 0: unattributed
    type        TEXT NOT NULL,
    received_at REAL NOT NULL,
    why         TEXT,              -- why it was not queued on arrival
    caller      TEXT COLLATE NOCASE,  -- unattributed only: the identity that could claim it
    summary     TEXT NOT NULL,     -- JSON: the body's fields but account, app, host and ses
    ses         TEXT NOT NULL,     -- JSON: the SES event
    id          TEXT AS (json_extract(summary, '$.id')),
    message_id  TEXT AS (json_extract(summary, '$.message_id'))
);
CREATE UNIQUE INDEX events_by_id ON events (id, app);
CREATE INDEX events_by_message ON events (message_id, app);
CREATE INDEX events_by_app ON events (app, type, received_at);
CREATE INDEX events_by_age ON events (received_at);
CREATE INDEX events_by_caller ON events (caller) WHERE caller IS NOT NULL;

-- An index of the log by recipient, kept by the two triggers below.
CREATE TABLE recipients (
    app         INTEGER NOT NULL,
    address     TEXT NOT NULL COLLATE NOCASE,
    received_at REAL NOT NULL,
    event       INTEGER NOT NULL,
    PRIMARY KEY (app, address, received_at, event)
) WITHOUT ROWID;

CREATE TRIGGER index_recipients AFTER INSERT ON events BEGIN
    INSERT OR IGNORE INTO recipients
    SELECT NEW.app, value, NEW.received_at, NEW.seq FROM json_each(NEW.summary, '$.recipients');
END;

CREATE TRIGGER unindex_recipients AFTER DELETE ON events BEGIN
    DELETE FROM recipients
    WHERE app = OLD.app AND received_at = OLD.received_at AND event = OLD.seq
      AND address IN (SELECT value FROM json_each(OLD.summary, '$.recipients'));
END;

-- Who sent a mail, from its Send event, for later events that name no caller.
CREATE TABLE sends (
    message_id  TEXT PRIMARY KEY,
    app         INTEGER NOT NULL,  -- app and caller: as in `events`
    caller      TEXT,
    received_at REAL NOT NULL
) WITHOUT ROWID;
CREATE INDEX sends_by_age ON sends (received_at);

-- A stint is an app between two give-ups, and the queue knows an app by its stint. Starting a
-- new one gives up a queue of any length in one step: what the old one left queued is never
-- sought again and reads as given up. The counts are of its queue rows, kept by triggers.
CREATE TABLE stints (
    id        INTEGER PRIMARY KEY AUTOINCREMENT,
    app       INTEGER NOT NULL REFERENCES apps ON DELETE CASCADE,
    queued    INTEGER NOT NULL DEFAULT 0,
    delivered INTEGER NOT NULL DEFAULT 0,
    given_up  INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX stints_by_app ON stints (app);

CREATE TABLE queue (
    event    INTEGER PRIMARY KEY REFERENCES events ON DELETE CASCADE,
    app      INTEGER NOT NULL,  -- the app, by the id of its stint
    due_at   REAL,              -- NULL: delivered or given up
    accepted INTEGER NOT NULL DEFAULT 0,
    rung     INTEGER NOT NULL DEFAULT 0,  -- on the retry ladder; a replay starts again at 0
    attempts INTEGER NOT NULL DEFAULT 0,
    CONSTRAINT accepted_is_not_due CHECK (NOT accepted OR due_at IS NULL)
);
CREATE INDEX queue_due ON queue (app, due_at) WHERE due_at IS NOT NULL;

CREATE TRIGGER count_new_row AFTER INSERT ON queue BEGIN
    UPDATE stints SET queued = queued + 1 WHERE id = NEW.app;
END;

CREATE TRIGGER count_changed_row AFTER UPDATE ON queue BEGIN
    UPDATE stints SET queued = queued - (OLD.due_at IS NOT NULL),
                      delivered = delivered - OLD.accepted,
                      given_up = given_up - (OLD.due_at IS NULL AND NOT OLD.accepted)
    WHERE id = OLD.app;
    UPDATE stints SET queued = queued + (NEW.due_at IS NOT NULL),
                      delivered = delivered + NEW.accepted,
                      given_up = given_up + (NEW.due_at IS NULL AND NOT NEW.accepted)
    WHERE id = NEW.app;
END;

CREATE TRIGGER count_deleted_row AFTER DELETE ON queue BEGIN
    UPDATE stints SET queued = queued - (OLD.due_at IS NOT NULL),
                      delivered = delivered - OLD.accepted,
                      given_up = given_up - (OLD.due_at IS NULL AND NOT OLD.accepted)
    WHERE id = OLD.app;
END;

CREATE TABLE attempts (
    event       INTEGER NOT NULL REFERENCES queue ON DELETE CASCADE,
    number      INTEGER NOT NULL,
    at          REAL NOT NULL,
    duration_ms INTEGER NOT NULL,
    status      INTEGER,  -- NULL: no HTTP answer
    error       TEXT,     -- NULL: accepted
    PRIMARY KEY (event, number)
) WITHOUT ROWID;

-- POSTs by the hour, for the status page's chart.
CREATE TABLE activity (
    hour      INTEGER NOT NULL,  -- Unix seconds / 3600
    app       INTEGER NOT NULL,
    delivered INTEGER NOT NULL,
    failed    INTEGER NOT NULL,
    PRIMARY KEY (hour, app)
) WITHOUT ROWID;

-- Inserting here records a turn, in one statement. `posts` is a JSON array of
-- [event, number, at, duration_ms, status, error, next due_at]. A row is touched only if it is
-- still in the stint that it was read from, so an outcome in flight revives nothing.
CREATE VIEW turns (
    app, stint, revision, standing, failing_since, last_delivered_at, last_failure_at, last_error,
    hour, delivered, failed, posts
) AS SELECT 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0 WHERE false;

CREATE TRIGGER record_turn INSTEAD OF INSERT ON turns BEGIN
    INSERT OR IGNORE INTO attempts
    SELECT event, json_extract(value, '$[1]'), json_extract(value, '$[2]'),
           json_extract(value, '$[3]'), json_extract(value, '$[4]'), json_extract(value, '$[5]')
    FROM json_each(NEW.posts) CROSS JOIN queue
    ON event = json_extract(value, '$[0]') AND +app = NEW.stint;

    UPDATE queue SET attempts = attempts + 1, rung = rung + 1,
                     accepted = json_extract(value, '$[5]') IS NULL,
                     due_at = json_extract(value, '$[6]')
    FROM json_each(NEW.posts) WHERE event = json_extract(value, '$[0]') AND +app = NEW.stint;

    UPDATE apps SET standing = NEW.standing,
                    failing_since = iif(revision = NEW.revision OR NEW.delivered,
                                        NEW.failing_since, failing_since),
                    last_delivered_at = NEW.last_delivered_at,
                    last_failure_at = NEW.last_failure_at,
                    last_error = NEW.last_error
    WHERE id = NEW.app;

    INSERT INTO activity VALUES (NEW.hour, NEW.app, NEW.delivered, NEW.failed)
    ON CONFLICT DO UPDATE SET delivered = delivered + NEW.delivered, failed = failed + NEW.failed;
END;

-- What the health check writes to prove that it can.
CREATE TABLE probe (id INTEGER PRIMARY KEY, scratch BLOB);
