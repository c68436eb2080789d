CREATE TABLE state (
    format INTEGER NOT NULL,
    tenant_key BLOB NOT NULL,
    -- The sequence number of the last log entry that the index tables include.
    indexed INTEGER NOT NULL
) STRICT;

-- One entry per commit, deletion and constraint update, in commit order. Small columns come first, so that reading
-- them touches no overflow page.
CREATE TABLE log (
    seq INTEGER PRIMARY KEY,
    session BLOB NOT NULL,
    tenant BLOB NOT NULL,
    author INTEGER NOT NULL,
    outline BLOB NOT NULL,
    data BLOB NOT NULL
) STRICT;

CREATE TABLE blobs (id BLOB PRIMARY KEY, data BLOB NOT NULL) STRICT;

-- The remaining tables are indexes, derived from the entry headers in `log.outline`.
CREATE TABLE batches (session BLOB, seq INTEGER, PRIMARY KEY (session, seq)) STRICT, WITHOUT ROWID;

CREATE TABLE keys (session BLOB, digest BLOB, seq INTEGER NOT NULL, PRIMARY KEY (session, digest)) STRICT, WITHOUT ROWID;
CREATE INDEX keys_by_digest ON keys (digest, seq);

CREATE TABLE uses (session BLOB, blob BLOB, PRIMARY KEY (session, blob)) STRICT, WITHOUT ROWID;
CREATE INDEX uses_by_blob ON uses (blob);

CREATE TABLE sessions (
    id BLOB PRIMARY KEY,
    tenant BLOB NOT NULL,
    created INTEGER NOT NULL,
    updated INTEGER NOT NULL,
    kept INTEGER NOT NULL,
    bytes INTEGER NOT NULL,
    search TEXT NOT NULL,
    summary BLOB NOT NULL
) STRICT;
CREATE INDEX sessions_by_update ON sessions (updated, id);
CREATE INDEX sessions_by_tenant ON sessions (tenant, created);

CREATE TABLE hours (hour INTEGER PRIMARY KEY, tally BLOB NOT NULL) STRICT;

CREATE TABLE lessons (
    tenant BLOB,
    subject BLOB,
    seq INTEGER NOT NULL,
    lessons BLOB NOT NULL,
    PRIMARY KEY (tenant, subject)
) STRICT;
