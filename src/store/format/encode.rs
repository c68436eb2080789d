//! Encodes events as stored records.

use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;

use super::delta::ListDelta;
use super::record::{self, RecordLink};
use super::{Blob, BlobMap, encode_record, to_json};
use crate::transcript::{
    CacheBreakpoint, ClientRequest, Compaction, Digest, Event, EventId, Lineage, Message, PlannedMessage,
    PromptPreamble, ReasoningSource, Reply, RequestField, RequestFieldValue, Serialization, TenantId, Tool, Transcript,
    Turn, WireMessage, redaction,
};

/// A system message of at least this size is stored as a blob, because most sessions of an agent share it.
const MIN_SYSTEM_BLOB_BYTES: usize = 128;
/// Any other message of at least this size is stored as a blob, because it is probably an image or a file.
const MIN_MESSAGE_BLOB_BYTES: usize = 64 << 10;

pub struct EncodedEvents {
    pub data: Bytes,
    /// The id and encoded data of each blob that the session did not refer to before.
    pub new_blobs: Vec<(Digest, Bytes)>,
}

/// Encodes `events`, which `transcript` must already contain, and adds the blobs that they reference to
/// `session_blobs`.
pub fn encode_events(
    events: &[Event],
    transcript: &Transcript,
    tenant: TenantId,
    session_blobs: &mut BlobMap,
) -> EncodedEvents {
    let mut encoder = EventEncoder {
        transcript,
        tenant,
        session_blobs,
        new_blobs: Vec::new(),
        current_event_id: EventId(uuid::Uuid::nil()),
    };
    let records: Vec<_> = events.iter().map(|event| encoder.encode_event(event)).collect();
    EncodedEvents { data: encode_record(&records), new_blobs: encoder.new_blobs }
}

struct EventEncoder<'a> {
    transcript: &'a Transcript,
    tenant: TenantId,
    session_blobs: &'a mut BlobMap,
    new_blobs: Vec<(Digest, Bytes)>,
    /// The event being encoded. It may link only to earlier events.
    current_event_id: EventId,
}

impl<'a> EventEncoder<'a> {
    fn encode_event(&mut self, event: &Event) -> record::EventRecord {
        self.current_event_id = event.id();
        match event {
            Event::Message(message) => record::EventRecord::Message(self.encode_message(message)),
            Event::Preamble(preamble) => record::EventRecord::Preamble(self.encode_preamble(preamble)),
            Event::Turn(turn) => {
                record::EventRecord::TurnWithCachePlan(Box::new(self.encode_turn(turn)), to_json(&turn.plan.cache))
            }
            Event::Reply(reply) => record::EventRecord::Reply(self.encode_reply(reply)),
            Event::Failure(failure) => record::EventRecord::Failure(to_json(&**failure)),
            Event::Compaction(compaction) => record::EventRecord::Compaction(self.encode_compaction(compaction)),
            Event::Command(command) => record::EventRecord::Command {
                id: command.id,
                timestamp: encode_timestamp(command.timestamp),
                action: to_json(&command.action),
            },
        }
    }

    fn is_earlier(&self, id: EventId) -> bool {
        self.transcript.get_event(id).is_some() && self.transcript.is_after(self.current_event_id, id)
    }

    fn encode_link<R>(&mut self, id: EventId, encode_inline: impl FnOnce(&mut Self) -> R) -> RecordLink<R> {
        if self.is_earlier(id) { RecordLink::Event(id) } else { RecordLink::Inline(Box::new(encode_inline(self))) }
    }

    fn encode_message_link(&mut self, message: &Message) -> RecordLink<record::MessageRecord> {
        let reply = self
            .transcript
            .find_reply_by_message(message.id)
            .filter(|reply| reply.message.event_id == message.event_id);
        let reply_id = reply.map(|reply| reply.id).filter(|&id| self.is_earlier(id));
        self.encode_link(reply_id.unwrap_or(message.event_id), |encoder| encoder.encode_message(message))
    }

    fn encode_preamble_link(&mut self, preamble: &PromptPreamble) -> RecordLink<record::PreambleRecord> {
        self.encode_link(preamble.id, |encoder| encoder.encode_preamble(preamble))
    }

    fn encode_message(&mut self, message: &Message) -> record::MessageRecord {
        record::MessageRecord {
            event_id: message.event_id,
            id: (message.id.0 != message.event_id.0).then_some(message.id),
            wire_message: self.encode_wire_message(&message.wire_message, MIN_MESSAGE_BLOB_BYTES),
        }
    }

    fn encode_wire_message(
        &mut self,
        wire_message: &Arc<WireMessage>,
        min_blob_bytes: usize,
    ) -> record::WireMessageRecord {
        let redacted = redaction::redact_message(wire_message);
        let wire_message = redacted.as_ref().unwrap_or(wire_message);
        match &wire_message.serialization {
            Serialization::Full(json) if json.bytes().len() < min_blob_bytes => {
                record::WireMessageRecord::Full(encode_metadata(wire_message), json.bytes().clone())
            }
            Serialization::Full(json) => {
                let record = record::BlobRecord::Message(encode_metadata(wire_message), json.bytes().clone());
                record::WireMessageRecord::Blob(self.register_blob(&record, Blob::Message(wire_message.clone())))
            }
            // The offsets of the patches do not apply to a redacted base.
            Serialization::Patched { base, .. } if redaction::redact_message(base).is_some() => {
                record::WireMessageRecord::Full(encode_metadata(wire_message), wire_message.to_json().bytes().clone())
            }
            Serialization::Patched { base, patches } => record::WireMessageRecord::Patched(
                encode_metadata(wire_message),
                Box::new(self.encode_wire_message(base, MIN_SYSTEM_BLOB_BYTES)),
                patches.iter().map(|patch| (patch.range.start, patch.range.end, patch.replacement.clone())).collect(),
            ),
        }
    }

    fn encode_tool(&mut self, tool: &Arc<Tool>) -> Digest {
        let Tool { dialect, canonical_hash, has_credential, ref name, .. } = **tool;
        let json = redaction::redact_tool(tool).bytes().clone();
        let record = record::BlobRecord::Tool {
            dialect: dialect.into(),
            json,
            name: name.clone(),
            canonical_hash,
            has_credential,
        };
        self.register_blob(&record, Blob::Tool(tool.clone()))
    }

    fn register_blob(&mut self, record: &record::BlobRecord, blob: Blob) -> Digest {
        let data = encode_record(record);
        let id = Digest::from_parts(&[&data, &self.tenant.0.0]);
        self.session_blobs.entry(id).or_insert_with(|| {
            self.new_blobs.push((id, data));
            blob
        });
        id
    }

    fn encode_preamble(&mut self, preamble: &PromptPreamble) -> record::PreambleRecord {
        // The tool list is encoded as a delta against that of the previous turn.
        let previous_turn = self.transcript.turns().iter().rfind(|turn| self.is_earlier(turn.id));
        let base = previous_turn.map(|turn| &turn.request.preamble).filter(|base| self.is_earlier(base.id));
        record::PreambleRecord {
            id: preamble.id,
            system: preamble
                .system
                .iter()
                .map(|message| self.encode_wire_message(message, MIN_SYSTEM_BLOB_BYTES))
                .collect(),
            is_system_top_level: preamble.is_system_top_level,
            base_id: base.map(|base| base.id),
            tools: ListDelta::from_slices(base.map(|base| &*base.tools), &preamble.tools, Arc::as_ptr, |tool| {
                self.encode_tool(tool)
            }),
        }
    }

    fn encode_turn(&mut self, turn: &Turn) -> record::TurnRecord {
        let parent = turn.parent_id.filter(|&id| self.is_earlier(id)).and_then(|id| self.transcript.get_turn(id));
        let parent: Option<&'a Turn> = parent.map(|parent| &**parent);
        let lineage = encode_lineage(&turn.lineage);
        let inherits_lineage = parent.is_some_and(|parent| encode_lineage(&parent.lineage) == lineage);
        record::TurnRecord {
            id: turn.id,
            parent_id: turn.parent_id,
            timestamp: encode_timestamp(turn.timestamp),
            kind: turn.lineage.to_kind().into(),
            is_parent_verified: turn.lineage.is_parent_verified,
            lineage: (!inherits_lineage).then_some(lineage),
            request: self.encode_request(&turn.request, parent.map(|parent| &parent.request)),
            plan: self.encode_plan(turn, parent),
            target: parent.is_none_or(|parent| parent.target != turn.target).then(|| to_json(&turn.target)),
            options: parent.is_none_or(|parent| parent.options != turn.options).then(|| to_json(&turn.options)),
            report: to_json(&turn.report),
        }
    }

    fn encode_request(&mut self, request: &ClientRequest, parent: Option<&ClientRequest>) -> record::RequestRecord {
        record::RequestRecord {
            dialect: request.dialect.into(),
            fields: ListDelta::from_slices(
                parent.map(|parent| &*parent.fields),
                &request.fields,
                build_field_key,
                encode_field,
            ),
            preamble: self.encode_preamble_link(&request.preamble),
            messages: ListDelta::from_lists(
                parent.map(|parent| &parent.messages),
                &request.messages,
                |message| message.event_id,
                |message| self.encode_message_link(message),
            ),
            prefix_hash: request.prefix_hash,
            breakpoints: encode_breakpoints(&request.breakpoints),
        }
    }

    fn encode_plan(&mut self, turn: &Turn, parent: Option<&Turn>) -> record::PlanRecord {
        let plan = &turn.plan;
        record::PlanRecord {
            preamble: self.encode_preamble_link(&plan.preamble),
            messages: ListDelta::from_lists(
                parent.map(|parent| &parent.plan.messages),
                &plan.messages,
                build_planned_message_key,
                |message| self.encode_planned_message(message),
            ),
            prefix_hash: plan.prefix_hash,
            reused_message_count: plan.reused_message_count,
            accumulated_overhead_tokens: plan.accumulated_overhead_tokens,
            breakpoints: (plan.breakpoints != turn.request.breakpoints).then(|| encode_breakpoints(&plan.breakpoints)),
            allowed_tools: plan.allowed_tools.clone(),
            compaction: plan
                .compaction
                .as_ref()
                .map(|compaction| self.encode_link(compaction.id, |encoder| encoder.encode_compaction(compaction))),
        }
    }

    fn encode_planned_message(&mut self, planned_message: &PlannedMessage) -> record::PlannedMessageRecord {
        record::PlannedMessageRecord {
            message: self.encode_message_link(&planned_message.message),
            reasoning: match &planned_message.reasoning {
                ReasoningSource::AsSent => record::ReasoningSourceRecord::AsSent,
                ReasoningSource::Restored(reply) => record::ReasoningSourceRecord::Restored(
                    self.encode_link(reply.id, |encoder| encoder.encode_reply(reply)),
                ),
                ReasoningSource::Withheld => record::ReasoningSourceRecord::Withheld,
            },
            update: planned_message.update.as_ref().map(|update| {
                Box::new(record::PromptUpdateRecord {
                    inline_text: update.inline_text.clone(),
                    system_text: update.system_text.clone(),
                    added_tools: update.added_tools.iter().map(|tool| self.encode_tool(tool)).collect(),
                    effective_preamble: self.encode_preamble_link(&update.effective_preamble),
                    amends_history: update.amends_history,
                })
            }),
        }
    }

    fn encode_reply(&mut self, reply: &Reply) -> record::ReplyRecord {
        record::ReplyRecord {
            id: reply.id,
            turn_id: reply.turn_id,
            timestamp: encode_timestamp(reply.timestamp),
            message: self.encode_message_link(&reply.message),
            finish_status: reply.finish_status.into(),
            usage: to_json(&reply.usage),
            response_id: reply.response_id.clone(),
            quote_hashes: reply.quote_hashes.clone(),
        }
    }

    fn encode_compaction(&mut self, compaction: &Compaction) -> record::CompactionRecord {
        record::CompactionRecord {
            id: compaction.id,
            timestamp: encode_timestamp(compaction.timestamp),
            summary: self.encode_message_link(&compaction.summary),
            first_message_id: compaction.first_message_id,
            last_message_id: compaction.last_message_id,
            prefix_hash: compaction.prefix_hash,
            keep_recent: compaction.keep_recent,
            truncated_results: compaction
                .truncated_results
                .iter()
                .map(|message| self.encode_message_link(message))
                .collect(),
        }
    }
}

/// Returns a key that compares planned messages by content, because a plan may be rebuilt with equal elements.
fn build_planned_message_key(planned_message: &Arc<PlannedMessage>) -> impl std::hash::Hash + Eq {
    let restored = match &planned_message.reasoning {
        ReasoningSource::Restored(reply) => Some(reply.id),
        ReasoningSource::AsSent | ReasoningSource::Withheld => None,
    };
    let update = planned_message.update.as_ref().map(|update| {
        (
            &update.inline_text,
            &update.system_text,
            update.effective_preamble.id,
            update.amends_history,
            update.added_tools.iter().map(Arc::as_ptr).collect::<Vec<_>>(),
        )
    });
    (planned_message.message.event_id, std::mem::discriminant(&planned_message.reasoning), restored, update)
}

fn build_field_key(field: &RequestField) -> impl std::hash::Hash + Eq {
    let json = match &field.value {
        RequestFieldValue::Json(json) => Some(json),
        RequestFieldValue::Messages
        | RequestFieldValue::Prompt
        | RequestFieldValue::System
        | RequestFieldValue::Tools => None,
    };
    (&field.key, std::mem::discriminant(&field.value), json)
}

fn encode_field(field: &RequestField) -> (Bytes, record::FieldValueRecord) {
    let value = match redaction::redact_field(field).value {
        RequestFieldValue::Json(json) => record::FieldValueRecord::Json(json.bytes().clone()),
        RequestFieldValue::Messages => record::FieldValueRecord::Messages,
        RequestFieldValue::System => record::FieldValueRecord::System,
        RequestFieldValue::Tools => record::FieldValueRecord::Tools,
        RequestFieldValue::Prompt => record::FieldValueRecord::Prompt,
    };
    (field.key.bytes().clone(), value)
}

fn encode_metadata(wire_message: &WireMessage) -> record::MetadataRecord {
    let metadata = &wire_message.metadata;
    record::MetadataRecord {
        dialect: wire_message.dialect.into(),
        role: metadata.role.into(),
        canonical_hash: metadata.canonical_hash,
        response_fingerprint: metadata
            .response_fingerprint
            .map(|fingerprint| (fingerprint.digest, fingerprint.has_random_call_id)),
        reasoning: metadata
            .reasoning
            .map(|reasoning| (reasoning.text_hash, reasoning.signature_hash, reasoning.prompt_bytes)),
        call_id_hashes: metadata.call_id_hashes.clone(),
        prompt_bytes: metadata.prompt_bytes,
    }
}

fn encode_breakpoints(breakpoints: &[CacheBreakpoint]) -> Vec<record::BreakpointRecord> {
    let encode_breakpoint = |breakpoint: &CacheBreakpoint| record::BreakpointRecord {
        position: breakpoint.position.into(),
        path: breakpoint.path.clone(),
        key: breakpoint.key.bytes().clone(),
        value: breakpoint.value.bytes().clone(),
    };
    breakpoints.iter().map(encode_breakpoint).collect()
}

fn encode_lineage(
    &Lineage {
        root_turn_id,
        preamble_version,
        end_user_hash,
        client_session_hash,
        affinity_key,
        issuer: _,
        relation: _,
        is_parent_verified: _,
    }: &Lineage,
) -> record::LineageRecord {
    record::LineageRecord { root_turn_id, preamble_version, end_user_hash, client_session_hash, affinity_key }
}

fn encode_timestamp(timestamp: Timestamp) -> record::TimestampRecord {
    (timestamp.as_second(), timestamp.subsec_nanosecond())
}
