-- The log entries whose header has an observation for a prefix index. `scope` is a hash of the tenant, the upstream
-- account and the model.
CREATE TABLE observations (session BYTEA, seq BIGINT, scope BYTEA, PRIMARY KEY (session, seq, scope));
CREATE INDEX observations_by_scope ON observations (scope, seq);

-- The pauses of each tenant's conversations, and each day's spending on keep-warm pings.
CREATE TABLE pause_statistics (
    tenant BYTEA,
    scope BYTEA,
    updated BIGINT NOT NULL,
    statistics BYTEA NOT NULL,
    PRIMARY KEY (tenant, scope)
);
CREATE TABLE ping_spending (day BIGINT PRIMARY KEY, nanodollars BIGINT NOT NULL);

-- A Bloom filter of the words in each session, of `blocks` blocks. It is valid while `version` equals `sessions.bytes`.
CREATE TABLE search_filters (
    session BYTEA PRIMARY KEY,
    version BIGINT NOT NULL,
    blocks BIGINT NOT NULL,
    bits BYTEA NOT NULL
);
-- Without compression, `substr` reads one block and not the whole value.
ALTER TABLE search_filters ALTER COLUMN bits SET STORAGE EXTERNAL;

-- The totals of `hours`, divided by `labels`: the route, the model and the user, as JSON.
CREATE TABLE labeled_hours (hour BIGINT, labels BYTEA, totals BYTEA NOT NULL, PRIMARY KEY (hour, labels));
