//! Carries `store: false` from a stored history into the requests that expand it.

use crate::dialect::read::ParsedRequest;
use crate::json::Json;
use crate::transcript::{Branch, RequestField, RequestFieldValue, Transcript};

const STORE_FIELD: &str = "store";

/// Sets `store: false` on `request` if the provider would store it, and if any request on `branch`
/// had `store: false`. The Responses API stores by default, and the other dialects only on request.
pub fn inherit_store_flag(transcript: &Transcript, branch: &Branch, request: &mut ParsedRequest) {
    let requested_flag = request.get_field(STORE_FIELD).and_then(Json::deserialize_as::<bool>);
    if !requested_flag.unwrap_or(request.dialect.spec().stores_responses) {
        return;
    }
    let mut stored_flags =
        transcript.iter_ancestors(&branch.turn).filter_map(|turn| turn.request.get_field(STORE_FIELD));
    if stored_flags.any(|flag| flag.deserialize_as() == Some(false)) {
        let other_fields = request.fields.iter().filter(|field| !field.key.equals_str(STORE_FIELD)).cloned();
        let store_field =
            RequestField { key: Json::from(STORE_FIELD), value: RequestFieldValue::Json(Json::from_value(&false)) };
        request.fields = other_fields.chain([store_field]).collect();
    }
}
