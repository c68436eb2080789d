//! The `parse_request` phase. The last request of each recent conversation is cached, so that the
//! next one is compared with it and only the differences are parsed.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;

use crate::dialect::read::{self, CachedRequest, ParsedRequest, RequestParseError};
use crate::transcript::{Dialect, EventId, TenantId};

/// Stands for a message hash in the index entry of a tenant's latest conversation.
const LATEST_CONVERSATION: u64 = 0;
const MAX_INDEX_ENTRIES: u64 = 20_000;
const IDLE_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// A missing or wrong entry costs only time: whatever does not match is parsed again.
pub struct ParseCache {
    /// The last request of each conversation, by the id of the conversation's first turn.
    requests: Cache<EventId, Arc<CachedRequest>>,
    /// Maps the hash of a message near the start of a conversation to that conversation's key in `requests`.
    index: Cache<(TenantId, u64), EventId>,
}

/// A parsed request, and the conversations that it was compared with.
pub struct ParseResult {
    parsed: Arc<CachedRequest>,
    /// The tenant's latest conversation, which is tried first.
    latest_conversation: Option<EventId>,
    /// The conversation that a message hash led to.
    matched_conversation: Option<EventId>,
}

impl ParseCache {
    pub fn new(capacity_bytes: u64) -> Self {
        let requests = Cache::builder()
            .max_capacity(capacity_bytes)
            .weigher(|_, parsed: &Arc<CachedRequest>| parsed.memory_bytes().try_into().unwrap_or(u32::MAX))
            .eviction_policy(EvictionPolicy::lru())
            .time_to_idle(IDLE_TIMEOUT);
        let index = Cache::builder().max_capacity(MAX_INDEX_ENTRIES).eviction_policy(EvictionPolicy::lru());
        Self { requests: requests.build(), index: index.build() }
    }

    pub fn parse_request(
        &self,
        tenant: TenantId,
        dialect: Dialect,
        body: &Bytes,
        max_messages: usize,
    ) -> Result<ParseResult, RequestParseError> {
        let (latest_conversation, latest_request) = self.find_request(tenant, LATEST_CONVERSATION).unzip();
        let mut matched_conversation = None;
        let parsed = read::parse_request(dialect, body, max_messages, latest_request, &mut |message_hash| {
            let (root_turn_id, request) = self.find_request(tenant, message_hash)?;
            matched_conversation = Some(root_turn_id);
            Some(request)
        })?;
        Ok(ParseResult { parsed: Arc::new(parsed), latest_conversation, matched_conversation })
    }

    /// Caches `result` as the last request of the conversation that starts with `root_turn_id`.
    pub fn insert(&self, tenant: TenantId, root_turn_id: EventId, result: &ParseResult) {
        self.requests.insert(root_turn_id, result.parsed.clone());
        if result.latest_conversation != Some(root_turn_id) {
            self.index.insert((tenant, LATEST_CONVERSATION), root_turn_id);
        }
        if result.matched_conversation.or(result.latest_conversation) != Some(root_turn_id) {
            for &message_hash in &result.parsed.message_hashes {
                self.index.insert((tenant, message_hash), root_turn_id);
            }
        }
    }

    fn find_request(&self, tenant: TenantId, message_hash: u64) -> Option<(EventId, Arc<CachedRequest>)> {
        let root_turn_id = self.index.get(&(tenant, message_hash))?;
        Some((root_turn_id, self.requests.get(&root_turn_id)?))
    }
}

impl ParseResult {
    pub fn get_request(&self) -> &ParsedRequest {
        &self.parsed.request
    }
}
