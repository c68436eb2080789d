//! Runs seeded random clients through the request pipeline, in process and with a simulated clock. The oracle
//! checks each request from its upstream body alone. Set `INVARIANT_SEEDS=500..900` to run other seeds.

mod client;
mod oracle;
mod replica;
mod templates;

use fastrand::Rng;
use jiff::{SignedDuration, Timestamp};
use refrain::store::StoreLocation;
use refrain::transcript::Mode;

use self::client::RandomClient;
use self::oracle::Oracle;
use self::replica::{InjectedError, Replica};

const REQUESTS_PER_SEED: usize = 48;
/// Subagents are started only while there are fewer clients than this.
const MAX_CLIENTS: usize = 4;
/// The mean number of requests between two long pauses, and between two restarts of the cold replica.
const REQUESTS_PER_PAUSE: u8 = 30;
const REQUESTS_PER_RESTART: u8 = 24;
const REQUESTS_PER_REFUSAL: u8 = 6;
/// A pause that outlasts every finite `cache_ttl_seconds`.
const LONG_PAUSE_SECONDS: i64 = 4000;
/// The highest accepted ratio of the proxied cost to the direct cost, summed over all seeds.
const MAX_TOTAL_COST_RATIO: f64 = 0.97;

#[derive(Clone, Copy, Debug)]
pub struct ProviderModel {
    profile: &'static str,
    /// The price of a cached byte, relative to an uncached byte.
    cached_price: f64,
    /// The time after which an unused prefix expires.
    cache_ttl_seconds: i64,
}

#[tokio::test]
async fn generic() {
    run_seeds(ProviderModel { profile: "generic", cached_price: 0.1, cache_ttl_seconds: i64::MAX }).await;
}

#[tokio::test]
async fn deepseek() {
    run_seeds(ProviderModel { profile: "deepseek", cached_price: 0.02, cache_ttl_seconds: i64::MAX }).await;
}

#[tokio::test]
async fn kimi() {
    run_seeds(ProviderModel { profile: "kimi", cached_price: 0.1, cache_ttl_seconds: 300 }).await;
}

#[tokio::test]
async fn anthropic() {
    run_seeds(ProviderModel { profile: "anthropic", cached_price: 0.1, cache_ttl_seconds: 300 }).await;
}

async fn run_seeds(provider: ProviderModel) {
    let seeds = std::env::var("INVARIANT_SEEDS").unwrap_or_else(|_| "0..6".into());
    let (from, to) = seeds.split_once("..").expect("INVARIANT_SEEDS must have the form START..END");
    let (mut direct, mut repaired) = (0.0, 0.0);
    let (mut violations, mut compacted_request_count) = (Vec::new(), 0);
    for seed in from.parse().unwrap()..to.parse().unwrap() {
        if seed % 2 == 0 {
            match run_seed(provider, seed, true).await {
                Ok(oracle) => compacted_request_count += oracle.compacted_request_count,
                Err(violation) => violations.push(format!("seed {seed} with refusals, {violation}")),
            }
        }
        match run_seed(provider, seed, false).await {
            Ok(oracle) => (direct, repaired) = (direct + oracle.direct.cost, repaired + oracle.repaired.cost),
            Err(violation) => violations.push(format!("seed {seed}, {violation}")),
        }
    }
    assert!(violations.is_empty(), "{}", violations.join("\n\n"));
    assert!(compacted_request_count > 0, "no request was compacted");
    // Without this check, a proxy that made no repairs would satisfy every invariant.
    assert!(
        repaired < MAX_TOTAL_COST_RATIO * direct,
        "the proxied cost {repaired} is too close to the direct cost {direct}"
    );
}

/// With `has_refusals`, the upstream refuses some attempts, which causes retries and compactions.
async fn run_seed(provider: ProviderModel, seed: u64, has_refusals: bool) -> Result<Oracle, String> {
    let mut rng = Rng::with_seed(seed);
    let mode = if seed % 3 == 2 { Mode::Economy } else { Mode::Faithful };
    let directory = tempfile::tempdir().unwrap();
    // `warm` keeps running and uses the parse cache. `cold` parses each request in full and is restarted at
    // random.
    let mut warm = Replica::open(StoreLocation::Memory, provider, mode).await.with_parse_cache();
    let mut cold = Replica::open(StoreLocation::Directory(directory.path().into()), provider, mode).await;
    let mut oracle = Oracle::new(provider, mode, has_refusals);
    let mut clients = vec![RandomClient::new(&mut rng)];
    for _ in 0..rng.choice([0, 1, 1, 2, 5]).unwrap() {
        clients.push(clients[0].create_duplicate(&mut rng));
    }

    let mut now: Timestamp = "2027-01-04T09:00:00Z".parse().unwrap();
    for request_index in 0..REQUESTS_PER_SEED {
        let pause = if rng.u8(..REQUESTS_PER_PAUSE) == 0 { LONG_PAUSE_SECONDS } else { rng.i64(1..20) };
        now += SignedDuration::from_secs(pause);
        if rng.u8(..REQUESTS_PER_RESTART) == 0 {
            cold.restart().await;
        }
        let index = rng.usize(..clients.len());
        let (request, reply) = clients[index].step(&mut rng, now);
        if clients.len() < MAX_CLIENTS {
            clients.extend(clients[index].spawn_subagent(&mut rng));
        }
        let is_refused = has_refusals && rng.u8(..REQUESTS_PER_REFUSAL) == 0;
        let error = is_refused.then(|| if rng.bool() { InjectedError::Unknown } else { InjectedError::Overflow });
        let sent = warm.send_request(&request, &reply, now, error).await;
        let result = match cold.send_request(&request, &reply, now, error).await {
            other if other.body != sent.body => Err(format!("the cold replica sent a different body:\n{}", other.body)),
            _ => oracle.check_request(&request, &sent, &reply, now),
        };
        if let Err(violation) = result {
            let (client_body, sent, actions) = (&request.body, &sent.body, &clients[index].actions);
            return Err(format!(
                "{mode}, request {request_index}: {violation}\nclient actions: {actions:?}\nclient body: {client_body}\nupstream body: {sent}"
            ));
        }
    }
    cold.restart().await;
    Ok(oracle)
}
