//! Compares refrain's default settings with a direct connection and other proxies, by request size and
//! concurrency.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::agent::Workload;
use crate::driver::{self, Samples, median_ms};
use crate::fixture::{Fixture, ProxyKind};
use crate::upstream::{StreamConfig, UpstreamConfig};
use crate::{KB, Options, format_megabytes, print_row, print_table_header};

/// Each case has a name, a request size in KB, a client count and, if it streams, the event count per response.
const CASES: [(&str, usize, usize, Option<usize>); 6] = [
    ("4 KB", 4, 1, None),
    ("100 KB", 100, 1, None),
    ("400 KB", 400, 1, None),
    ("2 MB", 2048, 1, None),
    ("400 KB, 16 clients", 400, 16, None),
    ("100 KB, 16 streams of 500 events", 100, 16, Some(500)),
];
/// The time that a proxy gets to finish starting before its idle memory is read.
const IDLE_DELAY: Duration = Duration::from_millis(200);

pub async fn run(options: &Options) -> Result<()> {
    let proxies = list_proxies(options)?;
    let names = proxies.iter().map(|(name, _)| name.as_str());
    let title = "Median time of a request, or requests a second";
    print_table_header(title, &["Case"].into_iter().chain(names).collect::<Vec<_>>());
    let (mut idle, mut peak) = (vec![None; proxies.len()], vec![None; proxies.len()]);

    for (case, kilobytes, client_count, event_count) in
        CASES.into_iter().filter(|(case, ..)| options.is_case_selected(case))
    {
        let workload = Workload { stream: event_count.is_some(), ..Workload::with_size(kilobytes * KB) };
        let upstream = UpstreamConfig {
            streams: event_count.map(|event_count| StreamConfig { event_count, event_interval: Duration::ZERO }),
            ..UpstreamConfig::default()
        };
        let mut runs = Vec::new();
        for ((name, proxy), idle) in proxies.iter().zip(&mut idle) {
            let fixture = Fixture::start(proxy, upstream).context(name.clone())?;
            tokio::time::sleep(IDLE_DELAY).await;
            *idle = idle.or(fixture.resident_mb());
            driver::run_conversations(fixture.port, workload, 1, Duration::ZERO).await.context(name.clone())?;
            runs.push((name, fixture, Samples::default()));
        }
        for _ in 0..options.rounds {
            for (name, fixture, samples) in &mut runs {
                samples.merge(
                    driver::run_conversations(fixture.port, workload, client_count, options.round_duration())
                        .await
                        .context(name.clone())?,
                );
            }
        }
        for ((_, fixture, _), peak) in runs.iter().zip(&mut peak) {
            let previous_peak = peak.unwrap_or(0.0);
            *peak = fixture.peak_resident_mb().map(|case_peak| case_peak.max(previous_peak));
        }
        let print_case_row = |label: String, cell: fn(&Samples) -> String| {
            print_row([label].into_iter().chain(runs.iter().map(|(_, _, samples)| cell(samples))));
        };
        if client_count == 1 {
            print_case_row(format!("{case}, warm"), |samples| format!("{:.3} ms", median_ms(&samples.warm)));
            print_case_row(format!("{case}, cold"), |samples| format!("{:.3} ms", median_ms(&samples.cold)));
        } else {
            print_case_row(case.to_owned(), |samples| format!("{:.0}/s", samples.requests_per_second()));
        }
    }
    for (label, sizes) in [("Memory, idle", idle), ("Memory, peak", peak)] {
        print_row([label.to_owned()].into_iter().chain(sizes.into_iter().map(format_megabytes)));
    }
    Ok(())
}

fn list_proxies(options: &Options) -> Result<Vec<(String, ProxyKind)>> {
    let mut proxies = vec![("direct".to_owned(), ProxyKind::Direct)];
    if !options.without_refrain {
        proxies.push(("refrain".to_owned(), ProxyKind::refrain(&["--profile", "generic"])));
    }
    if Command::new("nginx").arg("-v").output().is_ok() {
        proxies.push(("nginx".to_owned(), ProxyKind::Nginx));
    }
    for line in options.peers.lines().filter(|line| !line.trim().is_empty()) {
        let (name, command) = line.split_once('=').context("each line of --peers must have the form NAME=COMMAND")?;
        proxies.push((name.trim().to_owned(), ProxyKind::Peer(command.to_owned())));
    }
    Ok(proxies)
}
