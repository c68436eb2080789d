//! Tests of clients of each dialect, through the real proxy, against the strict provider mocks.

mod cache_aware_clients;
mod pairs;
mod reasoning;
mod response_ids;
mod selection;
mod state;

use crate::providers::{MockProvider, RequestRecord};
use crate::support::{Proxy, ProxyBuilder};

/// A model that binds its thinking to the prefix, and accepts system messages and tools in mid-conversation.
const CLAUDE_MODEL: &str = "claude-opus-5-5";
/// A model that accepts tools together with reasoning only through Responses.
const GPT_MODEL: &str = "gpt-6-sol";
const DEEPSEEK_MODEL: &str = "deepseek-flash";
const CHAT_ONLY_PROFILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/e2e/dialects/chat-only.toml");
/// The tokens that a cache hit may lose by being rounded down to a whole block.
const BLOCK_ROUNDING_TOKENS: usize = 128;

/// Starts a mock of `provider`, and returns it with a builder for a proxy that uses that provider's profile.
pub fn configure_proxy_with_mock(provider: &str) -> (MockProvider, ProxyBuilder) {
    let mock = MockProvider::start(provider);
    let profile = if provider == "deepseek" { CHAT_ONLY_PROFILE } else { provider };
    let launch = Proxy::with_upstream(&mock.url()).args(["--profile", profile]);
    (mock, launch)
}

pub fn start_proxy_with_mock(provider: &str) -> (MockProvider, Proxy) {
    let (mock, launch) = configure_proxy_with_mock(provider);
    (mock, launch.start())
}

/// Asserts that `mock` rejected no request, including attempts that were then retried, and returns its log.
#[track_caller]
pub fn assert_all_accepted(mock: &MockProvider) -> Vec<RequestRecord> {
    assert!(mock.error_responses().is_empty(), "{:#?}", mock.error_responses());
    mock.log()
}

/// Returns whether the request `later` contains the text or signature of the reasoning in the reply to
/// `earlier`.
pub fn contains_reasoning_of(later: &RequestRecord, earlier: &RequestRecord) -> bool {
    let text = earlier.reply.as_ref().and_then(|reply| reply.reasoning.as_ref());
    text.into_iter().chain(&earlier.signature).any(|reasoning| later.body.contains(reasoning))
}

/// Asserts that `later` read the whole prompt of `earlier` from the cache, apart from rounding to a cache
/// block.
#[track_caller]
fn assert_extends(later: &RequestRecord, earlier: &RequestRecord) {
    let (cached, before) = (later.usage.cached, earlier.usage.prompt);
    assert!(
        cached + BLOCK_ROUNDING_TOKENS > before,
        "{cached} of {before} tokens were reused:\n{}\n{}",
        earlier.body,
        later.body
    );
}
