//! Derives the key by which a provider routes a conversation to one of its machines.
//!
//! The key is a hash of prompt text only, so a conversation keeps it when the client's token changes.

use super::context::PlanningContext;
use crate::transcript::{Digest, Plan, Role};

/// The key covers this many bytes for each token of the cache's minimum. Prompts that differ within them share nothing
/// that can be cached.
const KEY_BYTES_PER_TOKEN: u64 = 3;
const MIN_KEY_BYTES: u64 = 1024;

/// Returns the key for a conversation that starts with `plan`.
///
/// Conversations that start with the same text get the same key, and so read that text from one machine. If they
/// usually outgrow it, they get a key each, because one key would overload that machine and lose their histories.
pub fn derive_cache_key(context: &PlanningContext, plan: &Plan) -> Digest {
    let key_bytes = (context.cache.rules.min_tokens.saturating_mul(KEY_BYTES_PER_TOKEN)).max(MIN_KEY_BYTES);
    let shared_key = Digest::from_parts(&[&context.view_plan(plan).render_opening(key_bytes as usize)]);

    let (mut shared_bytes, mut history_bytes) = (0, 0);
    for found in context.find_projected_matches(&context.get_plan_boundaries(plan)) {
        if found.boundary.offset >= key_bytes {
            shared_bytes += found.boundary.offset;
            if found.entry.is_extension {
                history_bytes += found.entry.total_bytes.saturating_sub(found.boundary.offset);
            }
        }
    }
    if history_bytes <= shared_bytes {
        return shared_key;
    }
    let messages = context.aligned.request.messages.iter().map(|message| &message.wire_message);
    let opening = messages.take_while(|message| message.role() != Role::Assistant);
    opening.fold(shared_key, |key, message| Digest::from_parts(&[&key.0, &message.metadata.canonical_hash.0]))
}
