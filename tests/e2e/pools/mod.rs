//! Tests of routes with several endpoints, and of fallback routes.

mod configuration;
mod failover;
mod fallback;
mod http2;
mod selection;

use std::net::TcpListener;

use crate::support::agent::{Agent, Dialect};
use crate::support::{MockUpstream, Proxy, ProxyBuilder, TestResponse, wait_until};

/// Mock endpoints, and a proxy that serves them as one route at `/v1`.
struct PoolFixture {
    endpoints: Vec<MockUpstream>,
    proxy: Proxy,
}

impl PoolFixture {
    fn start(endpoint_count: usize) -> Self {
        Self::start_with(endpoint_count, |launch| launch)
    }

    fn start_with(endpoint_count: usize, configure: impl FnOnce(ProxyBuilder) -> ProxyBuilder) -> Self {
        let endpoints: Vec<_> = (0..endpoint_count).map(|_| MockUpstream::start()).collect();
        let proxy = configure(Proxy::launch().config(&format_pool_config(&endpoints))).start();
        Self { endpoints, proxy }
    }

    /// Returns how many POST requests each endpoint has received, which leaves out probes.
    fn count_requests(&self) -> Vec<usize> {
        self.endpoints.iter().map(count_posts).collect()
    }

    /// Runs `send`, and returns the index of the only endpoint that received a request from it.
    #[track_caller]
    fn find_receiver(&self, send: impl FnOnce()) -> usize {
        let counts_before = self.count_requests();
        send();
        let counts = self.count_requests();
        let receivers: Vec<_> = (0..counts.len()).filter(|&index| counts[index] > counts_before[index]).collect();
        assert_eq!(receivers.len(), 1, "{counts_before:?} became {counts:?}");
        receivers[0]
    }

    /// Sends the next step of `agent`, and returns the index of the endpoint that received it.
    #[track_caller]
    fn route_step(&self, agent: &mut Agent) -> usize {
        self.find_receiver(|| drop(send_step(&self.proxy, agent)))
    }
}

fn format_pool_config<'a>(endpoints: impl IntoIterator<Item = &'a MockUpstream>) -> String {
    format!("upstream = {:?}\nprofile = 'vllm'", endpoints.into_iter().map(MockUpstream::url).collect::<Vec<_>>())
}

fn count_posts(endpoint: &MockUpstream) -> usize {
    endpoint.requests().iter().filter(|request| request.method == "POST").count()
}

fn create_agent() -> Agent {
    Agent::new(Dialect::Chat, "test-model")
}

#[track_caller]
fn send_step(proxy: &Proxy, agent: &mut Agent) -> TestResponse {
    agent.add_user_message(&format!("Describe item {}.", uuid::Uuid::new_v4()));
    let response = agent.build_request(proxy).send().assert_ok();
    agent.append_response(&response);
    response
}

/// Stops `endpoint`, waits until its port refuses connections, and returns its URL.
fn stop_endpoint(endpoint: MockUpstream) -> String {
    let (url, address) = (endpoint.url(), endpoint.address);
    endpoint.close_connections();
    drop(endpoint);
    wait_until("the endpoint's port to be released", || TcpListener::bind(address).is_ok());
    url
}

/// Returns the value of the metric `refrain_endpoint_NAME` for the endpoint `url`.
#[track_caller]
fn read_endpoint_metric(proxy: &Proxy, name: &str, url: &str) -> f64 {
    let (text, prefix) = (proxy.get_admin("/metrics").send().text(), format!("refrain_endpoint_{name}{{"));
    let line = text.lines().find(|line| line.starts_with(&prefix) && line.contains(url));
    line.unwrap_or_else(|| panic!("no {prefix} for {url}")).rsplit(' ').next().unwrap().parse().unwrap()
}
