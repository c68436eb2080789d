//! Projection tests. A case gives a request and profile rules, and checks the resulting bytes.

mod breakpoints;
mod native;
mod round_trip;
mod translation;
mod updates;

use std::sync::Arc;

use bytes::Bytes;
use uuid::Uuid;

use super::{Projection, project_request, rebuild_client_body};
use crate::dialect::{UnsupportedFeatureError, read};
use crate::json::Json;
use crate::profile::Profile;
use crate::transcript::Dialect::{Chat, Messages, Responses};
use crate::transcript::*;

const ID: EventId = EventId(Uuid::from_u128(7));

struct ProjectionCase {
    turn: Turn,
    profile: Profile,
}

/// Builds a case. `rules` is the TOML of a profile. The lines of `body` are trimmed and joined.
fn build_case(from: Dialect, to: Dialect, rules: &str, body: &str) -> ProjectionCase {
    let request = build_client_request(from, &join_fixture_lines(body));
    let profile = Profile::with_rules("test", toml::from_str(rules).unwrap());
    let turn = Turn {
        id: ID,
        parent_id: None,
        timestamp: jiff::Timestamp::UNIX_EPOCH,
        lineage: Lineage {
            issuer: Issuer::Client,
            relation: Relation::Opening,
            is_parent_verified: false,
            root_turn_id: ID,
            preamble_version: ID,
            end_user_hash: None,
            client_session_hash: None,
            affinity_key: Digest([0xab; 16]),
        },
        plan: request.to_unrepaired_plan(),
        request,
        target: UpstreamTarget {
            route: String::new(),
            account_id: Digest::default(),
            cache_id: None,
            endpoint: None,
            fallback_model: None,
            profile: profile.name.clone(),
            profile_version: profile.version,
            model: "m".into(),
            dialect: to,
            mode: Mode::Faithful,
        },
        options: ProjectionOptions::default(),
        report: TurnReport::default(),
    };
    ProjectionCase { turn, profile }
}

/// Builds a case whose request contains only `messages`.
fn build_history_case(from: Dialect, to: Dialect, rules: &str, messages: &str) -> ProjectionCase {
    build_case(
        from,
        to,
        rules,
        &format!(r#"{{"{}":[{messages}]}}"#, if from == Responses { "input" } else { "messages" }),
    )
}

fn build_client_request(dialect: Dialect, body: &str) -> ClientRequest {
    let request =
        read::parse_request(dialect, &Bytes::from(body.to_owned()), 9999, None, &mut |_| None).unwrap().request;
    let (system, is_system_top_level, tools) = (request.system, request.is_system_top_level, request.tools);
    ClientRequest {
        dialect,
        fields: request.fields,
        preamble: Arc::new(PromptPreamble {
            id: ID,
            system,
            is_system_top_level,
            tools,
            render_cache: RenderCache::default(),
        }),
        messages: request.messages.into_iter().map(build_message).collect(),
        prefix_hash: Digest::default(),
        breakpoints: request.breakpoints,
    }
}

fn build_message(wire_message: Arc<WireMessage>) -> Arc<Message> {
    Arc::new(Message { event_id: ID, id: MessageId(ID.0), wire_message })
}

fn build_restored_reasoning(dialect: Dialect, json: &str) -> ReasoningSource {
    ReasoningSource::Restored(Arc::new(Reply {
        id: ID,
        turn_id: ID,
        timestamp: jiff::Timestamp::UNIX_EPOCH,
        message: build_message(Arc::new(read::parse_message(dialect, Json::parse(join_fixture_lines(json)).unwrap()))),
        finish_status: FinishStatus::Finished,
        usage: Usage::default(),
        response_id: None,
        quote_hashes: Vec::new(),
    }))
}

/// Joins the lines of a fixture.
fn join_fixture_lines(json: &str) -> String {
    json.lines().map(str::trim).collect()
}

impl ProjectionCase {
    fn with_planned_message(mut self, index: usize, reasoning: ReasoningSource, update: Option<PromptUpdate>) -> Self {
        let messages = &self.turn.plan.messages;
        let planned = Arc::new(PlannedMessage::new(messages[index].message.clone(), reasoning, update));
        self.turn.plan.messages =
            messages.with_tail(index, [planned].into_iter().chain(messages.iter_from(index + 1).cloned()));
        self
    }

    fn with_constraint(mut self, constraint: LearnedConstraint) -> Self {
        self.turn.options.constraints.insert(constraint);
        self
    }

    /// Projects the case twice, and asserts that the render cache does not change the result.
    fn try_project(&self) -> Result<Projection, UnsupportedFeatureError> {
        let cold = project_request(&self.turn, &self.profile, &self.turn.options);
        assert_eq!(cold, project_request(&self.turn, &self.profile, &self.turn.options));
        cold
    }

    fn run_projection(&self) -> Projection {
        self.try_project().unwrap()
    }

    fn project_body(&self) -> Json {
        Json::parse(self.run_projection().to_vec()).unwrap()
    }

    #[track_caller]
    fn assert_body(&self, expected: &str) {
        assert_eq!(self.project_body().to_source(), join_fixture_lines(expected));
    }

    #[track_caller]
    fn assert_field(&self, path: &str, expected: &str) {
        assert_eq!(
            self.project_body().get_path(path).map(|value| value.to_source().into_owned()),
            Some(join_fixture_lines(expected))
        );
    }
}
