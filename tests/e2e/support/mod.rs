//! Shared test helpers: the real binary, an HTTP client and a mock upstream. Every helper blocks, so a test is
//! a plain `#[test]`, and an operation that hangs fails after [`TEST_TIMEOUT`].
//!
//! ```ignore
//! let upstream = MockUpstream::start();
//! let proxy = Proxy::with_upstream(&upstream.url()).args(["--mode", "economy"]).start();
//! upstream.enqueue(MockResponse::chat("Paris."));
//! let response = proxy.send_chat(&build_request("The capital of France?"));
//! assert_eq!(response.json()["choices"][0]["message"]["content"], "Paris.");
//! assert_eq!(upstream.last_request().target, "/v1/chat/completions");
//! ```

pub mod agent;
pub mod browser;
pub mod client;
pub mod clock_agent;
pub mod postgres;
pub mod programs;
pub mod proxy;
pub mod tls;
pub mod upstream;

use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::runtime::Runtime;

pub use client::{RequestBuilder, ResponseStream, TestResponse};
pub use proxy::{CommandOutput, Proxy, ProxyBuilder, refrain_command, run_command};
pub use upstream::{MockResponse, MockUpstream, ReceivedRequest, StreamWriter};

pub const TEST_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

pub const CHAT_PATH: &str = "/v1/chat/completions";
pub const MESSAGES_PATH: &str = "/v1/messages";
pub const RESPONSES_PATH: &str = "/v1/responses";

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// Runs `future` on the shared runtime and returns its output. Callable from any thread.
#[track_caller]
pub fn block_on<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    RUNTIME.spawn(async move { sender.send(future.await).is_ok() });
    receiver.recv_timeout(TEST_TIMEOUT).expect("the future panicked or exceeded TEST_TIMEOUT")
}

/// Polls `check` until it returns `Some`, and returns that value. Panics with `description` after
/// [`TEST_TIMEOUT`].
#[track_caller]
pub fn wait_for<T>(description: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TEST_TIMEOUT;
    loop {
        match check() {
            Some(value) => return value,
            None if Instant::now() > deadline => panic!("timed out waiting for {description}"),
            None => std::thread::sleep(POLL_INTERVAL),
        }
    }
}

#[track_caller]
pub fn wait_until(description: &str, mut check: impl FnMut() -> bool) {
    wait_for(description, || check().then_some(()));
}

/// Builds a request body with one user message. It is valid in both Chat and Messages.
pub fn build_request(question: &str) -> Value {
    json!({"model": "test-model", "max_tokens": 256, "messages": [{"role": "user", "content": question}]})
}
