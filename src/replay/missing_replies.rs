//! Recovers the replies that a trace lacks from the later requests that repeat them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::trace::TraceRecord;
use crate::dialect::read;
use crate::transcript::{Digest, FinishStatus, Role, TenantId, WireMessage};

/// Takes each request's last assistant message as the reply to the latest earlier request that has
/// no reply, and whose history matches the history before that message. Any other request without a
/// reply gets an empty one.
pub(super) fn fill_missing_replies(records: &mut [TraceRecord]) {
    let mut unanswered_indexes: HashMap<(TenantId, Digest), usize> = HashMap::new();
    let mut assigned_replies = HashSet::new();
    for index in 0..records.len() {
        let (earlier_records, [record, ..]) = records.split_at_mut(index) else { break };
        let (tenant, messages) = (record.tenant, &record.request.messages);
        if let Some((history, reply)) = split_at_last_reply(messages) {
            let keys = compute_history_keys(history);
            let mut candidates = keys.iter().filter_map(|&key| unanswered_indexes.get(&(tenant, key)).copied());
            // A side request or a retry repeats a reply that is already assigned.
            if assigned_replies.insert((tenant, keys[1], reply.metadata.canonical_hash))
                && let Some(answered_index) =
                    candidates.find(|&candidate| earlier_records[candidate].choices.is_empty())
            {
                earlier_records[answered_index].choices.push((reply.clone(), FinishStatus::Finished));
            }
        }
        if record.choices.is_empty() {
            unanswered_indexes.extend(compute_history_keys(messages).map(|key| ((tenant, key), index)));
        }
    }
    for record in records.iter_mut().filter(|record| record.choices.is_empty()) {
        let empty_reply = read::build_text_message(record.request.dialect, Role::Assistant, "");
        record.choices.push((Arc::new(empty_reply), FinishStatus::Finished));
    }
}

/// Returns the messages before the last assistant message, and that message.
fn split_at_last_reply(messages: &[Arc<WireMessage>]) -> Option<(&[Arc<WireMessage>], &Arc<WireMessage>)> {
    let index = messages.iter().rposition(|message| message.metadata.response_fingerprint.is_some())?;
    Some((&messages[..index], &messages[index]))
}

/// Returns four hashes of `history`, from the most to the least specific. The last three still match
/// after, in turn, an edit to its start, an edit to its last message, and the loss of all but that message.
fn compute_history_keys(history: &[Arc<WireMessage>]) -> [Digest; 4] {
    let history_hash =
        history.iter().fold(Digest::default(), |hash, message| hash.chain_with(message.metadata.canonical_hash));
    let last_hash = history.last().map(|message| message.metadata.canonical_hash).unwrap_or_default();
    let (count_since_reply, reply_hash) = match split_at_last_reply(history) {
        Some((before, reply)) => {
            (history.len() - before.len(), reply.metadata.response_fingerprint.map(|fingerprint| fingerprint.digest))
        }
        None => (history.len(), None),
    };
    let reply_hash = reply_hash.unwrap_or_default();
    [
        history_hash,
        Digest::from_parts(&[&reply_hash.0, &last_hash.0]),
        Digest::from_parts(&[&reply_hash.0, &count_since_reply.to_le_bytes()]),
        last_hash,
    ]
}
