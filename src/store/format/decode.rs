//! Decodes stored records into events.

use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use serde::de::DeserializeOwned;

use super::record::{self, RecordLink};
use super::{Blob, BlobMap, StoreError, StoreResult, build_decode_error, decode_record, from_json};
use crate::json::Json;
use crate::transcript::{
    BytePatch, CacheBreakpoint, CachePlan, ClientRequest, Compaction, Digest, Event, Lineage, Message, MessageId,
    MessageMetadata, Plan, PlannedMessage, PromptPreamble, PromptUpdate, ReasoningMetadata, ReasoningSource,
    RenderCache, Reply, RequestField, RequestFieldValue, ResponseFingerprint, Serialization, SessionCommand, Tool,
    Transcript, Turn, TurnKind, WireMessage,
};

/// Decodes the events in `data` and appends them to `transcript`, which must contain the session's earlier events.
pub fn decode_events(data: &[u8], transcript: &mut Transcript, blobs: &BlobMap) -> StoreResult<()> {
    for record in decode_record::<Vec<record::EventRecord>>(data)? {
        let event = EventDecoder { transcript, blobs }.decode_event(record)?;
        transcript.append(event);
    }
    Ok(())
}

pub fn decode_blob(data: &[u8]) -> StoreResult<Blob> {
    Ok(match decode_record(data)? {
        record::BlobRecord::Message(metadata, json) => {
            Blob::Message(build_wire_message(metadata, Serialization::Full(Json::from_validated(json))))
        }
        record::BlobRecord::Tool { dialect, json, name, canonical_hash, has_credential } => {
            let (json, render_cache) = (Json::from_validated(json), RenderCache::default());
            Blob::Tool(Arc::new(Tool {
                dialect: dialect.into(),
                json,
                name,
                canonical_hash,
                has_credential,
                render_cache,
            }))
        }
    })
}

struct EventDecoder<'a> {
    transcript: &'a Transcript,
    blobs: &'a BlobMap,
}

impl EventDecoder<'_> {
    fn decode_event(&self, record: record::EventRecord) -> StoreResult<Event> {
        Ok(match record {
            record::EventRecord::Message(message) => Event::Message(self.decode_message(message)?),
            record::EventRecord::Preamble(preamble) => Event::Preamble(self.decode_preamble(preamble)?),
            record::EventRecord::Turn(turn) => Event::Turn(self.decode_turn(*turn, CachePlan::default())?),
            record::EventRecord::TurnWithCachePlan(turn, cache_plan) => {
                Event::Turn(self.decode_turn(*turn, from_json(&cache_plan)?)?)
            }
            record::EventRecord::Reply(reply) => Event::Reply(self.decode_reply(reply)?),
            record::EventRecord::Failure(failure) => Event::Failure(Arc::new(from_json(&failure)?)),
            record::EventRecord::Compaction(compaction) => Event::Compaction(self.decode_compaction(compaction)?),
            record::EventRecord::Command { id, timestamp, action } => Event::Command(Arc::new(SessionCommand {
                id,
                timestamp: decode_timestamp(timestamp)?,
                action: from_json(&action)?,
            })),
        })
    }

    fn resolve_link<R, T>(
        &self,
        link: RecordLink<R>,
        decode_inline: fn(&Self, R) -> StoreResult<Arc<T>>,
        extract: fn(&Event) -> Option<&Arc<T>>,
    ) -> StoreResult<Arc<T>> {
        match link {
            RecordLink::Event(id) => {
                self.transcript.get_event(id).and_then(extract).cloned().ok_or_else(build_dangling_reference_error)
            }
            RecordLink::Inline(record) => decode_inline(self, *record),
        }
    }

    fn resolve_message(&self, link: RecordLink<record::MessageRecord>) -> StoreResult<Arc<Message>> {
        self.resolve_link(link, Self::decode_message, |event| match event {
            Event::Message(message) => Some(message),
            Event::Reply(reply) => Some(&reply.message),
            _ => None,
        })
    }

    fn resolve_preamble(&self, link: RecordLink<record::PreambleRecord>) -> StoreResult<Arc<PromptPreamble>> {
        self.resolve_link(link, Self::decode_preamble, |event| {
            if let Event::Preamble(found) = event { Some(found) } else { None }
        })
    }

    fn resolve_reply(&self, link: RecordLink<record::ReplyRecord>) -> StoreResult<Arc<Reply>> {
        self.resolve_link(
            link,
            Self::decode_reply,
            |event| if let Event::Reply(found) = event { Some(found) } else { None },
        )
    }

    fn resolve_compaction(&self, link: RecordLink<record::CompactionRecord>) -> StoreResult<Arc<Compaction>> {
        self.resolve_link(link, Self::decode_compaction, |event| {
            if let Event::Compaction(found) = event { Some(found) } else { None }
        })
    }

    fn decode_message(
        &self,
        record::MessageRecord { event_id, id, wire_message }: record::MessageRecord,
    ) -> StoreResult<Arc<Message>> {
        let id = id.unwrap_or(MessageId(event_id.0));
        Ok(Arc::new(Message { event_id, id, wire_message: self.decode_wire_message(wire_message)? }))
    }

    fn decode_wire_message(&self, record: record::WireMessageRecord) -> StoreResult<Arc<WireMessage>> {
        match record {
            record::WireMessageRecord::Blob(id) => match self.blobs.get(&id) {
                Some(Blob::Message(message)) => Ok(message.clone()),
                _ => Err(build_dangling_reference_error()),
            },
            record::WireMessageRecord::Full(metadata, json) => {
                Ok(build_wire_message(metadata, Serialization::Full(Json::from_validated(json))))
            }
            record::WireMessageRecord::Patched(metadata, base, patches) => {
                let patches = patches
                    .into_iter()
                    .map(|(start, end, replacement)| BytePatch { range: start..end, replacement })
                    .collect();
                Ok(build_wire_message(
                    metadata,
                    Serialization::Patched { base: self.decode_wire_message(*base)?, patches },
                ))
            }
        }
    }

    fn resolve_tool(&self, id: Digest) -> StoreResult<Arc<Tool>> {
        match self.blobs.get(&id) {
            Some(Blob::Tool(tool)) => Ok(tool.clone()),
            _ => Err(build_dangling_reference_error()),
        }
    }

    fn decode_preamble(&self, record: record::PreambleRecord) -> StoreResult<Arc<PromptPreamble>> {
        let base = record.base_id.map(|id| self.resolve_preamble(RecordLink::Event(id))).transpose()?;
        Ok(Arc::new(PromptPreamble {
            id: record.id,
            system: record
                .system
                .into_iter()
                .map(|message| self.decode_wire_message(message))
                .collect::<StoreResult<_>>()?,
            is_system_top_level: record.is_system_top_level,
            render_cache: RenderCache::default(),
            tools: record.tools.apply_to_slice(base.as_ref().map(|base| &base.tools), |id| self.resolve_tool(id))?,
        }))
    }

    fn decode_turn(&self, record: record::TurnRecord, cache_plan: CachePlan) -> StoreResult<Arc<Turn>> {
        let parent = record.parent_id.and_then(|id| self.transcript.get_turn(id));
        let (issuer, relation) = TurnKind::from(record.kind).into_parts();
        let is_parent_verified = record.is_parent_verified;
        let lineage = match record.lineage {
            Some(record::LineageRecord {
                root_turn_id,
                preamble_version,
                end_user_hash,
                client_session_hash,
                affinity_key,
            }) => Lineage {
                issuer,
                relation,
                is_parent_verified,
                root_turn_id,
                preamble_version,
                end_user_hash,
                client_session_hash,
                affinity_key,
            },
            None => Lineage {
                issuer,
                relation,
                is_parent_verified,
                ..parent.ok_or_else(build_dangling_reference_error)?.lineage
            },
        };
        let request = self.decode_request(record.request, parent.map(|parent| &parent.request))?;
        Ok(Arc::new(Turn {
            id: record.id,
            parent_id: record.parent_id,
            timestamp: decode_timestamp(record.timestamp)?,
            lineage,
            plan: self.decode_plan(record.plan, cache_plan, &request, parent.map(|parent| &parent.plan))?,
            request,
            target: decode_or_inherit(record.target, parent.map(|parent| &parent.target))?,
            options: decode_or_inherit(record.options, parent.map(|parent| &parent.options))?,
            // A report does not affect projection, so one with a variant from a later version must not make the
            // session undecodable.
            report: from_json(&record.report).unwrap_or_default(),
        }))
    }

    fn decode_request(
        &self,
        record: record::RequestRecord,
        parent: Option<&ClientRequest>,
    ) -> StoreResult<ClientRequest> {
        Ok(ClientRequest {
            dialect: record.dialect.into(),
            fields: record
                .fields
                .apply_to_slice(parent.map(|parent| &parent.fields), |record| Ok(decode_field(record)))?,
            preamble: self.resolve_preamble(record.preamble)?,
            messages: record
                .messages
                .apply_to_list(parent.map(|parent| &parent.messages), |link| self.resolve_message(link))?,
            prefix_hash: record.prefix_hash,
            breakpoints: decode_breakpoints(record.breakpoints),
        })
    }

    fn decode_plan(
        &self,
        record: record::PlanRecord,
        cache: CachePlan,
        request: &ClientRequest,
        parent: Option<&Plan>,
    ) -> StoreResult<Plan> {
        Ok(Plan {
            preamble: self.resolve_preamble(record.preamble)?,
            messages: record
                .messages
                .apply_to_list(parent.map(|parent| &parent.messages), |message| self.decode_planned_message(message))?,
            prefix_hash: record.prefix_hash,
            reused_message_count: record.reused_message_count,
            accumulated_overhead_tokens: record.accumulated_overhead_tokens,
            breakpoints: record.breakpoints.map_or_else(|| request.breakpoints.clone(), decode_breakpoints),
            allowed_tools: record.allowed_tools,
            compaction: record.compaction.map(|link| self.resolve_compaction(link)).transpose()?,
            cache,
        })
    }

    fn decode_planned_message(&self, record: record::PlannedMessageRecord) -> StoreResult<Arc<PlannedMessage>> {
        let reasoning = match record.reasoning {
            record::ReasoningSourceRecord::AsSent => ReasoningSource::AsSent,
            record::ReasoningSourceRecord::Restored(link) => ReasoningSource::Restored(self.resolve_reply(link)?),
            record::ReasoningSourceRecord::Withheld => ReasoningSource::Withheld,
        };
        let update = record.update.map(|update| self.decode_update(*update)).transpose()?;
        Ok(Arc::new(PlannedMessage::new(self.resolve_message(record.message)?, reasoning, update)))
    }

    fn decode_update(
        &self,
        record::PromptUpdateRecord { inline_text, system_text, added_tools, effective_preamble, amends_history }: record::PromptUpdateRecord,
    ) -> StoreResult<PromptUpdate> {
        let added_tools = added_tools.into_iter().map(|id| self.resolve_tool(id)).collect::<StoreResult<_>>()?;
        Ok(PromptUpdate {
            inline_text,
            system_text,
            added_tools,
            effective_preamble: self.resolve_preamble(effective_preamble)?,
            amends_history,
        })
    }

    fn decode_reply(&self, record: record::ReplyRecord) -> StoreResult<Arc<Reply>> {
        Ok(Arc::new(Reply {
            id: record.id,
            turn_id: record.turn_id,
            timestamp: decode_timestamp(record.timestamp)?,
            message: self.resolve_message(record.message)?,
            finish_status: record.finish_status.into(),
            usage: from_json(&record.usage)?,
            response_id: record.response_id,
            quote_hashes: record.quote_hashes,
        }))
    }

    fn decode_compaction(&self, record: record::CompactionRecord) -> StoreResult<Arc<Compaction>> {
        Ok(Arc::new(Compaction {
            id: record.id,
            timestamp: decode_timestamp(record.timestamp)?,
            summary: self.resolve_message(record.summary)?,
            first_message_id: record.first_message_id,
            last_message_id: record.last_message_id,
            keep_recent: record.keep_recent,
            prefix_hash: record.prefix_hash,
            truncated_results: record
                .truncated_results
                .into_iter()
                .map(|link| self.resolve_message(link))
                .collect::<StoreResult<_>>()?,
        }))
    }
}

/// Decodes `json`, or returns `parent_value` if the record omits the value.
fn decode_or_inherit<T: Clone + DeserializeOwned>(json: Option<Bytes>, parent_value: Option<&T>) -> StoreResult<T> {
    json.map_or_else(|| parent_value.cloned().ok_or_else(build_dangling_reference_error), |json| from_json(&json))
}

fn build_wire_message(record: record::MetadataRecord, serialization: Serialization) -> Arc<WireMessage> {
    let metadata = MessageMetadata {
        role: record.role.into(),
        canonical_hash: record.canonical_hash,
        response_fingerprint: record
            .response_fingerprint
            .map(|(digest, has_random_call_id)| ResponseFingerprint { digest, has_random_call_id }),
        reasoning: record.reasoning.map(|(text_hash, signature_hash, prompt_bytes)| ReasoningMetadata {
            text_hash,
            signature_hash,
            prompt_bytes,
        }),
        call_id_hashes: record.call_id_hashes,
        prompt_bytes: record.prompt_bytes,
    };
    Arc::new(WireMessage { dialect: record.dialect.into(), serialization, metadata })
}

fn decode_field((key, value): (Bytes, record::FieldValueRecord)) -> RequestField {
    let value = match value {
        record::FieldValueRecord::Json(json) => RequestFieldValue::Json(Json::from_validated(json)),
        record::FieldValueRecord::Messages => RequestFieldValue::Messages,
        record::FieldValueRecord::System => RequestFieldValue::System,
        record::FieldValueRecord::Tools => RequestFieldValue::Tools,
        record::FieldValueRecord::Prompt => RequestFieldValue::Prompt,
    };
    RequestField { key: Json::from_validated(key), value }
}

fn decode_breakpoints(records: Vec<record::BreakpointRecord>) -> Vec<CacheBreakpoint> {
    let decode_breakpoint = |record::BreakpointRecord { position, path, key, value }| CacheBreakpoint {
        position: position.into(),
        path,
        key: Json::from_validated(key),
        value: Json::from_validated(value),
    };
    records.into_iter().map(decode_breakpoint).collect()
}

fn decode_timestamp((second, nanosecond): record::TimestampRecord) -> StoreResult<Timestamp> {
    Timestamp::new(second, nanosecond).map_err(build_decode_error)
}

fn build_dangling_reference_error() -> StoreError {
    build_decode_error("it refers to an event or blob that does not exist")
}
