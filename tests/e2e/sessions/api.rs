//! Tests of the admin API.

use http::Method;
use serde_json::json;

use super::{SessionFixture, collect_field, run_sessions};
use crate::support::{MockResponse, MockUpstream, Proxy, RequestBuilder, build_request};

fn build_api_request(proxy: &Proxy, method: Method, path: &str) -> RequestBuilder {
    proxy.call_admin(method, &format!("/api{path}"))
}

#[test]
fn api_responses_match_the_cli_output() {
    let fixture = SessionFixture::with_steps(2);
    let (proxy, session) = (&fixture.proxy, &fixture.session);
    let post = |action: &str| build_api_request(proxy, Method::POST, &format!("/sessions/{}/{action}", &session[..8]));

    let checkpoint = post("checkpoints").json(&json!({"at": fixture.reply_ids[0], "label": "bisque"})).send();
    assert_eq!((checkpoint.status, &checkpoint.json()["position"]), (201, &json!(2)));
    assert_eq!(post("compact").send().status, 202);
    let pairs: [(&str, &[&str]); 6] = [
        ("/sessions", &["list"]),
        ("/sessions/last", &["show", session]),
        ("/sessions/last/export", &["export", session]),
        ("/sessions/last/project?profile=groq&keep_recent=1", &["project", session, "--profile", "groq"]),
        ("/sessions/last/checkpoints", &["checkpoint", session, "--list"]),
        ("/grep?pattern=PEAK&ignore_case=true&context=1", &["grep", "-i", "PEAK", "-C1"]),
    ];
    for (path, args) in pairs {
        let printed = run_sessions(proxy, &[args, &["--json"]].concat()).json();
        assert_eq!(build_api_request(proxy, Method::GET, path).send().assert_ok().json(), printed, "{path}");
    }

    assert_eq!(post("rewind").json(&json!({"to": "bisque"})).send().assert_ok().json()["label"], "bisque");
    let exported = fixture.run_on_session("export", &[]).json();
    assert_eq!(collect_field(&exported["messages"], "id").last(), Some(&fixture.reply_ids[0]));
    let fork = post("fork").send();
    let import =
        build_api_request(proxy, Method::POST, &format!("/sessions?tenant_of={session}")).json(&exported).send();
    assert_eq!((fork.status, import.status), (201, 201));

    let fork = format!("/sessions/{}", fork.json()["id"].as_str().unwrap());
    assert_eq!(build_api_request(proxy, Method::DELETE, &fork).send().assert_ok().json()["deleted"], 1);
    build_api_request(proxy, Method::GET, &fork).send().assert_error(404, "no session");
    assert_eq!(
        build_api_request(proxy, Method::DELETE, "/sessions/last/tenant").send().assert_ok().json()["deleted"],
        2
    );
}

#[test]
fn invalid_requests_get_json_errors_with_matching_statuses() {
    let fixture = SessionFixture::with_steps(1);
    let send = |method, path: &str, body: &str| build_api_request(&fixture.proxy, method, path).json(body).send();
    let system = collect_field(&fixture.run_on_session("export", &[]).json()["messages"], "id").remove(0);
    fixture.proxy.launch.write_file("own.toml", "extends = \"groq\"\n");

    send(Method::POST, "/sessions", "[\n{]").assert_error(400, "line 2");
    send(Method::GET, "/sessions?limit=many", "").assert_error(400, "limit");
    send(Method::GET, "/grep?pattern=(", "").assert_error(400, "unclosed");
    send(Method::GET, "/sessions/last/project?profile=own.toml", "").assert_error(400, "unknown profile");
    send(Method::POST, "/sessions/last/rewind", "").assert_error(400, "`to`");
    send(Method::POST, "/sessions/last/fork?at=last", "").assert_error(400, "JSON body");
    send(Method::POST, "/sessions/last/fork", r#"{"at": "nowhere"}"#).assert_error(404, "nowhere");
    send(Method::POST, "/sessions/last/fork", &json!({"at": system}).to_string()).assert_error(422, "system text");
    send(Method::PUT, "/sessions/last", "").assert_error(405, "method");
    send(Method::GET, "/nothing", "").assert_error(404, "route");
}

#[test]
fn api_requires_the_admin_token_and_returns_no_credentials() {
    let upstream = MockUpstream::start();
    upstream.enqueue(MockResponse::chat("Cone six."));
    let proxy = Proxy::with_upstream(&upstream.url()).args(["--admin-token", "open-sesame-0123456789"]).start();
    let mut body = build_request("Which cone?");
    body["api_key"] = "sk-in-the-body".into();
    proxy.send_chat(&body).assert_ok();

    build_api_request(&proxy, Method::GET, "/sessions").send().assert_error(401, "token");
    build_api_request(&proxy, Method::DELETE, "/sessions/last").send().assert_error(401, "token");
    for path in ["export", "project", "project?turn=1", "project?mode=observe"] {
        let request = build_api_request(&proxy, Method::GET, &format!("/sessions/last/{path}"));
        let text = request.bearer_token("open-sesame-0123456789").send().assert_ok().text();
        assert!(text.contains("Which cone?") && !text.contains("sk-"), "{path}: {text}");
    }
}
