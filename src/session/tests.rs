use serde_json::{Value, json};
use uuid::Uuid;

use super::*;
use crate::profile::Profile;
use crate::transcript::{Dialect, Role, SessionId};

const MESSAGE_ID: &str = "5d0c7e1a-93b4-4f6e-8a21-0c9f4b7d2e55";

fn import_transcript(file: impl Into<bytes::Bytes>) -> Result<Transcript, SessionError> {
    let file = file.into();
    let text = String::from_utf8_lossy(&file).into_owned();
    let mut unused_ids = (1..).map(Uuid::from_u128).filter(|id| !text.contains(&id.to_string()));
    let mut ids = || unused_ids.next().unwrap();
    let mut transcript = Transcript::default();
    for event in import_session(file, Timestamp::default(), &mut ids)? {
        transcript.append(event);
    }
    Ok(transcript)
}

fn import_and_export(file: impl Into<bytes::Bytes>) -> String {
    let transcript = import_transcript(file).unwrap();
    String::from_utf8(
        export_branch(&transcript, SessionId(Uuid::nil()), &get_current_branch(&transcript).unwrap()).unwrap(),
    )
    .unwrap()
}

fn import_and_project(file: impl Into<bytes::Bytes>) -> Value {
    let transcript = import_transcript(file).unwrap();
    let overrides = Overrides { mode: Some(crate::transcript::Mode::Observe), ..Overrides::default() };
    let body =
        project(&transcript, &get_current_branch(&transcript).unwrap(), &Profile::default(), &overrides).unwrap();
    serde_json::from_slice(&body).unwrap()
}

#[test]
fn all_import_formats_give_the_same_session() {
    let messages = json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Tea?\r\nNow"}]);
    let forms = [
        format!("{messages:#}"),
        format!("{}\n\n{}\n", messages[0], messages[1]),
        format!("{:#}", json!({"messages": messages})),
        import_and_export(messages.to_string()),
    ];
    for form in forms {
        let windows_form = format!("\u{feff}{}", form.replace('\n', "\r\n"));
        assert_eq!(import_and_export(form), import_and_export(messages.to_string()));
        assert_eq!(import_and_export(windows_form), import_and_export(messages.to_string()));
    }
}

#[test]
fn request_body_of_each_dialect_survives_export_and_import() {
    let bodies = [
        json!({"messages": [{"role": "user", "content": "Tea?", "wire": 1}], "tools": [], "model": "m", "seed": 7}),
        json!({"model": "m", "system": [{"type": "text", "text": "Be brief."}], "max_tokens": 9, "messages": [
            {"role": "user", "content": "Tea?"},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "t1", "name": "boil", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t1", "content": "hot"}]},
        ]}),
        json!({"model": "m", "instructions": "Be brief.", "input": [
            {"role": "developer", "content": "Use the kettle."},
            {"type": "message", "id": "msg_1", "role": "user", "content": "Tea?"},
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"},
            {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "boil", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c1", "output": "hot"},
        ]}),
    ];
    for original in bodies {
        let document = import_and_export(original.to_string());
        assert_eq!(import_and_project(document.clone()).to_string(), original.to_string());
        assert_eq!(import_and_export(document.clone()), document);
    }
}

#[test]
fn dialect_is_detected_from_messages() {
    let cases = [
        (json!([{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t"}]}]), Dialect::Messages),
        (json!([{"type": "function_call_output", "call_id": "c", "output": "hot"}]), Dialect::Responses),
        (json!({"input": "Tea?"}), Dialect::Responses),
        (json!({"role": "user", "content": "Tea?"}), Dialect::Chat),
    ];
    for (file, dialect) in cases {
        assert_eq!(
            get_current_branch(&import_transcript(file.to_string()).unwrap()).unwrap().turn.request.dialect,
            dialect,
            "{file}"
        );
    }
    let items = json!([{"type": "function_call_output", "call_id": "c", "output": "hot"}]);
    assert_eq!(import_and_project(json!({"messages": items}).to_string()), json!({"input": items}));
}

#[test]
fn message_id_affects_neither_body_nor_token_estimate() {
    let without_id = json!([{"role": "user", "content": "Tea?"}]).to_string();
    let get_metadata = |file: &String| {
        get_current_branch(&import_transcript(file.clone()).unwrap()).unwrap().messages[0].wire_message.metadata.clone()
    };
    for id in [json!(MESSAGE_ID), json!("message-17"), json!(17)] {
        let with_id = json!([{"id": id, "role": "user", "content": "Tea?"}]).to_string();
        assert_eq!(
            (get_metadata(&with_id), import_and_project(with_id)),
            (get_metadata(&without_id), import_and_project(without_id.clone()))
        );
    }
}

#[test]
fn lone_surrogate_and_number_format_are_preserved() {
    let document = import_and_export(r#"{"temperature": 1.50, "messages": [{"role": "user", "content": "\ud83d"}]}"#);
    assert!(document.contains("1.50") && document.contains(r"\ud83d"), "{document}");
}

#[test]
fn import_error_has_line_number_and_reason() {
    let valid_message = r#"{"role":"user","content":"a"}"#;
    let with_id = format!(r#"{{"id":"{MESSAGE_ID}","role":"user","content":"a"}}"#);
    let cases = [
        (String::new(), 1, "no message"),
        (format!("[\n{valid_message},\n{valid_message}\n{valid_message}]"), 4, "invalid JSON"),
        (format!("[\n{valid_message},\n{valid_message}\n"), 3, "invalid JSON"),
        (format!("{valid_message}\n{{\"role\":\n{valid_message}\n{valid_message}"), 2, "invalid JSON"),
        (format!("{{\"role\":\"user\"\n{valid_message}"), 1, "invalid JSON"),
        (format!("[{valid_message},\n7]"), 2, "JSON object"),
        (format!("{valid_message}\n{{\"role\":\"usr\",\"content\":\"a\"}}"), 2, "`role`"),
        (format!("{valid_message}\n{{\"role\":\"user\",\"content\":5}}"), 2, "`content`"),
        (format!("{valid_message}\n{{\"role\":\"tool\",\"content\":\"a\"}}"), 2, "tool_call_id"),
        (format!("{valid_message}\n{with_id}\n{with_id}"), 3, "on line 2"),
        ("{\"dialect\":\"chat\",\"messages\":[\n{\"role\":\"User\",\"content\":\"a\"}]}".into(), 2, "`role`"),
        ("{\n\"messages\": 3}".into(), 2, "array"),
        (format!("{{\"messages\":[{valid_message}],\n\"dialect\":\"morse\"}}"), 2, "dialect"),
        (
            format!("{{\"messages\":[{valid_message}],\"checkpoints\":[\n{{\"message\":\"{MESSAGE_ID}\"}}]}}"),
            2,
            "not in the file",
        ),
    ];
    for (file, expected_line, expected_text) in cases {
        let Err(SessionError::InvalidImport { line, reason }) = import_transcript(file.clone()) else {
            panic!("{file} was imported")
        };
        assert!(line == expected_line && reason.contains(expected_text), "{file}\ngave line {line}: {reason}");
    }
    assert!(matches!(import_transcript(&b"[\n\"\xe9\"]"[..]), Err(SessionError::InvalidImport { line: 2, .. })));
}

#[test]
fn id_prefix_must_match_exactly_one_id() {
    let lines = format!("{{\"id\":\"{MESSAGE_ID}\",\"role\":\"user\",\"content\":\"a\"}}")
        + &"\n{\"role\":\"user\",\"content\":\"b\"}".repeat(2);
    let transcript = import_transcript(lines).unwrap();
    assert_eq!(resolve_message(&transcript, " 5D0C7E1A93 ").unwrap().message.to_string(), MESSAGE_ID);
    assert!(matches!(resolve_message(&transcript, "0000"), Err(SessionError::Ambiguous(_))));
    assert!(matches!(resolve_message(&transcript, "-"), Err(SessionError::NotFound(_))));
}

#[test]
fn result_is_paired_with_its_call_when_ids_repeat() {
    let build_tool_step = |command: &str| {
        let function = json!({"name": "sh", "arguments": json!({"command": command}).to_string()});
        let call = json!({"role": "assistant", "tool_calls": [{"id": "call_0", "function": function}]});
        format!("{call}\n{}\n", json!({"role": "tool", "tool_call_id": "call_0", "content": "a\nok\nb\nok\nc\nd"}))
    };
    let pattern = GrepQuery { regex: regex::Regex::new("^ok").unwrap(), since: None, lines_before: 1, lines_after: 1 };
    let matches =
        grep_transcript(&import_transcript(build_tool_step("ls") + &build_tool_step("pwd")).unwrap(), &pattern);
    let calls: Vec<_> =
        matches.iter().map(|grep_match| (grep_match.role, &*grep_match.call.as_ref().unwrap().arguments)).collect();
    assert_eq!(calls, [(Role::Tool, r#"{"command":"ls"}"#), (Role::Tool, r#"{"command":"pwd"}"#)]);
    let lines: Vec<_> = matches[0].lines.iter().map(|line| (line.number, line.is_match)).collect();
    assert_eq!(lines, [(1, false), (2, true), (3, false), (4, true), (5, false)]);
}
