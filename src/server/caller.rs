//! Identifies a request's caller by its credentials. The identity determines the tenant.

use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderName, HeaderValue};

use crate::config::{ServerSettings, TokenHash};
use crate::pipeline::ProxyError;
use crate::transcript::Digest;
use crate::upstream::credentials::{
    KEY_HEADERS, find_query_key, find_query_parameter, remove_query_parameter, strip_bearer_scheme,
};

/// Carries a user's token when the authorization header holds that user's key for the upstream.
static TOKEN_HEADER: HeaderName = HeaderName::from_static("x-refrain-token");

/// The bytes that the store hashes into a tenant. They may be a credential, so there is no `Debug`.
#[derive(Clone, PartialEq, Eq)]
pub struct Identity(Vec<u8>);

impl Identity {
    /// The identity of a caller known only by API keys. All keys count, since any one may be a placeholder.
    pub fn from_keys(mut keys: Vec<&[u8]>) -> Self {
        keys.sort_unstable();
        keys.dedup();
        Self(keys.join(&b'\n'))
    }

    /// The identity of a `[[user]]`, of the trusted header's value, or of both. It starts with a newline,
    /// so it equals no key.
    pub fn from_person(user: Option<&str>, trusted_value: Option<&[u8]>) -> Self {
        Self([b"\n", user.unwrap_or_default().as_bytes(), b"\n", trusted_value.unwrap_or_default()].concat())
    }

    /// The identity in the claims of a login's token. It starts with a NUL byte, so it equals no other identity.
    pub(super) fn from_claims(claims: &[&[u8]]) -> Self {
        Self(format!("\0{}", Digest::from_parts(claims)).into_bytes())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

pub(super) struct Caller {
    pub identity: Identity,
    /// A user's token or the trusted header identifies one person.
    pub is_one_person: bool,
    /// The name of the configured user whose token the request has.
    pub user: Option<String>,
}

impl Caller {
    /// Identifies the caller, and removes refrain's tokens and the trusted header from `head`.
    pub fn identify(head: &mut Parts, settings: &ServerSettings) -> Result<Self, ProxyError> {
        if has_aws_signature(head) {
            return Err(ProxyError::SignedRequest);
        }
        let user = remove_tokens(head, settings)?;
        let trusted_value = settings.access.tenant_header.as_ref().and_then(|name| {
            // The last value is used, because a gateway appends its value after any that the client forged.
            let value = head.headers.get_all(name).iter().next_back().cloned();
            if !KEY_HEADERS.contains(name) {
                head.headers.remove(name);
            }
            value.filter(|value| !value.is_empty())
        });
        let is_one_person = user.is_some() || trusted_value.is_some();
        let identity = if is_one_person {
            Identity::from_person(user, trusted_value.as_ref().map(HeaderValue::as_bytes))
        } else {
            let query_key = find_query_key(&head.uri);
            let names = KEY_HEADERS.iter().chain(settings.routes.key_headers());
            let values = names.flat_map(|name| head.headers.get_all(name)).chain(&query_key);
            Identity::from_keys(values.map(strip_bearer_scheme).filter(|key| !key.is_empty()).collect())
        };
        Ok(Self { identity, is_one_person, user: user.map(String::from) })
    }
}

/// Removes refrain's tokens from the headers and the query string, and returns the first token's user name.
fn remove_tokens<'a>(head: &mut Parts, settings: &'a ServerSettings) -> Result<Option<&'a str>, ProxyError> {
    let access = &settings.access;
    if access.users.is_empty() && access.admin_token.is_none() {
        return Ok(None);
    }
    let mut first_user = None;
    let mut is_refrain_token = |value: &HeaderValue| {
        let token = TokenHash::from_token(strip_bearer_scheme(value));
        let user = access.users.iter().find(|user| user.token == token);
        first_user = first_user.or(user);
        user.is_some() || access.admin_token == Some(token)
    };
    if head.headers.get(&TOKEN_HEADER).is_some_and(|value| !is_refrain_token(value)) {
        return Err(ProxyError::Unauthorized(format!("the token in {TOKEN_HEADER} is no user's")));
    }
    for name in KEY_HEADERS.iter().chain(settings.routes.key_headers()) {
        if head.headers.get_all(name).iter().any(&mut is_refrain_token) {
            head.headers.remove(name);
        }
    }
    if find_query_key(&head.uri).is_some_and(|value| is_refrain_token(&value)) {
        let query = remove_query_parameter(head.uri.query().unwrap_or_default(), "key");
        head.uri = format!("{}?{query}", head.uri.path()).parse().unwrap_or_default();
    }
    Ok(first_user.map(|user| user.name.as_str()))
}

fn has_aws_signature(head: &Parts) -> bool {
    head.headers.get(AUTHORIZATION).is_some_and(|value| value.as_bytes().starts_with(b"AWS4-"))
        || find_query_parameter(&head.uri, "X-Amz-Signature").is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::UserCredential;
    use crate::config::tests::{build_request_head, load_settings};

    fn identify_caller(target: &str, headers: &[&str]) -> Caller {
        let mut settings = load_settings("tenant_header = 'X-User'").unwrap();
        settings.access.users.push(UserCredential { name: "one".into(), token: TokenHash::from_token("token") });
        Caller::identify(&mut build_request_head(target, headers), &settings).unwrap()
    }

    #[test]
    fn a_key_is_one_tenant_in_any_header() {
        for header in ["authorization: Bearer k/1", "authorization: bearer  k/1", "x-api-key: k/1", "api-key: k/1"] {
            assert_eq!(identify_caller("/", &[header]).identity.as_bytes(), b"k/1", "{header}");
        }
        assert_eq!(identify_caller("/?key=k%2F1", &[]).identity.as_bytes(), b"k/1");
        assert_eq!(
            identify_caller("/", &["x-goog-api-key: k/1", "x-api-key: k/1", "authorization: Bearer"])
                .identity
                .as_bytes(),
            b"k/1"
        );
    }

    #[test]
    fn different_callers_never_share_an_identity() {
        let callers = [
            identify_caller("/", &[]),
            identify_caller("/", &["x-api-key: one"]),
            identify_caller("/", &["authorization: Bearer dummy", "x-api-key: one"]),
            identify_caller("/", &["authorization: Bearer dummy", "x-api-key: two"]),
            identify_caller("/", &["x-api-key: token"]),
            identify_caller("/", &["x-user: one"]),
            identify_caller("/", &["x-user: one", "x-api-key: token"]),
        ];
        for (index, caller) in callers.iter().enumerate() {
            assert!(callers[..index].iter().all(|other| other.identity != caller.identity), "{index}");
            assert_eq!(caller.is_one_person, index >= 4);
        }
        assert!(identify_caller("/?key=%0Aone%0A", &[]).identity != callers[4].identity);
    }

    #[test]
    fn a_person_keeps_their_tenant_when_their_key_rotates() {
        for identity_header in ["x-user: one", "x-refrain-token: token"] {
            let with_key = |key| identify_caller("/", &[identity_header, key]).identity;
            assert!(with_key("x-api-key: old") == with_key("x-api-key: new"));
        }
    }
}
