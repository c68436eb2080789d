//! Tests of the admin pages. A real browser is used where rendering or interaction matters.

mod live;
mod navigation;
mod search;

use std::io::BufReader;
use std::process::{Child, Stdio};

use fantoccini::key::Key;
use serde_json::{Value, json};

use crate::support::browser::Browser;
use crate::support::{MockResponse, MockUpstream, Proxy, build_request, refrain_command, wait_until};

/// Markup that, if unescaped, closes an enclosing attribute, `title` or `pre` and then creates elements.
const MARKUP: &str = r#""'></title></pre><img src=x class=made><script>made=1</script>"#;
const MAX_TAB_PRESSES: usize = 20;

fn start_proxy() -> (MockUpstream, Proxy) {
    let upstream = MockUpstream::start();
    upstream.set_default_handler(|_| MockResponse::chat("Noted."));
    let proxy = Proxy::with_upstream(&upstream.url()).start();
    (upstream, proxy)
}

#[track_caller]
fn assert_no_horizontal_overflow(browser: &Browser) {
    let fits_viewport =
        browser.evaluate("document.documentElement.scrollWidth <= document.documentElement.clientWidth");
    assert_eq!(fits_viewport, true, "{} overflows horizontally", browser.evaluate("location.href"));
}

/// A `refrain demo --pages` process, which is killed on drop.
struct Demo(Child);

impl Demo {
    fn start() -> (Self, String) {
        let mut demo =
            Self(refrain_command().args(["demo", "--pages", "--json"]).stdout(Stdio::piped()).spawn().unwrap());
        let output = serde_json::Deserializer::from_reader(BufReader::new(demo.0.stdout.as_mut().unwrap()));
        let report: Value = output.into_iter().next().unwrap().unwrap();
        (demo, report["pages"].as_str().unwrap().into())
    }
}

impl Drop for Demo {
    fn drop(&mut self) {
        drop(self.0.kill().and_then(|()| self.0.wait()));
    }
}

#[test]
fn demo_pages_link_from_the_overview_to_a_break_and_its_messages() {
    let Some(browser) = Browser::start() else { return };
    let (_demo, url) = Demo::start();
    browser.resize(380, 800);
    browser.open(&url);
    browser.assert_contains(".causes", "A line left the system text");
    browser.save_screenshot("narrow-overview");
    assert_eq!(browser.get_texts(".sessions tbody tr").len(), 8);
    assert_no_horizontal_overflow(&browser);

    browser.click_and_wait(".sessions a");
    browser.assert_contains("h1", "Trace the one-cent difference");
    browser.assert_contains("#r2 summary", "Repaired: clock");
    browser.assert_contains("#r2 pre", "<system-update>\nCurrent time: ");
    browser.assert_contains("#r7 details[open] .finding:first-child .removed", "Ask before you delete a file.");
    browser.assert_contains("#r7", "Advice: Say in a new message");
    browser.assert_contains(".landmark:has(+ #r4)", "Checkpoint “cause found”");
    browser.assert_contains("#r13 summary", "Side request");
    browser.assert_contains("#r14 summary", "Branch");
    browser.assert_contains(".landmark pre", "off by a cent");
    for kind in ["cached", "repaired", "lost", "new"] {
        let width = browser.evaluate(&format!("document.querySelector('.row rect.{kind}').getBBox().width"));
        assert!(width.as_f64().unwrap() > 0.0, "no {kind} tokens are drawn");
    }
    browser.save_screenshot("narrow-timeline");
    assert_no_horizontal_overflow(&browser);

    // The side request's reply exists only on its own branch.
    browser.open(browser.evaluate("document.querySelector('#r13 .facts > a').href").as_str().unwrap());
    browser.assert_contains(".notice", "request #13");
    browser.assert_contains("li:target", "Rounding in order totals");
    assert_no_horizontal_overflow(&browser);
}

#[test]
fn markup_is_escaped_on_every_page() {
    let Some(browser) = Browser::start() else { return };
    let (upstream, proxy) = start_proxy();
    let with_markup = |text: &str| format!("{text}{MARKUP}");
    let call = json!({"id": "call_h3Zq81LkPw0aT5vX", "type": "function", "function": {"name": with_markup("tool"), "arguments": with_markup("arguments")}});
    let reply = json!({"role": "assistant", "content": with_markup("reply"), "reasoning_content": with_markup("thought"), "tool_calls": [call]});
    upstream.enqueue(MockResponse::chat_message(&reply));
    let mut messages = vec![Value::Null, json!({"role": "user", "content": with_markup("task")})];
    for rule in ["old rule", "new rule"] {
        messages[0] =
            json!({"role": "system", "content": format!("{}\n{}", with_markup(rule), "Be exact.\n".repeat(300))});
        let tools = json!([{"type": "function", "function": {"name": with_markup("tool")}}]);
        proxy.send_chat(&json!({"model": with_markup("model"), "messages": messages, "tools": tools})).assert_ok();
        messages.extend([
            reply.clone(),
            json!({"role": "tool", "tool_call_id": call["id"], "content": with_markup("result")}),
        ]);
    }
    proxy.run(["sessions", "checkpoint", "last", "--label", &with_markup("label")]).assert_success();

    let encoded = percent_encoding::utf8_percent_encode(MARKUP, percent_encoding::NON_ALPHANUMERIC);
    for (path, expected_texts) in [
        ("/".into(), &["task", "model"][..]),
        (format!("/sessions?q={encoded}"), &["task", "model"]),
        (format!("/sessions?q=none{encoded}"), &["none"]),
        (format!("/sessions/last/search?q={encoded}"), &["task", "reply", "result"]),
        ("/causes/system-rewritten".into(), &["task"]),
        ("/sessions/last".into(), &["task", "model", "old rule", "new rule", "label"]),
        ("/sessions/last/messages".into(), &["new rule", "task", "tool", "arguments", "reply", "thought", "result"]),
        (format!("/sessions/{encoded}"), &[]),
        (format!("/?period={encoded}"), &[]),
    ] {
        browser.open(&proxy.format_login_url(&path));
        browser.assert_contains("main", "<script>made=1</script>");
        expected_texts.iter().for_each(|text| browser.assert_contains("main", &with_markup(text)));
        assert_eq!(browser.get_texts("script:not([src='/live.js']), .made"), [""; 0], "{path}");
    }
}

#[test]
fn search_and_details_are_usable_by_keyboard() {
    let Some(browser) = Browser::start() else { return };
    let (_upstream, proxy) = start_proxy();
    for question in ["Plan a trip to Évora.", "Sort this list."] {
        proxy.send_chat(&build_request(question)).assert_ok();
    }
    let focused = |property: &str| browser.evaluate(&format!("document.activeElement.{property}"));
    let tab_to = |selector: &str| {
        let reached = (0..MAX_TAB_PRESSES).any(|_| {
            browser.send_keys(&Key::Tab);
            focused(&format!("matches('{selector}')")) == true
        });
        assert!(reached, "Tab never reaches {selector}");
        assert_eq!(browser.evaluate("getComputedStyle(document.activeElement).outlineStyle"), "solid");
    };
    let enter_until = |condition: &str| {
        browser.send_keys(&Key::Enter);
        wait_until(condition, || {
            browser.evaluate(&format!("{condition} && document.readyState == 'complete'")) == true
        });
    };

    browser.open(&proxy.format_login_url("/sessions"));
    browser.send_keys(&Key::Tab);
    assert_eq!(focused("textContent"), "Skip to the content");
    enter_until("document.activeElement.id == 'content'");
    tab_to("input");
    browser.send_keys(" ÉVORA ");
    enter_until("location.search != ''");
    assert_eq!(browser.get_texts(".sessions a"), ["Plan a trip to Évora."]);
    tab_to(".sessions a");
    enter_until("location.pathname != '/sessions'");
    tab_to("#r1 summary");
    enter_until("document.querySelector('#r1 details').open");
}

#[test]
fn admin_token_works_as_basic_auth_and_empty_pages_show_instructions() {
    let upstream = MockUpstream::start();
    let proxy = Proxy::with_upstream(&upstream.url()).env("REFRAIN_ADMIN_TOKEN", "open-sesame").start();
    for path in ["/", "/sessions", "/sessions/last", "/sessions/last/messages"] {
        let response = proxy.get_admin(path).send().assert_error(401, "admin token");
        assert!(response.header("www-authenticate").unwrap().starts_with("Basic "));
    }

    let Some(browser) = Browser::start() else { return };
    browser.open(&proxy.admin_url.replace("://", "://anyone:open-sesame@"));
    browser.assert_contains(".welcome", "refrain demo --pages");
    browser.click_and_wait(".tabs a[href='/sessions']");
    browser.assert_contains(".welcome", "base URL");
    assert_eq!(browser.evaluate("getComputedStyle(document.body).margin"), "0px", "the style sheet is missing");
}

#[test]
fn long_lists_are_paginated() {
    let (_upstream, proxy) = start_proxy();
    let page = |path: &str| proxy.get_admin(path).send().assert_ok().text();
    for index in 0..52 {
        proxy.send_chat(&build_request(&format!("R&D question {index}?"))).assert_ok();
    }
    assert!(page("/sessions?q=r%26d").contains("q=r%26d&#38;page=2"));
    for last in ["/sessions?q=r%26d&page=2", "/sessions/?page=4000000000"] {
        assert!(page(last).contains("51–52 of 52 sessions") && page(last).contains("question 0?"));
    }

    let message = |index: usize| {
        let role = if index.is_multiple_of(2) { "user" } else { "assistant" };
        json!({"role": role, "content": format!("Line {index}.")})
    };
    let mut messages: Vec<_> = (0..4998).map(message).collect();
    messages.push(json!({"role": "user", "content": format!("{}The very end.", "é".repeat(5000))}));
    proxy.send_chat(&json!({"model": "test-model", "messages": messages})).assert_ok();
    let first = page("/sessions/last/messages?page=1");
    assert!(first.contains("1–50 of 5,000 messages") && first.contains("Line 49.") && !first.contains("Line 50."));
    let last = page("/sessions/last/messages");
    assert!(last.contains("Noted.") && !last.contains("The very end."));
    let link = last.split_once("\">Show all of it").unwrap().0.rsplit('"').next().unwrap();
    assert!(page(&format!("/sessions/last/messages{link}")).contains("The very end."));
}

#[test]
fn invalid_urls_get_an_error_page_with_the_same_security_headers() {
    let (_upstream, proxy) = start_proxy();
    proxy.send_chat(&build_request("Hello?")).assert_ok();
    for (path, status, expected) in [
        ("/?period=month", 200, "Reuse over time"),
        ("/?period=year", 400, "`day`, `week`, `month`"),
        ("/sessions?page=two", 400, "page: invalid digit"),
        ("/no-such-page", 404, "no page at this address"),
        ("/causes/nonsense", 404, "unknown variant"),
        ("/sessions/%ff", 404, "Invalid UTF-8"),
        ("/sessions?q=hello&cursor=x", 400, "is not a cursor"),
        ("/sessions/last/messages?request=2", 404, "no request 2"),
        ("/sessions/nonsense", 404, "is not a session id"),
        ("/sessions/last/messages?at=00000000-0000-0000-0000-000000000000", 404, "no such message"),
    ] {
        let reply = proxy.get_admin(path).send();
        assert!(reply.status == status && reply.text().contains(expected), "{path}: {reply:?}");
        assert!(reply.header("content-security-policy").unwrap().starts_with("default-src 'none';"));
        assert_eq!(reply.header("cache-control"), Some("no-store"));
        assert!(reply.text().starts_with("<!doctype html>"));
    }
    let browser_request = || proxy.get_admin("/").header("accept", "text/html,*/*");
    for (request, status, expected) in [
        (browser_request().bearer_token("wrong"), 401, "admin token"),
        (browser_request().header("host", "other.example"), 403, "--allow-host"),
        (proxy.call_admin(http::Method::POST, "/"), 405, "read-only"),
    ] {
        let reply = request.send();
        assert!(reply.status == status && reply.text().starts_with("<!doctype html>"), "{reply:?}");
        assert!(reply.text().contains(expected), "{reply:?}");
    }
}
