CREATE TABLE state (
    format BIGINT NOT NULL,
    tenant_key BYTEA NOT NULL,
    -- The sequence number of the last log entry that the index tables include.
    indexed BIGINT NOT NULL
);

-- One entry per commit, deletion and constraint update, in commit order.
CREATE TABLE log (
    seq BIGINT PRIMARY KEY,
    session BYTEA NOT NULL,
    tenant BYTEA NOT NULL,
    author BIGINT NOT NULL,
    outline BYTEA NOT NULL,
    data BYTEA NOT NULL
);

CREATE TABLE blobs (id BYTEA PRIMARY KEY, data BYTEA NOT NULL);

-- The remaining tables are indexes, derived from the entry headers in `log.outline`.
CREATE TABLE batches (session BYTEA, seq BIGINT, PRIMARY KEY (session, seq));

CREATE TABLE keys (session BYTEA, digest BYTEA, seq BIGINT NOT NULL, PRIMARY KEY (session, digest));
CREATE INDEX keys_by_digest ON keys (digest, seq);

CREATE TABLE uses (session BYTEA, blob BYTEA, PRIMARY KEY (session, blob));
CREATE INDEX uses_by_blob ON uses (blob);

CREATE TABLE sessions (
    id BYTEA PRIMARY KEY,
    tenant BYTEA NOT NULL,
    created BIGINT NOT NULL,
    updated BIGINT NOT NULL,
    kept BIGINT NOT NULL,
    bytes BIGINT NOT NULL,
    search TEXT NOT NULL,
    summary BYTEA NOT NULL
);
CREATE INDEX sessions_by_update ON sessions (updated, id);
CREATE INDEX sessions_by_tenant ON sessions (tenant, created);

CREATE TABLE hours (hour BIGINT PRIMARY KEY, tally BYTEA NOT NULL);

CREATE TABLE lessons (
    tenant BYTEA,
    subject BYTEA,
    seq BIGINT NOT NULL,
    lessons BYTEA NOT NULL,
    PRIMARY KEY (tenant, subject)
);
