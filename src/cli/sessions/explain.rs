//! The output of `refrain sessions explain` and of `refrain sessions export --trace`.

use std::io::{self, Write};
use std::sync::Arc;

use bytes::Bytes;
use serde_json::json;

use super::print::format_quantity;
use crate::cli::explanation::ExplanationPrinter;
use crate::dialect::reply::{ResponseReader, TranslationTarget};
use crate::json::Json;
use crate::profile::UsageRules;
use crate::projection::rebuild_client_body;
use crate::service::SessionExplanation;
use crate::store::Session;
use crate::transcript::{Issuer, Reply, Turn};

pub fn print_explanation(
    SessionExplanation { id, explanation }: &SessionExplanation,
    show_all: bool,
    out: &mut dyn Write,
) -> io::Result<()> {
    let Some(first) = explanation.requests.first() else {
        return writeln!(out, "Session {id} has sent no request yet.");
    };
    let mut printer = ExplanationPrinter::new(out, show_all);
    let requests = format_quantity(explanation.requests.len(), "request");
    printer.print_heading(&format!("Session {id}: {requests} in {}, from {:.0}", first.mode, first.timestamp))?;
    printer.print_requests(explanation)?;
    printer.print_causes(explanation)?;
    printer.print_totals(&explanation.totals)
}

/// Writes one JSON line for each client request that got a reply, which excludes the attempts that refrain retried.
pub fn export_trace(session: &Session, out: &mut dyn Write) -> anyhow::Result<()> {
    session.read(|transcript| {
        let turns = transcript.turns().iter();
        let mut start_ms = None;
        for turn in turns.filter(|turn| turn.lineage.issuer == Issuer::Client) {
            let replies = transcript.replies_to(turn.id);
            let Some((content_type, response)) = build_response_body(turn, replies) else { continue };
            // Only a hash of the client's session header is stored. It distinguishes sessions equally well.
            let headers = turn
                .lineage
                .client_session_hash
                .map_or(json!({}), |thread| json!({"x-session-id": thread.to_string()}));
            let line = json!({
                "t_ms": turn.timestamp.as_millisecond() - *start_ms.get_or_insert(turn.timestamp.as_millisecond()),
                "path": format!("/v1/{}", turn.request.dialect.endpoint_path()),
                "headers": headers,
                "body": String::from_utf8_lossy(&rebuild_client_body(&turn.request)),
                "status": 200,
                "response_content_type": content_type,
                "response": String::from_utf8_lossy(&response),
            });
            writeln!(out, "{line}")?;
        }
        Ok(out.flush()?)
    })
}

/// Builds the content type and the response body, in the client's dialect, that contains `replies`.
fn build_response_body(turn: &Turn, replies: &[Arc<Reply>]) -> Option<(&'static str, Bytes)> {
    let dialect = replies.first()?.message.wire_message.dialect;
    let body = dialect.format().write_stored_replies(replies)?;
    let body = Json::from(body).bytes().clone();
    if dialect == turn.request.dialect {
        return Some(("application/json", body));
    }
    let client = TranslationTarget::for_turn(turn);
    let content_type = if client.is_streaming() { "text/event-stream" } else { "application/json" };
    let mut reader = ResponseReader::new(dialect, UsageRules::default(), Some(client));
    reader.read_body("application/json", &body);
    Some((content_type, reader.take_translation()?))
}
