//! The dialect-neutral form of a message. Text stays in JSON strings that share the wire message's bytes.

use crate::json::Json;
use crate::transcript::{Dialect, MediaType, Role};

#[derive(Clone, Debug, PartialEq)]
pub struct MessageContent {
    pub role: Role,
    /// The author's `name`, in dialects that have one.
    pub name: Option<Json>,
    pub parts: Vec<ContentPart>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ContentPart {
    /// A non-empty string.
    Text(Json),
    Refusal(Json),
    Attachment(Attachment),
    Reasoning(ReasoningBlock),
    Call(ToolCall),
    Result(ToolResult),
    /// A block or item that no other dialect can represent.
    Foreign {
        kind: String,
        json: Json,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub struct Attachment {
    pub media: MediaType,
    pub source: AttachmentSource,
    pub filename: Option<Json>,
    pub detail: Option<Json>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum AttachmentSource {
    Url(Json),
    Base64 {
        media_type: String,
        data: Json,
    },
    /// The id of a file that is stored at one provider.
    FileId(Json),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ReasoningBlock {
    pub text: Option<Json>,
    /// The signature or ciphertext, which only its issuer can read.
    pub signature: Option<Json>,
}

/// A function call. A free-form tool's input is wrapped as `{"input": …}` and a namespace is merged into the name,
/// matching [`FunctionDefinition`].
#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub id: Json,
    pub name: Json,
    /// A JSON string that contains the arguments as the model wrote them, which may be invalid JSON.
    pub arguments: Json,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolResult {
    pub call_id: Json,
    pub parts: Vec<ContentPart>,
    pub is_error: bool,
}

/// A tool as a plain function, which every dialect can express.
#[derive(Clone, Debug, PartialEq)]
pub struct FunctionDefinition {
    /// A name that is valid in every dialect and includes any namespace.
    pub name: String,
    pub description: Option<Json>,
    pub parameters: Option<Json>,
    pub strict: Option<bool>,
    pub declaration: ToolDeclaration,
}

/// The client's original declaration of a function, which determines how a call is returned to it.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolDeclaration {
    pub namespace: Option<String>,
    pub name: String,
    /// The tool takes free-form text instead of JSON.
    pub is_free_form: bool,
}

/// The request uses a feature that the upstream's dialect or model does not support, and omitting it would change
/// the response. The string names the feature.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct UnsupportedFeatureError(pub String);

impl UnsupportedFeatureError {
    /// Creates the error for a `feature` that the upstream's `dialect` lacks.
    pub fn for_dialect(dialect: Dialect, feature: &str) -> Self {
        Self(format!("this upstream speaks the {dialect} dialect, which can't express {feature}"))
    }
}
