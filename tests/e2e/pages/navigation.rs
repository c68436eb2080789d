//! Links from a cause to a request, its diff and its messages, and the titles in lists.

use serde_json::{Value, json};

use super::start_proxy;
use crate::support::browser::Browser;
use crate::support::{MockResponse, Proxy, build_request};

/// Sends three requests. The second rewrites the first `changed_count` rules, and the third rewrites the task.
fn send_conversation(proxy: &Proxy, task: &str, rule_count: usize, changed_count: usize) {
    let build_system = |changed_count: usize| {
        let get_verb = |index| if index < changed_count { "sold" } else { "kept" };
        let rules: String =
            (0..rule_count).map(|index| format!("{task} Crate {index} must be {}.\n", get_verb(index))).collect();
        json!({"role": "system", "content": rules})
    };
    let mut messages = vec![build_system(0), json!({"role": "user", "content": task})];
    for step in 0..3 {
        match step {
            1 => messages[0] = build_system(changed_count),
            2 => messages[3]["content"] = json!("An edited question."),
            _ => {}
        }
        let response = proxy.send_chat(&json!({"model": "test-model", "messages": messages})).assert_ok().json();
        messages.push(response["choices"][0]["message"].clone());
        messages.push(json!({"role": "user", "content": format!("Original question {step}.")}));
    }
}

#[test]
fn a_cause_leads_to_the_costliest_request_with_its_whole_diff_and_its_own_messages() {
    let Some(browser) = Browser::start() else { return };
    let (upstream, proxy) = start_proxy();
    upstream.set_default_handler(|_| {
        MockResponse::chat(&format!("The receipt is {}, and it is final.", uuid::Uuid::new_v4()))
    });
    for (task, rule_count) in [("Medium.", 400), ("Large.", 800), ("Small.", 200)] {
        send_conversation(&proxy, task, rule_count, 30);
    }
    browser.open(&proxy.format_login_url("/sessions"));
    assert_eq!(browser.get_texts(".sessions a"), ["Small.", "Large.", "Medium."]);
    browser.click_and_wait(".switch a[href$='sort=loss']");
    assert_eq!(browser.get_texts(".sessions a"), ["Large.", "Medium.", "Small."]);
    browser.save_screenshot("sessions");

    browser.click_and_wait(".brand");
    browser.click_and_wait(".causes a");
    assert_eq!(browser.get_texts("#costliest-sessions a"), ["Large.", "Medium.", "Small."]);
    assert_eq!(browser.get_texts("#costliest-requests a"), ["#2 in Large.", "#2 in Medium.", "#2 in Small."]);
    browser.save_screenshot("cause");

    browser.click_and_wait("#costliest-requests a");
    browser.assert_contains("li:target details[open] .diff", "24 more lines removed");
    browser.click_and_wait("#requests .switch a[href$='sort=loss']");
    assert_eq!(browser.evaluate("document.querySelector('.timeline > li').id"), "r2");
    browser.click_and_wait("#r2 a[href*='diff=']");
    assert_eq!((browser.get_texts("#r2 .removed").len(), browser.get_texts("#r2 .added").len()), (30, 30));
    assert_eq!(browser.get_texts("#r2 a[href*='diff='], #r2 .remark"), [""; 0]);
    browser.save_screenshot("diff");

    browser.click_and_wait("#r2 .facts > a");
    browser.assert_contains(".notice", "request #2");
    assert_eq!(browser.get_texts(".user .said"), ["Large.", "Original question 0."]);
    browser.save_screenshot("request-messages");
    browser.click_and_wait(".notice a:last-child");
    assert_eq!(browser.get_texts(".user .said"), ["Large.", "An edited question.", "Original question 1."]);
}

#[test]
fn a_sub_agent_s_system_prompt_can_be_shown_in_full() {
    let Some(browser) = Browser::start() else { return };
    let (upstream, proxy) = start_proxy();
    let task = "Survey how discounts are computed in the pricing module, and report every rounding rule that you find.";
    let function = json!({"name": "delegate", "arguments": json!({"prompt": task}).to_string()});
    let call = json!({"id": "call_h3Zq81LkPw0aT5vX", "type": "function", "function": function});
    upstream.enqueue(MockResponse::chat_message(&json!({"role": "assistant", "content": null, "tool_calls": [call]})));
    proxy.send_chat(&build_request("Fix the totals.")).assert_ok();
    let system = format!("{}The last rule.", "Report, and change nothing.\n".repeat(200));
    let messages = json!([{"role": "system", "content": system}, {"role": "user", "content": task}]);
    let response = proxy.send_chat(&json!({"model": "test-model", "messages": messages})).assert_ok();

    for query in ["request=2".into(), format!("at={}", response.header("x-refrain-message").unwrap())] {
        browser.open(&proxy.format_login_url(&format!("/sessions/last/messages?{query}")));
        browser.assert_contains("h1", "Fix the totals.");
        browser.click(".messages summary");
        browser.click_and_wait(".messages details a");
        browser.assert_contains("li:target details[open]", "The last rule.");
    }
}

#[test]
fn a_title_is_the_user_s_task() {
    let (_upstream, proxy) = start_proxy();
    let task = "Fix the totals.";
    // The texts alternate between the user and the assistant. An empty text is omitted.
    for texts in [
        &["# Rules for /repo\n\n<RULES>\nRun the tests.\n</RULES>", "", "<cwd>/repo</cwd>", "", task][..],
        &[task, "", "# Rules for /repo\n\n<RULES>\nRun the tests.\n</RULES>"],
        &["An example request.", "An example reply.", "Fix the totals.\n\n# Format\n\nUse diffs."],
        &["Generate a title for this conversation:", "", "\"Fix the totals.\""],
        &["<task>\nFix the totals.\n</task>\n<environment_details>Linux</environment_details>"],
        &[r#"[{"id": 1, "kind": "user", "text": "Fix the totals."}]"#],
    ] {
        let roles = ["user", "assistant"].into_iter().cycle();
        let messages = roles.zip(texts).filter(|(_, text)| !text.is_empty());
        let messages: Vec<Value> = messages.map(|(role, text)| json!({"role": role, "content": text})).collect();
        proxy.send_chat(&json!({"model": "test-model", "messages": messages})).assert_ok();
        assert_eq!(proxy.get_admin("/api/sessions").send().json()[0]["title"], task, "{texts:?}");
    }
}
