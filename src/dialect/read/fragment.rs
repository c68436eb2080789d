//! The kinds of body fragment that become a wire message or a tool.

use crate::transcript::Dialect;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum FragmentKind {
    /// One message, or a run of items including the commas between them.
    Message,
    /// The value of the top-level system text.
    System,
    /// A string given in place of the history.
    Prompt,
    Tool,
}

impl FragmentKind {
    /// Returns the prefix and suffix that turn a fragment into the JSON of a wire message or tool.
    pub(super) fn get_affixes(self, dialect: Dialect) -> (&'static str, &'static str) {
        match (self, dialect.spec().uses_item_lists) {
            (Self::Tool, _) | (Self::Message, false) => ("", ""),
            (Self::Message, true) => ("[", "]"),
            (Self::System, true) => (r#"[{"role":"system","content":"#, "}]"),
            (Self::System, false) => (r#"{"role":"system","content":"#, "}"),
            (Self::Prompt, true) => (r#"[{"role":"user","content":"#, "}]"),
            (Self::Prompt, false) => (r#"{"role":"user","content":"#, "}"),
        }
    }
}
