//! Creates a session from an exported document, a request body, or messages as a JSON array or JSON Lines.

mod file;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use serde::Deserialize;

use self::file::{ImportEntry, ImportFile};
use super::{SessionError, build_command_event, wire};
use crate::cache::DEFAULT_BYTES_PER_TOKEN;
use crate::dialect::read::{self, ParsedRequest};
use crate::ingest::{self, SessionQuery};
use crate::json::{Json, Object};
use crate::profile::GENERIC_PROFILE;
use crate::transcript::{
    ClientRequest, Compaction, Dialect, Digest, Event, EventId, IdGenerator, Issuer, Lineage, Message, MessageId, Mode,
    ProjectionOptions, PromptPreamble, Relation, Role, SessionAction, SessionCommand, Turn, TurnReport, UpstreamTarget,
    WireMessage,
};

/// The route name that is recorded for an imported history.
const IMPORT_ROUTE_NAME: &str = "import";

/// Returns the events of a new session: one turn that was never sent, and the file's checkpoints and compactions.
pub fn import_session(bytes: Bytes, now: Timestamp, generate_id: IdGenerator) -> Result<Vec<Event>, SessionError> {
    let file = ImportFile::parse(bytes)?;
    let (request, message_ids) = build_request(&file)?;
    let wire_messages = request.system.iter().chain(&request.messages);
    let build_message = |(wire_message, id): (&Arc<WireMessage>, Option<MessageId>)| {
        let id = id.unwrap_or_else(|| MessageId(generate_id()));
        Arc::new(Message { event_id: EventId(id.0), id, wire_message: wire_message.clone() })
    };
    let mut system: Vec<_> = wire_messages.zip(message_ids).map(build_message).collect();
    let history = system.split_off(request.system.len());

    let preamble = Arc::new(PromptPreamble {
        id: EventId(generate_id()),
        system: request.system.clone(),
        is_system_top_level: request.is_system_top_level,
        tools: request.tools.clone(),
        render_cache: Default::default(),
    });
    let query = SessionQuery::new(&request, None);
    let client_request = ClientRequest {
        dialect: file.dialect,
        fields: request.fields.clone(),
        preamble: preamble.clone(),
        messages: history.iter().cloned().collect(),
        prefix_hash: query.prefix_hashes.last().copied().unwrap_or_default(),
        breakpoints: request.breakpoints.clone(),
    };
    let prefix_hashes =
        history.iter().map(|message| message.id).zip(query.prefix_hashes.iter().skip(1).copied()).collect();

    let mut events: Vec<_> = system.into_iter().map(Event::Message).collect();
    events.push(Event::Preamble(preamble));
    events.extend(history.into_iter().map(Event::Message));
    events
        .push(Event::Turn(build_turn(&file, client_request, query.end_user_hash, EventId(generate_id()), now).into()));
    events.extend(read_checkpoints_and_compactions(&file, &prefix_hashes, now, generate_id)?);
    events.push(build_command_event(SessionAction::Import, now, generate_id));
    Ok(events)
}

/// Converts `file` to a request. Also returns the id that the file gives to each system message and history message.
fn build_request(file: &ImportFile) -> Result<(ParsedRequest, Vec<Option<MessageId>>), SessionError> {
    let (history_key, system_key) = (file.dialect.spec().history_key, file.dialect.spec().system_key);
    let mut entries = file.read_entries()?;
    let mut body = file.body.clone();
    if history_key != "messages" {
        body.remove("messages");
    }
    if !body.get(history_key).is_some_and(Json::is_string) {
        body.set(history_key, Json::from_elements([]));
    }
    // An exported document has the top-level system prompt as its first message, and a list of Messages may too.
    let is_unset = |key: &&str| body.get(key).map_or(!file.dialect.spec().has_system_role, Json::is_null);
    let text = entries.first().filter(|first| first.role == Role::System).and_then(|first| first.items.first());
    let mut top_level_id = None;
    if let Some((key, text)) = system_key.filter(is_unset).zip(text.and_then(|message| message.get_path("content"))) {
        body.set(key, text);
        top_level_id = entries.remove(0).id;
    }
    let parsed =
        read::parse_request(file.dialect, wire::minify_json(&body.into()).bytes(), usize::MAX, None, &mut |_| None);
    let mut request = parsed.map_err(|error| file.build_error(None, error))?.request;

    let mut message_ids = vec![top_level_id; request.system.len()];
    message_ids.extend(request.messages.iter().map(|_| None));
    for ImportEntry { id, items, .. } in entries {
        let wire_message = Arc::new(parse_message(file.dialect, items));
        let is_leading = request.messages.is_empty() && wire_message.role() == Role::System;
        if is_leading { &mut request.system } else { &mut request.messages }.push(wire_message);
        message_ids.push(id);
    }
    if request.messages.is_empty() {
        return Err(file.build_error(None, "the file has no message to import, other than system text"));
    }
    Ok((request, message_ids))
}

fn parse_message(dialect: Dialect, mut items: Vec<Json>) -> WireMessage {
    let single_item = items.pop_if(|_| !dialect.spec().uses_item_lists);
    read::parse_message(dialect, single_item.unwrap_or_else(|| Json::from_elements(items)))
}

fn build_turn(
    file: &ImportFile,
    request: ClientRequest,
    end_user_hash: Option<Digest>,
    id: EventId,
    timestamp: Timestamp,
) -> Turn {
    let decode_string = |value: Option<&Json>| Some(value?.to_text()?.into_owned());
    let target = UpstreamTarget {
        route: IMPORT_ROUTE_NAME.into(),
        account_id: Digest::default(),
        cache_id: None,
        endpoint: None,
        fallback_model: None,
        profile: decode_string(file.extras.get("profile")).unwrap_or_else(|| GENERIC_PROFILE.into()),
        profile_version: Digest::default(),
        model: decode_string(request.get_field("model")).unwrap_or_default(),
        dialect: request.dialect,
        mode: Mode::default(),
    };
    let affinity_key = Digest::from_parts(&[&request.prefix_hash.0]);
    let lineage = Lineage {
        issuer: Issuer::Import,
        relation: Relation::Opening,
        is_parent_verified: false,
        root_turn_id: id,
        preamble_version: id,
        end_user_hash,
        client_session_hash: None,
        affinity_key,
    };
    let report = TurnReport { bytes_per_token: DEFAULT_BYTES_PER_TOKEN, ..TurnReport::default() };
    Turn {
        id,
        parent_id: None,
        timestamp,
        lineage,
        plan: request.to_unrepaired_plan(),
        request,
        target,
        options: ProjectionOptions::default(),
        report,
    }
}

#[derive(Deserialize)]
struct ImportedCheckpoint {
    id: Option<EventId>,
    message: MessageId,
    label: Option<String>,
    at: Option<Timestamp>,
}

#[derive(Deserialize)]
struct ImportedCompaction {
    id: Option<EventId>,
    first: MessageId,
    last: MessageId,
    keep_recent: Option<usize>,
    summary: String,
    at: Option<Timestamp>,
}

/// Reads the checkpoints and compactions of an exported document. `prefix_hashes` maps each message to its prefix hash.
fn read_checkpoints_and_compactions(
    file: &ImportFile,
    prefix_hashes: &HashMap<MessageId, Digest>,
    now: Timestamp,
    generate_id: IdGenerator,
) -> Result<Vec<Event>, SessionError> {
    let list_elements = |key| file.extras.get(key).into_iter().flat_map(Json::to_elements);
    let get_prefix_hash = |source: &Json, id| {
        let missing_message_error =
            || file.build_error(Some(source), format!("the entry names the message {id}, which is not in the file"));
        prefix_hashes.get(&id).copied().ok_or_else(missing_message_error)
    };
    let mut used_ids: HashSet<_> = prefix_hashes.keys().map(|id| id.0).collect();
    let mut keep_or_generate_id = |id: Option<EventId>, generate_id: IdGenerator| {
        id.filter(|id| used_ids.insert(id.0)).unwrap_or(EventId(generate_id()))
    };

    let mut events = Vec::new();
    for source in list_elements("checkpoints") {
        let invalid_entry_error =
            || file.build_error(Some(&source), "a checkpoint needs the id of its `message`, and any `label` is text");
        let ImportedCheckpoint { id, message, label, at } = source.deserialize_as().ok_or_else(invalid_entry_error)?;
        get_prefix_hash(&source, message)?;
        let action = SessionAction::Checkpoint { message, label };
        events.push(Event::Command(
            SessionCommand { id: keep_or_generate_id(id, generate_id), timestamp: at.unwrap_or(now), action }.into(),
        ));
    }
    for source in list_elements("compactions") {
        let invalid_entry_error =
            || file.build_error(Some(&source), "a compaction needs the ids `first` and `last`, and a `summary`");
        let ImportedCompaction { id, first, last, keep_recent, summary, at } =
            source.deserialize_as().ok_or_else(invalid_entry_error)?;
        let text = Object::new().with("role", "user").with("content", summary.as_str());
        let summary = ingest::build_message(parse_message(file.dialect, vec![text.into()]).into(), None, generate_id);
        let (id, at, prefix_hash) =
            (keep_or_generate_id(id, generate_id), at.unwrap_or(now), get_prefix_hash(&source, last)?);
        events.push(Event::Message(summary.clone()));
        let compaction = Compaction {
            id,
            timestamp: at,
            summary,
            first_message_id: first,
            last_message_id: last,
            prefix_hash,
            keep_recent,
            truncated_results: Vec::new(),
        };
        events.push(Event::Compaction(compaction.into()));
    }
    Ok(events)
}
