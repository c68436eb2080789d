//! Tests of fault tolerance, resource limits, privacy and replicas.

mod crashes;
mod faults;
mod oversized;
mod privacy;
mod replicas;

use std::path::Path;

use serde_json::Value;

use crate::support::clock_agent::ClockAgent;
use crate::support::proxy::API_KEY;
use crate::support::{CHAT_PATH, Proxy, RequestBuilder, TestResponse, build_request, wait_until};

const SESSION_HEADER: &str = "x-refrain-session";

#[track_caller]
fn get_session_id(reply: &TestResponse) -> String {
    reply.header(SESSION_HEADER).expect("the response has no x-refrain-session header").into()
}

/// Builds a request that continues `session` by its id, and therefore needs the stored history.
fn build_continue_request(proxy: &Proxy, session: &str) -> RequestBuilder {
    proxy.post(CHAT_PATH).bearer_token(API_KEY).header("x-refrain-continue", session).json(&build_request("And then?"))
}

fn list_sessions(proxy: &Proxy) -> Vec<Value> {
    serde_json::from_value(proxy.run(["sessions", "list", "--json"]).json()).unwrap()
}

fn is_stored(proxy: &Proxy, text: &str) -> bool {
    proxy.run(["sessions", "grep", "-F", text]).status.success()
}

fn fetch_metrics(proxy: &Proxy) -> String {
    proxy.get_admin("/metrics").send().assert_ok().text()
}

/// Returns the concatenated contents of all files in `directory`.
fn read_all_files(directory: &Path) -> String {
    let read = |entry: std::io::Result<std::fs::DirEntry>| std::fs::read(entry.unwrap().path()).unwrap_or_default();
    String::from_utf8_lossy(&directory.read_dir().unwrap().flat_map(read).collect::<Vec<_>>()).into()
}

#[track_caller]
fn wait_for_store(proxy: &Proxy) {
    wait_until("the store to be up", || fetch_metrics(proxy).contains("refrain_store_up 1"));
}
