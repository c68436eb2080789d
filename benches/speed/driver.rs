//! Runs agent conversations over HTTP, and times each request from its first byte to the last byte of the
//! response.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{Request, header};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::agent::{Agent, Workload};
use crate::dialect::Dialect;

/// The API key sent with every request. Configure it in any peer proxy that requires a key.
const API_KEY: &str = "sk-bench";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

/// An HTTP client with one keep-alive connection.
pub struct Client {
    port: u16,
    dialect: Dialect,
    sender: Option<SendRequest<Full<Bytes>>>,
}

pub struct Measurement {
    pub latency: Duration,
    /// Whether the response had an `x-refrain-break` header.
    pub has_cache_break: bool,
}

#[derive(Default)]
pub struct Samples {
    /// Latencies of the first request of each conversation. `warm` has those of all later requests.
    pub cold: Vec<Duration>,
    pub warm: Vec<Duration>,
    /// The number of warm requests that had a cache break.
    pub break_count: usize,
    pub elapsed: Duration,
}

impl Client {
    pub fn new(port: u16, dialect: Dialect) -> Self {
        Self { port, dialect, sender: None }
    }

    pub async fn send_step(&mut self, agent: &mut Agent) -> Result<Measurement> {
        let request = Request::post(format!("/v1{}", self.dialect.endpoint()))
            .header(header::HOST, format!("127.0.0.1:{}", self.port))
            .header(header::CONTENT_TYPE, "application/json");
        let request = match self.dialect {
            Dialect::Messages => request.header("x-api-key", API_KEY).header("anthropic-version", "2023-06-01"),
            _ => request.header(header::AUTHORIZATION, format!("Bearer {API_KEY}")),
        };
        let request = request.body(Full::new(agent.build_request()))?;
        let mut sender = self.take_connection().await?;

        let start = Instant::now();
        let exchange = async {
            let (head, body) = sender.send_request(request).await?.into_parts();
            anyhow::Ok((head, body.collect().await?))
        };
        let (head, body) =
            tokio::time::timeout(REQUEST_TIMEOUT, exchange).await.context("no response within REQUEST_TIMEOUT")??;
        let latency = start.elapsed();

        self.sender = Some(sender);
        let body = body.to_bytes();
        ensure!(head.status.is_success(), "{}: {:.300}", head.status, String::from_utf8_lossy(&body));
        agent.append_response(&body)?;
        Ok(Measurement { latency, has_cache_break: head.headers.contains_key("x-refrain-break") })
    }

    async fn take_connection(&mut self) -> Result<SendRequest<Full<Bytes>>> {
        if let Some(mut sender) = self.sender.take()
            && sender.ready().await.is_ok()
        {
            return Ok(sender);
        }
        let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await?;
        socket.set_nodelay(true)?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        sender.ready().await?;
        Ok(sender)
    }
}

impl Samples {
    pub fn merge(&mut self, other: Self) {
        self.cold.extend(other.cold);
        self.warm.extend(other.warm);
        self.break_count += other.break_count;
        self.elapsed += other.elapsed;
    }

    pub fn record(&mut self, measurement: Measurement) {
        self.warm.push(measurement.latency);
        self.break_count += usize::from(measurement.has_cache_break);
    }

    pub fn requests_per_second(&self) -> f64 {
        (self.cold.len() + self.warm.len()) as f64 / self.elapsed.as_secs_f64()
    }
}

/// Runs conversations on `client_count` connections for about `duration`. Each connection sends at least one
/// warm request.
pub async fn run_conversations(
    port: u16,
    workload: Workload,
    client_count: usize,
    duration: Duration,
) -> Result<Samples> {
    let start = Instant::now();
    let run_client = async move || {
        let (mut client, mut samples) = (Client::new(port, workload.dialect), Samples::default());
        loop {
            let agent = &mut Agent::new(workload);
            samples.cold.push(client.send_step(agent).await?.latency);
            for _ in 0..workload.warm_request_count() {
                samples.record(client.send_step(agent).await?);
                if start.elapsed() >= duration {
                    return anyhow::Ok(samples);
                }
            }
        }
    };
    let tasks: JoinSet<_> = (0..client_count).map(|_| async move { run_client().await }).collect();
    let mut total = Samples::default();
    for samples in tasks.join_all().await {
        total.merge(samples?);
    }
    Ok(Samples { elapsed: start.elapsed(), ..total })
}

/// Returns the median of `latencies` in milliseconds, or NaN if `latencies` is empty.
pub fn median_ms(latencies: &[Duration]) -> f64 {
    let mut latencies = latencies.to_vec();
    latencies.sort();
    latencies.get(latencies.len() / 2).map_or(f64::NAN, |latency| latency.as_secs_f64() * 1e3)
}
