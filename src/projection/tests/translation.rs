//! Tests of translating a request to another dialect.

use super::*;

const CHAT: &str = r#"{"model":"m","stream":true,"reasoning_effort":"low","temperature":0.5,"metadata":{"a":"b"},
    "messages":[{"role":"system","content":"s"},
    {"role":"user","content":[{"type":"text","text":"u"},{"type":"image_url","image_url":{"url":"data:image/png;base64,AA=="}}]},
    {"role":"assistant","content":"","reasoning_content":"r","tool_calls":[
    {"id":"a","type":"function","function":{"name":"f","arguments":"{\"z\": 1.50}"}},
    {"id":"b","type":"function","function":{"name":"f","arguments":"{oops"}}]},
    {"role":"tool","tool_call_id":"a","content":"1"},{"role":"tool","tool_call_id":"b","content":""},
    {"role":"user","content":"next"}],
    "tools":[{"type":"function","function":{"name":"f"}}],"parallel_tool_calls":false}"#;

#[test]
fn chat_becomes_messages() {
    let case = build_case(Chat, Messages, "", CHAT);
    case.assert_body(
        r#"{"model":"m","max_tokens":8192,"system":[{"type":"text","text":"s"}],"messages":[
        {"role":"user","content":[{"type":"text","text":"u"},
        {"type":"image","source":{"type":"base64","media_type":"image/png","data":"AA=="}}]},
        {"role":"assistant","content":[{"type":"tool_use","id":"a","name":"f","input":{"z": 1.50}},
        {"type":"tool_use","id":"b","name":"f","input":{"arguments":"{oops"}}]},
        {"role":"user","content":[{"type":"tool_result","tool_use_id":"a","content":"1"},
        {"type":"tool_result","tool_use_id":"b","content":""},{"type":"text","text":"next"}]}],
        "tools":[{"name":"f","input_schema":{"type":"object","properties":{}}}],
        "tool_choice":{"type":"auto","disable_parallel_tool_use":true},
        "thinking":{"type":"adaptive","display":"summarized"},"output_config":{"effort":"low"},"stream":true}"#,
    );
    assert_eq!(case.run_projection().headers, [("anthropic-version".to_owned(), "2023-06-01".to_owned())]);
}

#[test]
fn chat_becomes_stateless_responses() {
    build_case(Chat, Responses, "wire.strip_parameters=['store']", CHAT).assert_body(
        r#"{"model":"m","input":[{"type":"message","role":"system","content":[{"type":"input_text","text":"s"}]},
        {"type":"message","role":"user","content":[{"type":"input_text","text":"u"},
        {"type":"input_image","image_url":"data:image/png;base64,AA==","detail":"auto"}]},
        {"type":"function_call","call_id":"a","name":"f","arguments":"{\"z\": 1.50}"},
        {"type":"function_call","call_id":"b","name":"f","arguments":"{oops"},
        {"type":"function_call_output","call_id":"a","output":"1"},
        {"type":"function_call_output","call_id":"b","output":""},
        {"type":"message","role":"user","content":[{"type":"input_text","text":"next"}]}],
        "tools":[{"type":"function","name":"f","parameters":{"type":"object","properties":{}},"strict":false}],
        "parallel_tool_calls":false,"temperature":0.5,"reasoning":{"effort":"low"},
        "store":false,"include":["reasoning.encrypted_content"],"stream":true,"metadata":{"a":"b"}}"#,
    );
}

#[test]
fn messages_becomes_chat_with_readable_reasoning_only_on_request() {
    let body = r#"{"model":"m","max_tokens":9,"stream":true,"context_management":{},"stop_sequences":["x"],
        "thinking":{"type":"enabled","budget_tokens":5000},"system":[{"type":"text","text":"s"},{"type":"text","text":"t"}],
        "tools":[{"name":"f","input_schema":{"type":"object"},"defer_loading":true}],"tool_choice":{"type":"any"},
        "messages":[{"role":"assistant","content":[{"type":"thinking","thinking":"r","signature":"sealed"},
        {"type":"tool_use","id":"a","name":"f","input":{}}]},
        {"role":"user","content":[{"type":"tool_result","tool_use_id":"a","content":"no","is_error":true},
        {"type":"text","text":"u"}]}]}"#;
    for (rules, reasoning) in [("", ""), ("reasoning.chat='restore'", r#""reasoning_content":"r","#)] {
        build_case(Messages, Chat, rules, body).assert_body(&format!(
            r#"{{"model":"m","messages":[{{"role":"system","content":"s\n\nt"}},
            {{"role":"assistant","content":null,{reasoning}"tool_calls":[
            {{"id":"a","type":"function","function":{{"name":"f","arguments":"{{}}"}}}}]}},
            {{"role":"tool","tool_call_id":"a","content":"[the tool failed]\n\nno"}},{{"role":"user","content":"u"}}],
            "tools":[{{"type":"function","function":{{"name":"f","parameters":{{"type":"object"}}}}}}],
            "tool_choice":"required","max_tokens":9,"stop":["x"],"reasoning_effort":"medium",
            "stream":true,"stream_options":{{"include_usage":true}}}}"#
        ));
    }
}

#[test]
fn namespaced_and_free_form_tools_become_functions() {
    let body = r#"{"instructions":"s","input":[{"role":"developer","content":"d"},{"role":"user","content":"u"},
        {"type":"custom_tool_call","call_id":"a","name":"patch","input":"text"},
        {"role":"user","content":"early"},{"type":"custom_tool_call_output","call_id":"a","output":"1"}],
        "tools":[{"type":"custom","name":"patch"},{"type":"namespace","name":"n","tools":[{"type":"function","name":"f"}]}],
        "tool_choice":{"type":"function","name":"f"}}"#;
    let case = build_case(Responses, Chat, "", body);
    case.assert_field("messages.0", r#"{"role":"system","content":"s\n\nd"}"#);
    case.assert_field("messages.2.tool_calls.0.function.arguments", r#""{\"input\":\"text\"}""#);
    case.assert_field("messages.3.role", r#""tool""#);
    case.assert_field("messages.4.content", r#""early""#);
    case.assert_field("tools.1.function.name", r#""n__f""#);
    case.assert_field("tool_choice.function.name", r#""n__f""#);
}

#[test]
fn a_restored_reply_is_sent_in_full_in_its_original_dialect() {
    let sent = r#"{"role":"user","content":"u"},{"role":"assistant","content":"a"},{"role":"user","content":"v"}"#;
    let reply = r#"{"role":"assistant","content":[{"type":"thinking","thinking":"","signature":"s"},{"type":"text","text":"a"}]}"#;
    build_history_case(Chat, Messages, "", sent)
        .with_planned_message(1, build_restored_reasoning(Messages, reply), None)
        .assert_field("messages.1", reply);
    let other_dialect_case = build_history_case(Chat, Responses, "", sent).with_planned_message(
        1,
        build_restored_reasoning(Messages, reply),
        None,
    );
    other_dialect_case.assert_field("input.1", r#"{"type":"message","role":"assistant","content":"a"}"#);

    let items = [
        r#"{"type":"reasoning","id":"r","encrypted_content":"e"}"#,
        r#"{"type":"message","id":"m","role":"assistant","phase":"commentary","content":[]}"#,
    ];
    let case = build_history_case(Chat, Responses, "", sent).with_planned_message(
        1,
        build_restored_reasoning(Responses, &format!("[{}]", items.join(","))),
        None,
    );
    case.assert_field("input.1", items[0]);
    case.assert_field("input.2", items[1]);
}

#[test]
fn a_messages_history_opens_with_the_user_and_has_no_empty_text() {
    let body = r#"{"tools":[],"tool_choice":"auto","messages":[{"role":"system","content":""},
        {"role":"assistant","content":"a"},{"role":"assistant","content":"\n"},{"role":"user","content":""}]}"#;
    build_case(Chat, Messages, "wire.default_max_tokens=7", body).assert_body(
        r#"{"max_tokens":7,"messages":[{"role":"user","content":[{"type":"text","text":"[conversation continues]"}]},
        {"role":"assistant","content":[{"type":"text","text":"a"}]},
        {"role":"user","content":[{"type":"text","text":"[no content]"}]}]}"#,
    );
}

#[test]
fn parameters_are_translated_to_their_equivalents() {
    let schema = r#""response_format":{"type":"json_schema","json_schema":{"name":"n","schema":{"z":1,"a":2}}}"#;
    let subset = r#""tools":[{"function":{"name":"f"}},{"function":{"name":"g"}}],
        "tool_choice":{"type":"allowed_tools","allowed_tools":{"mode":"required","tools":[{"function":{"name":"g"}}]}}"#;
    let cases = [
        (Chat, Messages, schema, "output_config", r#"{"format":{"type":"json_schema","schema":{"z":1,"a":2}}}"#),
        (Chat, Responses, schema, "text.format", r#"{"type":"json_schema","name":"n","schema":{"z":1,"a":2}}"#),
        (
            Responses,
            Chat,
            r#""text":{"format":{"type":"json_object"}}"#,
            "response_format",
            r#"{"type":"json_object"}"#,
        ),
        (Chat, Messages, r#""stop":"x","n":1,"logprobs":false"#, "stop_sequences", r#"["x"]"#),
        (Chat, Messages, r#""temperature":1.5"#, "temperature", "1"),
        (Chat, Messages, r#""reasoning_effort":"high","max_tokens":4000"#, "thinking.budget_tokens", "3000"),
        (Chat, Messages, r#""reasoning_effort":"none""#, "thinking", r#"{"type":"disabled"}"#),
        (Chat, Messages, subset, "tools.0.name", r#""g""#),
        (Chat, Messages, subset, "tool_choice", r#"{"type":"any"}"#),
        (Chat, Responses, r#""max_completion_tokens":20"#, "max_output_tokens", "20"),
        (
            Messages,
            Responses,
            r#""thinking":{"type":"adaptive","display":"omitted"}"#,
            "reasoning",
            r#"{"effort":"high"}"#,
        ),
    ];
    for (from, to, fields, path, expected) in cases {
        build_case(from, to, "wire.thinking='budget'", &format!(r#"{{{fields},"messages":[]}}"#))
            .assert_field(path, expected);
    }
}

fn build_parameter_case(from: Dialect, to: Dialect, fields: &str) -> ProjectionCase {
    let history_key = if from == Responses { "input" } else { "messages" };
    build_case(from, to, "wire.thinking='adaptive-or-budget'", &format!(r#"{{{fields},"{history_key}":[]}}"#))
}

#[test]
fn parameters_that_the_target_has_are_forwarded() {
    let budget = r#""thinking":{"type":"enabled","budget_tokens":9000}"#;
    let cases = [
        (Messages, Chat, r#""top_k":1"#, "top_k", "1"),
        (Chat, Messages, r#""top_k":1"#, "top_k", "1"),
        (Responses, Chat, r#""seed":0"#, "seed", "0"),
        (Responses, Chat, r#""chat_template_kwargs":{"a":false}"#, "chat_template_kwargs", r#"{"a":false}"#),
        (Messages, Chat, r#""grammar":"g""#, "grammar", r#""g""#),
        (Chat, Responses, r#""store":true"#, "store", "true"),
        (Responses, Chat, r#""metadata":{"a":"b"}"#, "metadata", r#"{"a":"b"}"#),
        (Messages, Chat, r#""metadata":{"user_id":"u"}"#, "user", r#""u""#),
        (Chat, Messages, r#""user":"u""#, "metadata", r#"{"user_id":"u"}"#),
        (Chat, Messages, r#""inference_geo":"us""#, "inference_geo", r#""us""#),
        (Chat, Messages, r#""service_tier":"default""#, "service_tier", r#""standard_only""#),
        (Messages, Responses, r#""service_tier":"standard_only""#, "service_tier", r#""default""#),
        (Chat, Messages, budget, "thinking", r#"{"type":"enabled","budget_tokens":9000}"#),
        (Chat, Messages, budget, "max_tokens", "13096"),
        (Chat, Messages, r#""reasoning":{"max_tokens":2000}"#, "thinking.budget_tokens", "2000"),
        (Chat, Messages, r#""reasoning_effort":"low""#, "thinking.type", r#""adaptive""#),
    ];
    for (from, to, fields, path, expected) in cases {
        let case = build_parameter_case(from, to, fields);
        case.assert_field(path, expected);
        assert!(case.run_projection().omissions.is_empty(), "{fields}");
    }
}

#[test]
fn a_user_id_that_the_target_would_refuse_is_hashed() {
    let long_id = format!(r#""metadata":{{"user_id":"{}"}}"#, "u".repeat(150));
    let cases = [(Messages, Responses, &*long_id, "user"), (Chat, Messages, r#""user":"a@b.c""#, "metadata.user_id")];
    for (from, to, fields, path) in cases {
        let user_id: String =
            build_parameter_case(from, to, fields).project_body().get_path(path).unwrap().deserialize_as().unwrap();
        assert!(user_id.len() == 32 && user_id.chars().all(|c| c.is_ascii_hexdigit()), "{user_id}");
    }
}

#[test]
fn omitted_parameters_are_reported_by_name() {
    let cases = [
        (Chat, Messages, r#""seed":7,"presence_penalty":0,"store":false"#, "seed"),
        (Chat, Messages, r#""temperature":0.5,"top_p":0.9"#, "top_p"),
        (Chat, Messages, r#""reasoning_effort":"low","top_k":5"#, "top_k"),
        (Chat, Responses, r#""frequency_penalty":0.5"#, "frequency_penalty"),
        (Messages, Chat, r#""context_management":{"edits":[1]}"#, "context_management"),
        (Messages, Chat, r#""thinking":{"type":"disabled"}"#, "thinking"),
        (Responses, Chat, r#""reasoning":{"context":"all_turns"}"#, "reasoning.context"),
    ];
    for (from, to, fields, name) in cases {
        let case = build_parameter_case(from, to, fields);
        assert_eq!(case.project_body().get_path(name), None);
        assert_eq!(
            Vec::from_iter(case.run_projection().omissions),
            [crate::projection::Omission::Parameter(name.into())]
        );
    }
}

#[test]
fn a_reasoning_summary_is_requested_only_if_the_client_requested_one() {
    let cases = [
        (Chat, r#""reasoning_effort":"low""#, r#"{"effort":"low"}"#),
        (Chat, r#""reasoning":{"summary":"detailed"}"#, r#"{"summary":"detailed"}"#),
        (Messages, r#""thinking":{"type":"adaptive"}"#, r#"{"effort":"high"}"#),
        (Messages, r#""thinking":{"type":"adaptive","display":"summarized"}"#, r#"{"effort":"high","summary":"auto"}"#),
    ];
    for (from, fields, expected) in cases {
        build_parameter_case(from, Responses, fields).assert_field("reasoning", expected);
    }
}

#[test]
fn untranslatable_features_are_refused_by_name() {
    let prefill = r#""messages":[{"role":"user","content":"u"},{"role":"assistant","content":"a"}]"#;
    let file = r#""messages":[{"role":"user","content":[{"type":"file","file":{"file_id":"f"}}]}]"#;
    let cases = [
        (Chat, Messages, r#""n":2"#, "`n` of 2"),
        (Chat, Responses, r#""logprobs":true"#, "`logprobs`"),
        (Chat, Responses, r#""stop":["x"]"#, "`stop`"),
        (Chat, Messages, r#""web_search_options":{}"#, "`web_search_options`"),
        (Chat, Messages, r#""response_format":{"type":"json_object"}"#, "`json_object`"),
        (Chat, Messages, r#""tool_choice":"required""#, "`tool_choice`"),
        (Chat, Messages, prefill, "prefill"),
        (Chat, Messages, file, "`file_id`"),
        (Responses, Chat, r#""tools":[{"type":"web_search"}]"#, "`web_search`"),
        (Responses, Chat, r#""previous_response_id":"r""#, "`previous_response_id`"),
        (Responses, Messages, r#""input":[{"type":"item_reference","id":"i"}]"#, "`item_reference`"),
        (Messages, Chat, r#""inference_geo":"us""#, "`inference_geo`"),
        (Chat, Messages, r#""json_schema":{"enum":["yes"]}"#, "`json_schema`"),
        (Chat, Responses, r#""logit_bias":{"1":-100}"#, "`logit_bias`"),
        (Chat, Messages, r#""documents":[{"text":"t"}]"#, "`documents`"),
        (Messages, Chat, r#""mcp_servers":[{"url":"u"}]"#, "`mcp_servers`"),
    ];
    let rules = "wire={no_forced_tool=true,no_prefill=true}";
    for (from, to, fields, name) in cases {
        let body = format!(r#"{{"messages":[],{fields}}}"#);
        let refusal = build_case(from, to, rules, &body).try_project().unwrap_err();
        assert!(refusal.0.contains(name), "{refusal}");
        assert!(build_case(from, from, rules, &body).try_project().is_ok());
    }
}

#[test]
fn audio_is_replaced_only_in_older_history() {
    let sent = r#"{"role":"user","content":[{"type":"input_audio","input_audio":{"data":"AA==","format":"wav"}}]}"#;
    assert!(build_history_case(Chat, Messages, "", sent).try_project().unwrap_err().0.contains("audio"));
    let later = r#"{"role":"assistant","content":"a"},{"role":"user","content":"u"}"#;
    let case = build_history_case(Chat, Messages, "", &format!("{sent},{later}"));
    case.assert_field("messages.0.content.0.text", r#""[audio omitted: this model can't read it]""#);
    assert_eq!(case.run_projection().repairs, [Repair::PartReplaced]);
}
