//! Renders an error in a TOML file with its source line and the most similar valid name.

use std::ops::Range;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ProfileError(String);

/// An error message with its span, created before the file's name and text are available.
#[derive(Debug)]
pub struct Diagnostic {
    message: String,
    span: Option<Range<usize>>,
    unknown_name: Option<UnknownName>,
}

/// A key or value that is not recognized, with the names that are valid at its position.
#[derive(Debug)]
struct UnknownName {
    name: String,
    valid_names: Vec<String>,
}

impl Diagnostic {
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), span: None, unknown_name: None }
    }

    /// Reports that `name` is not one of `valid_names`. `kind` says what is named, such as "profile" or "key".
    pub fn unknown_name(kind: &str, name: &str, valid_names: impl IntoIterator<Item = impl ToString>) -> Self {
        let valid_names = valid_names.into_iter().map(|valid_name| valid_name.to_string()).collect();
        let unknown_name = Some(UnknownName { name: name.into(), valid_names });
        Self { unknown_name, ..Self::new(format!("unknown {kind} `{}`", name.escape_debug())) }
    }

    pub fn with_span(self, span: Range<usize>) -> Self {
        Self { span: Some(span), ..self }
    }

    /// Adds `names` to the valid names if the unknown name is at one of `spans`.
    pub(super) fn with_additional_names(
        mut self,
        names: &[&str],
        mut spans: impl Iterator<Item = Range<usize>>,
    ) -> Self {
        if let (Some(unknown_name), Some(span)) = (&mut self.unknown_name, &self.span)
            && spans.any(|other| other == *span)
        {
            unknown_name.valid_names.splice(0..0, names.iter().map(|name| name.to_string()));
        }
        self
    }

    /// Renders the diagnostic in the style of rustc. `text` is the file content that the span indexes.
    pub fn render(self, file_name: &str, text: &str) -> ProfileError {
        let (suggestion, valid_names) = (self.format_suggestion(), self.format_valid_names());
        let span = self.span.filter(|span| text.get(span.clone()).is_some()).unwrap_or_default();
        let file_name = file_name.replace(char::is_control, "\u{fffd}");
        let annotation = AnnotationKind::Primary.span(span).label(suggestion);
        let report = Group::with_title(Level::ERROR.no_name().primary_title(self.message))
            .element(Snippet::source(text).path(file_name).annotation(annotation))
            .elements(valid_names.map(|note| Level::NOTE.message(note)));
        ProfileError(Renderer::plain().render(&[report]))
    }

    fn format_suggestion(&self) -> Option<String> {
        let UnknownName { name, valid_names } = self.unknown_name.as_ref()?;
        let name = name.to_lowercase();
        let similarity = |candidate: &str| strsim::jaro_winkler(&name, candidate);
        let best_match = valid_names.iter().max_by(|left, right| similarity(left).total_cmp(&similarity(right)))?;
        Some(format!("did you mean `{best_match}`?"))
    }

    fn format_valid_names(&self) -> Option<String> {
        Some(format!("expected one of: {}", self.unknown_name.as_ref()?.valid_names.join(", ")))
    }
}

impl From<toml::de::Error> for Diagnostic {
    fn from(error: toml::de::Error) -> Self {
        // serde reports the valid names only in its message: "unknown field `a`, expected `b` or `c`".
        let parse_unknown_name = |prefix, kind| {
            let (name, expected) = error.message().strip_prefix(prefix)?.rsplit_once("`, expected ")?;
            let quoted_names = expected.split('`').skip(1).step_by(2);
            Some(Self::unknown_name(kind, name, quoted_names))
        };
        let diagnostic = parse_unknown_name("unknown field `", "key")
            .or_else(|| parse_unknown_name("unknown variant `", "value"))
            .unwrap_or_else(|| Self::new(error.message()));
        Self { span: error.span(), ..diagnostic }
    }
}

impl From<Diagnostic> for ProfileError {
    fn from(diagnostic: Diagnostic) -> Self {
        match diagnostic.format_suggestion() {
            Some(suggestion) => Self(format!("{}: {suggestion}", diagnostic.message)),
            None => Self(diagnostic.message),
        }
    }
}
