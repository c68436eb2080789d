//! Fuzzes request parsing, with one request body per input line. `Json` must agree with serde_json, a body must
//! parse identically with and without the cached previous body, and every parsed request must project to valid
//! JSON.
#![no_main]

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use jiff::Timestamp;
use refrain::dialect::read::{self, CachedRequest, ParsedRequest};
use refrain::ingest::{AlignedRequest, ChangeDetectionConfig, ParentMatch, SessionQuery};
use refrain::json::{Json, JsonSyntaxError};
use refrain::planner::Destination;
use refrain::planner::{AttemptParams, plan_turn};
use refrain::profile::Profile;
use refrain::projection::project_request;
use refrain::text::VolatilePatterns;
use refrain::transcript::{Dialect, Mode, Relation, Transcript, WireMessage};
use serde_json::Value;
use serde_json::value::RawValue;

const MAX_REQUESTS: usize = 4;
const MAX_MESSAGES: usize = 50;

static VOLATILE: LazyLock<VolatilePatterns> = LazyLock::new(|| VolatilePatterns::new(&[], &[]).unwrap());

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut previous: [Option<Arc<CachedRequest>>; 3] = Default::default();
    for line in data.split(|&byte| byte == b'\n').take(MAX_REQUESTS) {
        let body = Bytes::copy_from_slice(line);
        assert_agrees_with_serde(&body);
        for (dialect, previous) in Dialect::ALL.into_iter().zip(&mut previous) {
            let cold = read::parse_request(dialect, &body, MAX_MESSAGES, None, &mut |_| None);
            let cached = read::parse_request(dialect, &body, MAX_MESSAGES, previous.clone(), &mut |_| previous.clone());
            let [cold, warm] =
                [&cold, &cached].map(|result| result.as_ref().map(|parsed| to_comparable(&parsed.request)));
            assert_eq!(cold, warm);
            let Ok(parsed) = cached else { continue };
            // Each input tests one upstream dialect. It derives from `data.len()`, so that the fuzzer can vary it.
            assert_projects_to_json(&parsed.request, Dialect::ALL[data.len() % Dialect::ALL.len()]);
            *previous = Some(Arc::new(parsed));
        }
    }
});

fn assert_agrees_with_serde(body: &Bytes) {
    let actual = Json::parse(body.clone());
    if actual != Err(JsonSyntaxError::TooDeep) {
        assert_eq!(actual.is_ok(), serde_json::from_slice::<&RawValue>(body).is_ok());
    }
    if let (Ok(actual), Ok(expected)) = (actual, serde_json::from_slice::<Value>(body)) {
        assert_same_value(&actual, &expected);
    }
}

fn assert_same_value(actual: &Json, expected: &Value) {
    match expected {
        Value::String(text) => assert_eq!(actual.to_text().as_deref(), Some(text.as_str())),
        Value::Array(elements) => {
            assert_eq!(actual.to_elements().len(), elements.len());
            actual
                .to_elements()
                .iter()
                .zip(elements)
                .for_each(|(actual, expected)| assert_same_value(actual, expected));
        }
        Value::Object(members) => {
            let object = actual.to_object();
            members.iter().for_each(|(key, expected)| assert_same_value(object.get(key).unwrap(), expected));
        }
        scalar => assert_eq!(actual.deserialize_as::<Value>().as_ref(), Some(scalar)),
    }
}

fn to_comparable(request: &ParsedRequest) -> impl PartialEq + std::fmt::Debug + use<> {
    let describe_messages = |messages: &[Arc<WireMessage>]| {
        messages.iter().map(|message| (message.to_json(), message.metadata.clone())).collect::<Vec<_>>()
    };
    let tools: Vec<_> =
        request.tools.iter().map(|tool| (tool.json.clone(), tool.name.clone(), tool.canonical_hash)).collect();
    let ParsedRequest { fields, system, is_system_top_level, messages, breakpoints, .. } = request;
    (
        fields.clone(),
        describe_messages(system),
        *is_system_top_level,
        tools,
        describe_messages(messages),
        breakpoints.clone(),
    )
}

fn assert_projects_to_json(request: &ParsedRequest, dialect: Dialect) {
    let profile = Profile::find_builtin(if dialect == Dialect::Messages { "anthropic" } else { "openai" }).unwrap();
    let destination = Destination {
        route_name: "",
        account_id: Default::default(),
        cache_id: Default::default(),
        endpoint_label: None,
        fallback_model: None,
        profile: &profile,
        model: String::new(),
        mode: Mode::Faithful,
        may_relocate: true,
        is_provider_host: false,
        compaction: Default::default(),
    };
    let (transcript, parent) = (Transcript::default(), ParentMatch::Root(Relation::Opening));
    let config = ChangeDetectionConfig { volatile: &VOLATILE, pruned_placeholders: &[] };
    let query = SessionQuery::new(request, None);
    let mut aligned = AlignedRequest::new(&transcript, &parent, &query, config, &mut Default::default);
    let mut attempt = AttemptParams::new(&destination, &aligned.request, &Default::default(), Timestamp::UNIX_EPOCH);
    attempt.target.dialect = dialect;
    let turn = plan_turn(&transcript, &mut aligned, &attempt, &mut Default::default).turn;
    if let Ok(projection) = project_request(&turn, &profile, &attempt.options) {
        serde_json::from_slice::<&RawValue>(&projection.to_vec()).expect("the projection must be valid JSON");
    }
}
