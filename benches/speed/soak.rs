//! Runs many sessions and slow streams for a long time, and reports request failures and memory use.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::agent::{Agent, Workload};
use crate::driver::{Client, median_ms};
use crate::fixture::{Fixture, ProxyKind};
use crate::upstream::{StreamConfig, UpstreamConfig};
use crate::{KB, Options, format_megabytes, print_row, print_table_header};

/// The number of connections over which the sessions are distributed.
const CLIENT_COUNT: usize = 8;
const INTERVAL_COUNT: u32 = 10;
const SLOW_STREAM: StreamConfig = StreamConfig { event_count: 50, event_interval: Duration::from_millis(100) };
const STEPS_PER_SESSION: usize = 20;
const DEFAULT_SOAK_SECONDS: f64 = 60.0;

/// The results collected since the previous report row.
#[derive(Default)]
struct IntervalStats {
    latencies: Vec<Duration>,
    stream_count: usize,
    failures: Vec<anyhow::Error>,
}

pub async fn run(options: &Options) -> Result<()> {
    let proxy = if options.without_refrain { ProxyKind::Direct } else { ProxyKind::refrain(&["--profile", "generic"]) };
    let fixture = Fixture::start(&proxy, UpstreamConfig { streams: Some(SLOW_STREAM), ..UpstreamConfig::default() })?;
    let (stats, workload) = (Arc::<Mutex<IntervalStats>>::default(), Workload::with_size(20 * KB));
    let mut tasks = JoinSet::new();
    for client in 0..CLIENT_COUNT.min(options.sessions) {
        let sessions = (options.sessions - client).div_ceil(CLIENT_COUNT);
        tasks.spawn(run_sessions(fixture.port, workload, sessions, stats.clone()));
    }
    for _ in 0..options.streams {
        tasks.spawn(run_sessions(fixture.port, Workload { stream: true, ..workload }, 1, stats.clone()));
    }

    let title = format!("{} sessions and {} slow streams", options.sessions, options.streams);
    print_table_header(&title, &["After", "Requests", "Median", "Streams ended", "Failures", "Memory"]);
    let interval = Duration::from_secs_f64(options.seconds.unwrap_or(DEFAULT_SOAK_SECONDS)) / INTERVAL_COUNT;
    let mut first_failure = None;
    for interval_number in 1..=INTERVAL_COUNT {
        sleep(interval).await;
        let IntervalStats { latencies, stream_count, failures } = mem::take(&mut *stats.lock());
        print_row([
            format!("{:.1} s", (interval * interval_number).as_secs_f64()),
            latencies.len().to_string(),
            format!("{:.3} ms", median_ms(&latencies)),
            stream_count.to_string(),
            failures.len().to_string(),
            format_megabytes(fixture.resident_mb()),
        ]);
        first_failure = first_failure.or(failures.into_iter().next());
    }
    tasks.shutdown().await;
    match first_failure {
        Some(error) => bail!("requests failed during the soak test; first error: {error:#}"),
        None => Ok(()),
    }
}

/// Advances `sessions` conversations round-robin, and replaces them after `STEPS_PER_SESSION` steps.
async fn run_sessions(port: u16, workload: Workload, sessions: usize, stats: Arc<Mutex<IntervalStats>>) {
    let mut client = Client::new(port, workload.dialect);
    loop {
        let mut agents = Vec::new();
        for index in (0..STEPS_PER_SESSION).flat_map(|_| 0..sessions) {
            if index == agents.len() {
                agents.push(Agent::new(workload));
            }
            match client.send_step(&mut agents[index]).await {
                Ok(_) if workload.stream => stats.lock().stream_count += 1,
                Ok(step) => stats.lock().latencies.push(step.latency),
                Err(error) => {
                    stats.lock().failures.push(error);
                    sleep(SLOW_STREAM.event_interval).await;
                }
            }
        }
    }
}
