//! Recognises the credentials of a subscription, as opposed to an API key. Providers' terms forbid keeping them, and
//! their usage counts against a quota instead of a price.

use http::HeaderMap;

use super::credentials::{KEY_HEADERS, strip_bearer_scheme};

/// The prefixes of a Claude login, of a Kimi Code key, and of a JSON web token such as a ChatGPT login.
const TOKEN_PREFIXES: [&[u8]; 3] = [b"sk-ant-oat", b"sk-kimi-", b"eyJ"];

pub fn is_subscription_token(credential: &[u8]) -> bool {
    TOKEN_PREFIXES.iter().any(|prefix| credential.starts_with(prefix))
}

/// Whether `headers` hold a subscription's token, or a header that only accompanies one.
pub fn has_subscription_token(headers: &HeaderMap) -> bool {
    let mut credentials = KEY_HEADERS.iter().flat_map(|name| headers.get_all(name)).map(strip_bearer_scheme);
    let mut beta_lists = headers.get_all("anthropic-beta").iter().filter_map(|value| value.to_str().ok());
    credentials.any(is_subscription_token)
        || beta_lists.any(|beta_list| beta_list.contains("oauth-"))
        || headers.contains_key("chatgpt-account-id")
}
