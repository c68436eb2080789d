//! The result of comparing two versions of a text.

/// The class of a change. The variants are ordered by increasing effect on the meaning of the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DifferenceKind {
    /// A known nonce changed. It has no meaning for the model and needs no prompt update.
    Nonce,
    /// A timestamp that represents the current time advanced.
    Clock,
    /// A declared volatile value changed, or text inside a declared volatile block.
    Volatile,
    Added,
    Withdrawn,
    Rewritten,
}

/// One run of consecutive changed lines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TextDifference {
    pub kind: DifferenceKind,
    /// The excerpt of the old text that a prompt update quotes. Empty for an addition.
    pub old_excerpt: String,
    /// The excerpt of the new text that a prompt update quotes: each changed line, or the changed sentences
    /// of a long line, with the context that it needs. Empty for a removal.
    pub new_excerpt: String,
    /// The name of the outermost tagged block that contains the lines.
    pub tag: Option<String>,
    /// Set for added lines whose meaning depends on text that the excerpt cannot quote.
    pub lacks_context: bool,
    /// Set for a declared value, and for a clock with only a generic label such as "Time:". The old
    /// value may then be data of one user.
    pub may_be_user_data: bool,
}

impl TextDifference {
    pub(super) fn new(kind: DifferenceKind, old_excerpt: String, new_excerpt: String, tag: Option<&str>) -> Self {
        Self {
            kind,
            old_excerpt,
            new_excerpt,
            tag: tag.map(str::to_owned),
            lacks_context: false,
            may_be_user_data: false,
        }
    }
}
