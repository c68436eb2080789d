//! Tests of the dialect-neutral form of messages and tools.

use super::{parse_json, parse_test_message};
use crate::dialect::{
    Attachment, AttachmentSource, ContentPart, FunctionDefinition, ReasoningBlock, ToolCall, ToolResult,
    UnsupportedFeatureError, read,
};
use crate::transcript::Dialect::{self, Chat, Messages, Responses};
use crate::transcript::MediaType;

fn read_parts(dialect: Dialect, source: &str) -> Vec<ContentPart> {
    read::read_neutral_content(&parse_test_message(dialect, source)).parts
}

fn read_functions(dialect: Dialect, source: &str) -> Result<Vec<FunctionDefinition>, UnsupportedFeatureError> {
    read::list_functions(&read::parse_tool(dialect, parse_json(source)))
}

#[test]
fn attachments_are_parsed_in_every_format() {
    let build_inline_source =
        |media_type: &str| AttachmentSource::Base64 { media_type: media_type.into(), data: "A/B".into() };
    for (part, media, source) in [
        (
            r#"{"type":"image_url","image_url":{"url":"data:image\/png;base64,A\/B"}}"#,
            MediaType::Image,
            build_inline_source("image/png"),
        ),
        (
            r#"{"type":"image_url","image_url":"https://a.test/b,c"}"#,
            MediaType::Image,
            AttachmentSource::Url("https://a.test/b,c".into()),
        ),
        (
            r#"{"type":"image","source":{"media_type":"image/gif","data":"A/B"}}"#,
            MediaType::Image,
            build_inline_source("image/gif"),
        ),
        (
            r#"{"type":"input_audio","input_audio":{"format":"wav","data":"A/B"}}"#,
            MediaType::Audio,
            build_inline_source("audio/wav"),
        ),
        (
            r#"{"type":"input_file","file_data":"data:text/csv;a=b;base64,A/B"}"#,
            MediaType::File,
            build_inline_source("text/csv"),
        ),
        (r#"{"type":"file","file":{"file_id":"f"}}"#, MediaType::File, AttachmentSource::FileId("f".into())),
    ] {
        let expected = ContentPart::Attachment(Attachment { media, source, filename: None, detail: None });
        assert_eq!(read_parts(Chat, &format!(r#"{{"role":"user","content":[{part}]}}"#)), [expected]);
    }
}

#[test]
fn an_assistant_message_gives_its_parts_in_order() {
    let assistant_items = r#"[{"type":"reasoning","summary":[{"text":"r"}],"encrypted_content":"s"},
        {"role":"assistant","content":[{"type":"output_text","text":""},{"type":"refusal","refusal":"no"}]},
        {"type":"custom_tool_call","call_id":"c","namespace":"n","name":"f","input":"x"},{"type":"web_search_call"}]"#;
    let expected = [
        ContentPart::Reasoning(ReasoningBlock { text: Some("r".into()), signature: Some("s".into()) }),
        ContentPart::Refusal("no".into()),
        ContentPart::Call(ToolCall { id: "c".into(), name: "n__f".into(), arguments: r#"{"input":"x"}"#.into() }),
        ContentPart::Foreign { kind: "web_search_call".into(), json: parse_json(r#"{"type":"web_search_call"}"#) },
    ];
    assert_eq!(read_parts(Responses, assistant_items), expected);
}

#[test]
fn results_are_equal_across_dialects_and_legacy_calls_pair_by_name() {
    let result = [ContentPart::Result(ToolResult {
        call_id: "f".into(),
        parts: vec![ContentPart::Text("o".into())],
        is_error: false,
    })];
    assert_eq!(read_parts(Chat, r#"{"role":"tool","tool_call_id":"f","content":"o"}"#), result);
    assert_eq!(read_parts(Chat, r#"{"role":"function","name":"f","content":"o"}"#), result);
    assert_eq!(read_parts(Responses, r#"[{"type":"function_call_output","call_id":"f","output":"o"}]"#), result);
    let block = r#"{"role":"user","content":[{"type":"tool_result","tool_use_id":"f","content":"o"}]}"#;
    assert_eq!(read_parts(Messages, block), result);
    let call = ContentPart::Call(ToolCall { id: "f".into(), name: "f".into(), arguments: "{}".into() });
    assert_eq!(read_parts(Chat, r#"{"role":"assistant","function_call":{"name":"f","arguments":"{}"}}"#), [call]);
}

#[test]
fn a_function_is_the_same_in_every_dialect() {
    let chat = read_functions(Chat, r#"{"type":"function","function":{"name":"f","description":"d","parameters":{}}}"#);
    assert_eq!(chat, read_functions(Messages, r#"{"type":"custom","name":"f","description":"d","input_schema":{}}"#));
    assert_eq!(chat, read_functions(Responses, r#"{"type":"function","name":"f","description":"d","parameters":{}}"#));
    assert_eq!(chat.unwrap()[0].parameters, Some(parse_json("{}")));
}

#[test]
fn namespaces_and_free_form_tools_become_functions() {
    let long_name = "x.".repeat(40);
    let namespace = format!(
        r#"{{"type":"namespace","name":"n","description":"Files.","tools":[
        {{"type":"custom","name":"patch","format":{{"type":"grammar","syntax":"lark","definition":"start: X"}}}},
        {{"type":"function","name":"{long_name}1"}},{{"type":"function","name":"{long_name}2"}}]}}"#
    );
    let [patch, first, second] = &read_functions(Responses, &namespace).unwrap()[..] else { panic!("three functions") };
    assert_eq!((&*patch.name, patch.declaration.is_free_form), ("n__patch", true));
    assert_eq!(patch.description, Some("Files.\n\n`input` must follow this lark grammar:\nstart: X".into()));
    assert!(first.name != second.name && first.name.len() == 64 && !first.name.contains('.'));
    assert_eq!(read::flatten_name(None, &first.name), first.name);
}

#[test]
fn a_hosted_tool_is_refused_by_name() {
    assert!(read_functions(Responses, r#"{"type":"web_search"}"#).unwrap_err().0.contains("`web_search`"));
    assert!(read_functions(Messages, r#"{"type":"bash_20250124","name":"bash"}"#).unwrap_err().0.contains("`bash`"));
}
