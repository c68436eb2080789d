//! Maps each [`Dialect`] to its implementation. These are the only matches on its variants in this module.

use super::format::WireFormat;
use super::spec::DialectSpec;
use super::{chat, messages, responses};
use crate::json::Json;
use crate::transcript::Dialect;

impl Dialect {
    /// The dialect to assume when nothing identifies one. Most OpenAI-compatible clients and servers use it.
    pub const DEFAULT: Self = Self::Chat;

    pub const fn spec(self) -> &'static DialectSpec {
        match self {
            Self::Chat => &chat::SPEC,
            Self::Messages => &messages::SPEC,
            Self::Responses => &responses::SPEC,
        }
    }

    pub fn format(self) -> &'static dyn WireFormat {
        match self {
            Self::Chat => &chat::ChatFormat,
            Self::Messages => &messages::MessagesFormat,
            Self::Responses => &responses::ResponsesFormat,
        }
    }

    /// Returns whether both dialects have the same HTTP conventions and file store.
    pub fn shares_vendor_with(self, other: Self) -> bool {
        self.spec().http.vendor == other.spec().http.vendor
    }

    /// Splits the JSON of a wire message into the elements that it contributes to a request's history.
    pub fn split_items(self, message: Json) -> Vec<Json> {
        if self.spec().uses_item_lists && message.is_array() { message.to_elements() } else { vec![message] }
    }

    /// Converts one element of a request's history to the JSON of a wire message.
    pub fn wrap_item(self, item: Json) -> Json {
        if self.spec().uses_item_lists { Json::from_elements([item]) } else { item }
    }
}
