//! Measures the admin pages and the API's list endpoints on a store with many sessions.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy::Client as HttpClient;
use hyper_util::rt::TokioExecutor;
use serde_json::Value;

use crate::agent::{Agent, ClientBehavior, Workload};
use crate::dialect::Dialect;
use crate::driver::{Client, median_ms};
use crate::fixture::{Fixture, ProxyKind};
use crate::upstream::UpstreamConfig;
use crate::{KB, Options, print_row, print_table_header};

const INDEX_POLL_INTERVAL: Duration = Duration::from_secs(3);
const SAMPLE_COUNT: usize = 9;
/// The initial size in bytes and the request count of the one long session.
const LONG_SESSION: (usize, usize) = (4096 * KB, 120);
const SHORT_SESSION: (usize, usize) = (8 * KB, 2);
/// A word that only the oldest session contains.
const RARE_WORD: &str = "quokka";
/// The search index is complete when a search for an absent word loads at most this many sessions.
const MAX_UNINDEXED_SESSIONS: u64 = 64;

pub async fn run(options: &Options) -> Result<()> {
    let mut fixture = Fixture::start(
        &ProxyKind::with_upstream_dialect(Dialect::Chat, &[]),
        UpstreamConfig { dialect: Dialect::Chat, streams: None },
    )?;
    eprintln!("storing {} sessions", options.stored);
    let mut client = Client::new(fixture.port, Dialect::Chat);
    client.send_step(&mut Agent::with_task(Workload::with_size(SHORT_SESSION.0), RARE_WORD)).await?;
    let short = std::iter::repeat_n(SHORT_SESSION, options.stored.saturating_sub(2));
    for (bytes, requests) in short.chain([LONG_SESSION]) {
        let agent =
            &mut Agent::new(Workload { behavior: Some(ClientBehavior::MovesClock), ..Workload::with_size(bytes) });
        for _ in 0..requests {
            client.send_step(agent).await?;
        }
    }
    // The restart empties the session cache, so that the first read of each session comes from disk.
    fixture.restart()?;

    let (http_client, port) =
        (HttpClient::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>(), fixture.admin_port);
    let get = async |path: &str| {
        let request = http::Request::get(format!("http://127.0.0.1:{port}{path}"));
        let request = request.header("authorization", format!("Bearer {}", fixture.admin_token));
        let response = http_client.request(request.body(Empty::new())?).await?;
        ensure!(response.status().is_success(), "{path}: {}", response.status());
        Ok(response.into_body().collect().await?.to_bytes())
    };
    let sessions: Value = serde_json::from_slice(&get(&format!("/api/sessions?limit={}", options.stored)).await?)?;
    let sessions = sessions.as_array().context("/api/sessions did not return an array")?;
    let (long, short) =
        (sessions.first().context("/api/sessions returned no sessions")?, &sessions[sessions.len() / 2]);
    let short = short["id"].as_str().context("a session has no id")?;

    let start = Instant::now();
    loop {
        let result: Value = serde_json::from_slice(&get("/api/search?query=zeppelin").await?)?;
        if result["next"].is_null() && result["scanned"].as_u64().is_some_and(|count| count <= MAX_UNINDEXED_SESSIONS) {
            break;
        }
        tokio::time::sleep(INDEX_POLL_INTERVAL).await;
    }
    eprintln!("the search index was complete {:.1?} after the first search", start.elapsed());

    let title = format!("With {} sessions stored; the long one has {} messages", sessions.len(), long["messages"]);
    print_table_header(&title, &["Page", "First", "Median", "Size"]);
    for (name, path) in [
        ("Overview", "/"),
        ("Overview of 30 days", "/?period=month"),
        ("Sessions", "/sessions"),
        ("Sessions, the last page", "/sessions?page=1000000"),
        ("Sessions, a search that matches all", "/sessions?q=bench"),
        ("Sessions, a search that matches none", "/sessions?q=no-such-thing"),
        ("Sessions, sorted by loss", "/sessions?sort=loss"),
        ("Text search, words in every session", "/sessions?q=ledger+amount"),
        ("Text search, a word in the oldest session", &format!("/sessions?q={RARE_WORD}")),
        ("Text search, a word in no session", "/sessions?q=ledger+zeppelin"),
        ("Text search in the long session", "/sessions/last/search?q=ledger+amount"),
        ("A short session's timeline", &format!("/sessions/{short}")),
        ("A short session's messages", &format!("/sessions/{short}/messages")),
        ("The long session's timeline", "/sessions/last"),
        ("The long session's last messages", "/sessions/last/messages?page=1000000"),
        ("API: 50 sessions", "/api/sessions?limit=50"),
        ("API: a search", "/api/sessions?limit=50&search=no-such-thing"),
        ("API: with no limit given", "/api/sessions"),
        ("API: the long session's checkpoints", "/api/sessions/last/checkpoints"),
    ] {
        if !options.is_case_selected(name) {
            continue;
        }
        let (mut latencies, mut size) = (Vec::new(), 0);
        for _ in 0..SAMPLE_COUNT {
            let start = Instant::now();
            size = get(path).await?.len();
            latencies.push(start.elapsed());
        }
        let [first, median] = [&latencies[..1], &latencies].map(|latencies| format!("{:.1} ms", median_ms(latencies)));
        print_row([name.into(), first, median, format!("{} KB", size.div_ceil(KB))]);
    }
    Ok(())
}
