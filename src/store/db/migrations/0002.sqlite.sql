-- The log entries whose header has an observation for a prefix index. `scope` is a hash of the tenant, the upstream
-- account and the model.
CREATE TABLE observations (session BLOB, seq INTEGER, scope BLOB, PRIMARY KEY (session, seq, scope)) STRICT, WITHOUT ROWID;
CREATE INDEX observations_by_scope ON observations (scope, seq);

-- The pauses of each tenant's conversations, and each day's spending on keep-warm pings.
CREATE TABLE pause_statistics (
    tenant BLOB,
    scope BLOB,
    updated INTEGER NOT NULL,
    statistics BLOB NOT NULL,
    PRIMARY KEY (tenant, scope)
) STRICT;
CREATE TABLE ping_spending (day INTEGER PRIMARY KEY, nanodollars INTEGER NOT NULL) STRICT;

-- A Bloom filter of the words in each session, of `blocks` blocks. It is valid while `version` equals `sessions.bytes`.
CREATE TABLE search_filters (
    session BLOB PRIMARY KEY,
    version INTEGER NOT NULL,
    blocks INTEGER NOT NULL,
    bits BLOB NOT NULL
) STRICT;

-- The totals of `hours`, divided by `labels`: the route, the model and the user, as JSON.
CREATE TABLE labeled_hours (hour INTEGER, labels BLOB, totals BLOB NOT NULL, PRIMARY KEY (hour, labels)) STRICT;
