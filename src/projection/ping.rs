//! Changes the top-level fields of a request into those of its keep-warm ping.

use serde_json::{Map, Value};

use super::context::RenderContext;
use super::parameters::get_client_fields;
use crate::dialect::UnsupportedFeatureError;
use crate::dialect::write::RequestSettings;
use crate::json::{Json, Object};
use crate::profile::ModelRules;
use crate::transcript::{ClientRequest, Dialect};

/// Whether `rules` have a ping for `request`. Their conditions name the upstream's parameters, so the request's
/// parameters are first translated to `dialect`.
pub fn supports_ping(request: &ClientRequest, dialect: Dialect, rules: &ModelRules) -> bool {
    if request.dialect == dialect || rules.cache.pings.is_empty() {
        return rules.cache.select_ping(dialect, |key| request.get_field(key)).is_some();
    }
    RequestSettings::read(request.dialect, dialect, &get_client_fields(request))
        .and_then(|settings| dialect.format().write_fields(&settings, &rules.wire))
        .is_ok_and(|fields| rules.cache.select_ping(dialect, |key| fields.get(key)).is_some())
}

/// Applies the first of the profile's ping rules that accepts `fields`, which are in the upstream's dialect.
pub(super) fn apply_ping_rules(fields: &mut Object, context: &RenderContext) -> Result<(), UnsupportedFeatureError> {
    let rules = context.rules.cache.select_ping(context.dialect, |key| fields.get(key));
    let rules = rules.ok_or_else(|| UnsupportedFeatureError("the profile has no ping for this request".into()))?;
    for key in &rules.remove {
        fields.remove(key);
    }
    merge_members(fields, &rules.set);
    Ok(())
}

fn merge_members(object: &mut Object, members: &Map<String, Value>) {
    for (key, value) in members {
        match (value, object.get(key).filter(|existing| existing.is_object()).map(Json::to_object)) {
            (Value::Object(inner_members), Some(mut inner_object)) => {
                merge_members(&mut inner_object, inner_members);
                object.set(key, inner_object);
            }
            _ => object.set(key, Json::from_value(value)),
        }
    }
}
