//! Tests that the costs, savings and causes that refrain reports are those of the provider's bill.

mod bill;
mod billing_provider;
mod causes;
mod stats;
mod stream_usage;

use serde_json::Value;

use crate::support::Proxy;

/// Dollars per million tokens, and the cache prices as multiples of the input price. `local` has no price.
const PRICES: &str = "
[[price]]
model = 'large'
input = 300.0
output = 1500.0
read = 0.1
write = 1.25

[[price]]
model = 'small'
input = 20.0
output = 60.0
read = 0.5
";

fn get_stats(proxy: &Proxy, flags: &[&'static str]) -> Value {
    proxy.run(["stats", "--json"].iter().chain(flags).copied()).json()
}

fn get_dollars(cost: &Value) -> f64 {
    cost["dollars"].as_f64().unwrap_or_else(|| panic!("{cost} is not a cost"))
}

fn list_causes(report: &Value) -> Vec<&str> {
    report["causes"].as_array().unwrap().iter().map(|cause| cause["cause"].as_str().unwrap()).collect()
}

/// Sums the samples whose line starts with `prefix`, which excludes `refrain_`, and contains `label`.
fn sum_samples(proxy: &Proxy, prefix: &str, label: &str) -> f64 {
    let metrics = proxy.get_admin("/metrics").send().assert_ok().text();
    let samples = metrics.lines().filter(|line| line.starts_with(&format!("refrain_{prefix}")) && line.contains(label));
    samples.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[track_caller]
fn assert_close(actual: f64, expected: f64, max_fraction: f64) {
    assert!((actual - expected).abs() <= max_fraction * expected.abs(), "got {actual}, expected {expected}");
}
