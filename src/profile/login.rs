//! How an upstream treats the token of a login. Field names follow the keys of a profile file.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LoginRules {
    /// Whether the upstream checks the signature of a JSON web token before it accepts a request. If so, the token's
    /// issuer and subject identify the tenant, which then survives a refresh of the token.
    pub verifies_jwt: bool,
    /// The header that accompanies a login's token, and names its account.
    pub account_header: Option<String>,
    /// The profile whose routes pass a request with `account_header` to the route of this profile.
    pub replaces: Option<String>,
}
