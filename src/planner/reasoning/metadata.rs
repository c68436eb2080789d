//! Inspects the reasoning of messages and requests.

use crate::cache::get_reasoning_source;
use crate::transcript::{ClientRequest, Dialect, Digest, PlannedMessage, ReasoningMetadata, WireMessage};

/// Returns the reasoning that the plan sends with `planned`, whether the client's or restored.
pub fn get_sent_reasoning(planned: &PlannedMessage) -> Option<ReasoningMetadata> {
    get_reasoning_source(planned)?.metadata.reasoning
}

/// Extends a plan's prefix hash with everything in `planned` that a reasoning signature can cover.
pub fn extend_prefix_hash(prefix_hash: Digest, planned: &PlannedMessage) -> Digest {
    let mut hash = prefix_hash.chain_with(planned.message.wire_message.metadata.canonical_hash);
    if let Some(signature_hash) = get_sent_reasoning(planned).and_then(|reasoning| reasoning.signature_hash) {
        hash = hash.chain_with(signature_hash);
    }
    if let Some(update) = &planned.update {
        for text in update.inline_text.iter().chain(&update.system_text) {
            hash = hash.chain_with(Digest::from_parts(&[text.as_bytes()]));
        }
        for tool in &update.added_tools {
            hash = hash.chain_with(tool.canonical_hash);
        }
    }
    hash
}

pub fn has_signature(message: &WireMessage) -> bool {
    message.metadata.reasoning.is_some_and(|reasoning| reasoning.signature_hash.is_some())
}

/// Whether the text and the signature of `partial` are each absent or equal to those of `original`. This
/// is false if the client changed the reasoning, for example by redacting it.
pub fn is_subset_of(partial: ReasoningMetadata, original: ReasoningMetadata) -> bool {
    (partial.text_hash.is_none() || partial.text_hash == original.text_hash)
        && (partial.signature_hash.is_none() || partial.signature_hash == original.signature_hash)
}

/// Whether the reply `original` has something for its upstream that `client_copy` lacks.
pub fn has_restorable_content(original: &WireMessage, client_copy: &WireMessage) -> bool {
    let is_translated = client_copy.dialect != original.dialect;
    match (original.metadata.reasoning, client_copy.metadata.reasoning) {
        // Even without reasoning, the original may have a `phase` that was lost in translation.
        (None, None) => is_translated && original.dialect.spec().has_message_phase,
        (None, Some(_)) => false,
        (Some(_), None) => true,
        (Some(full), Some(partial)) => {
            is_subset_of(partial, full)
                && (is_translated
                    || partial.signature_hash != full.signature_hash
                    || partial.text_hash != full.text_hash)
        }
    }
}

/// Whether the upstream stores no items for `request`, so that a reasoning item is valid only with its
/// ciphertext. `store` defaults to true, except in a translated request.
pub fn requires_ciphertext(request: &ClientRequest, upstream_dialect: Dialect) -> bool {
    if !upstream_dialect.spec().stores_responses {
        return false;
    }
    let store_flag = request.get_field("store").and_then(|value| value.deserialize_as::<bool>());
    !store_flag.unwrap_or(request.dialect == upstream_dialect)
}

/// Whether `message` has a reasoning item without `encrypted_content`.
pub fn lacks_ciphertext(message: &WireMessage) -> bool {
    message.to_json().to_elements().iter().any(|item| {
        let item = item.to_object();
        item.get("type").is_some_and(|kind| kind.equals_str("reasoning"))
            && item.get_non_empty("encrypted_content").is_none()
    })
}
