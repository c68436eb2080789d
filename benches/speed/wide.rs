//! Measures every dialect pair, repair and input type at 400 KB, interleaved with a baseline Chat workload.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::agent::{Agent, ClientBehavior, Workload};
use crate::dialect::Dialect;
use crate::driver::{self, Client, Samples, median_ms};
use crate::fixture::{Fixture, ProxyKind};
use crate::text::Alphabet;
use crate::upstream::UpstreamConfig;
use crate::{KB, Options, print_row, print_table_header};

const REQUEST_BYTES: usize = 400 * KB;

#[derive(Clone)]
struct Case<'a> {
    name: String,
    workload: Workload,
    upstream: Dialect,
    arguments: Vec<&'a str>,
    /// Whether to restart the proxy before each warm request.
    restarts: bool,
}

impl Case<'_> {
    fn new(name: impl Into<String>, workload: Workload) -> Self {
        Self { name: name.into(), workload, upstream: Dialect::Chat, arguments: vec![], restarts: false }
    }

    fn start_fixture(&self, options: &Options) -> Result<Fixture> {
        let (proxy, dialect) = if options.without_refrain {
            (ProxyKind::Direct, self.workload.dialect)
        } else {
            (ProxyKind::with_upstream_dialect(self.upstream, &self.arguments), self.upstream)
        };
        Fixture::start(&proxy, UpstreamConfig { dialect, streams: None })
    }

    async fn measure(&self, fixture: &mut Fixture, duration: Duration) -> Result<Samples> {
        if !self.restarts {
            return driver::run_conversations(fixture.port, self.workload, 1, duration).await;
        }
        let (start, mut samples) = (Instant::now(), Samples::default());
        while samples.warm.is_empty() || start.elapsed() < duration {
            let (agent, mut client) =
                (&mut Agent::new(self.workload), Client::new(fixture.port, self.workload.dialect));
            samples.cold.push(client.send_step(agent).await?.latency);
            client.send_step(agent).await?;
            fixture.restart()?;
            samples.record(Client::new(fixture.port, self.workload.dialect).send_step(agent).await?);
        }
        Ok(samples)
    }
}

fn build_cases(options: &Options) -> Vec<Case<'_>> {
    let baseline = Workload::with_size(REQUEST_BYTES);
    let with_behavior = |name, behavior| Case::new(name, Workload { behavior: Some(behavior), ..baseline });
    let pair = |dialect, upstream| Case {
        upstream,
        ..Case::new(format!("{dialect:?} to {upstream:?}"), Workload { dialect, ..baseline })
    };
    let pairs = Dialect::ALL.into_iter().flat_map(|client| Dialect::ALL.map(|upstream| pair(client, upstream)));
    let others = [
        with_behavior("Moved clock at the front", ClientBehavior::MovesClock),
        with_behavior("Shuffled tools", ClientBehavior::ShufflesTools),
        with_behavior("Respelled history", ClientBehavior::ReserializesHistory),
        with_behavior("Restored reasoning", ClientBehavior::DropsReasoning),
        Case {
            arguments: vec!["--mode", "economy"],
            ..with_behavior("Economy with pruning", ClientBehavior::PrunesResults)
        },
        with_behavior("Images", ClientBehavior::SendsImages),
        Case::new("Non-ASCII text", Workload { alphabet: Alphabet::NonAscii, ..baseline }),
        Case::new("Escaped text", Workload { alphabet: Alphabet::Escaped, ..baseline }),
        Case { restarts: true, ..Case::new("First request after a restart", baseline) },
        Case::new("Ten times the history", Workload::with_size(10 * REQUEST_BYTES)),
    ];
    // The mock accepts any path prefix, so one server stands for all endpoints.
    static POOL_ARGUMENTS: LazyLock<Vec<String>> =
        LazyLock::new(|| (1..64).map(|index| format!("--upstream={{upstream}}/replica-{index}/v1")).collect());
    let arguments = POOL_ARGUMENTS.iter().map(String::as_str).collect();
    let pool = Case { arguments, ..Case::new("Pool of 64 endpoints", baseline) };
    let postgres = options
        .postgres
        .as_deref()
        .map(|url| Case { arguments: vec!["--store", url], ..Case::new("PostgreSQL", baseline) });
    pairs.chain(others).chain([pool]).chain(postgres).filter(|case| options.is_case_selected(&case.name)).collect()
}

pub async fn run(options: &Options) -> Result<()> {
    let columns = ["Case", "Warm", "Times plain", "Cold", "Times plain", "Warm requests that broke the prefix"];
    print_table_header("Median time at 400 KB, beside plain Chat", &columns);
    let baseline = Case::new("plain Chat", Workload::with_size(REQUEST_BYTES));
    for case in build_cases(options) {
        let [baseline_samples, samples] =
            measure_interleaved([&baseline, &case], options).await.context(case.name.clone())?;
        let format_cells = |latencies: &[Duration], baseline: &[Duration]| {
            [format!("{:.3} ms", median_ms(latencies)), format!("{:.2}", median_ms(latencies) / median_ms(baseline))]
        };
        let time_cells =
            [format_cells(&samples.warm, &baseline_samples.warm), format_cells(&samples.cold, &baseline_samples.cold)]
                .concat();
        let break_summary = format!("{} of {}", samples.break_count, samples.warm.len());
        print_row([case.name].into_iter().chain(time_cells).chain([break_summary]));
    }
    Ok(())
}

async fn measure_interleaved(cases: [&Case<'_>; 2], options: &Options) -> Result<[Samples; 2]> {
    let mut fixtures = [cases[0].start_fixture(options)?, cases[1].start_fixture(options)?];
    let mut samples = <[Samples; 2]>::default();
    for _ in 0..options.rounds {
        for ((case, fixture), samples) in cases.iter().zip(&mut fixtures).zip(&mut samples) {
            samples.merge(case.measure(fixture, options.round_duration() / 2).await?);
        }
    }
    Ok(samples)
}
