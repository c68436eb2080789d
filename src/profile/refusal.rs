//! Classifies an upstream's error response with the patterns of a profile.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock, OnceLock};

use regex::bytes::{Captures, Regex, RegexBuilder};
use schemars::JsonSchema;
use serde::Deserialize;
use toml::Spanned;

use super::{Diagnostic, constraints};
use crate::transcript::{Dialect, LearnedConstraint, MediaType, Requirement};

/// How much of an error body is searched. The cause is at its start, and the rest only quotes the request.
const MAX_SEARCHED_BYTES: usize = 32 << 10;

/// What an upstream's error means.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    Constraint(LearnedConstraint),
    /// The prompt is too long for the window, whose size in tokens the error may give.
    Overflow {
        window: Option<u64>,
    },
}

/// An error that refrain can act on.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Refusal")]
pub(super) struct RefusalRule {
    means: RefusalKind,
    /// The requirement that the request violates, with `means = "unmet-requirement"`.
    requirement: Option<Requirement>,
    /// Regular expressions, any of which may match anywhere in the error's body, in any letter case.
    #[schemars(with = "Vec<String>")]
    patterns: Vec<Spanned<String>>,
    /// The statuses that it comes with.
    #[serde(default = "list_default_statuses")]
    status: Vec<u16>,
    /// The dialects of the requests that it answers. Unset, any.
    sent: Option<Vec<Dialect>>,
    /// Compiled on first use, because most processes never receive an error.
    #[serde(skip)]
    compiled: OnceLock<Vec<Regex>>,
}

fn list_default_statuses() -> Vec<u16> {
    vec![400, 413, 422]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
enum RefusalKind {
    /// The prompt is too long. A group `window` may capture the limit.
    Overflow,
    NeedsReasoning,
    RefusesReasoning,
    /// A signature or encrypted reasoning in this history can't be verified.
    StaleReasoning,
    /// A group `name` captures the parameter.
    RefusesParameter,
    /// Groups `name` and `to` capture the parameter and what to call it.
    RenamesParameter,
    /// A group `name` captures the key.
    RefusesMessageKey,
    RefusesImages,
    RefusesAudio,
    RefusesVideo,
    RefusesFiles,
    RefusesDeveloperRole,
    RefusesLateSystem,
    RefusesMarks,
    SpeaksChat,
    SpeaksMessages,
    SpeaksResponses,
    /// A group `name` captures the reasoning effort.
    RefusesEffort,
    /// The key `requirement` names it.
    UnmetRequirement,
    /// Relay the error, whatever a later pattern would make of it.
    Nothing,
}

pub(super) fn classify_error(rules: &[Arc<RefusalRule>], sent: Dialect, status: u16, body: &[u8]) -> Option<Refusal> {
    let mut candidates = rules.iter().filter(|rule| rule.applies_to(sent, status)).peekable();
    candidates.peek()?;
    let text = unescape_ascii(body.get(..MAX_SEARCHED_BYTES).unwrap_or(body));
    let text = remove_quoted_request(&text);
    for rule in candidates {
        for captures in rule.get_regexes().iter().flat_map(|regex| regex.captures_iter(text)) {
            match rule.means.to_refusal(&captures, rule.requirement, sent) {
                Some(Refusal::Constraint(constraint)) if !constraints::preserves_contract(&constraint) => {}
                refusal => return refusal,
            }
        }
    }
    None
}

/// Decodes JSON escapes of ASCII characters at any nesting depth, because a gateway embeds its upstream's error
/// as a string in its own.
fn unescape_ascii(body: &[u8]) -> Cow<'_, [u8]> {
    static ESCAPE: LazyLock<Regex> =
        LazyLock::new(|| compile_pattern(r"\\+(?:u00([0-7][0-9a-f])|([nrt]))?").expect("the pattern is valid"));
    ESCAPE.replace_all(body, |captures: &Captures<'_>| {
        let code = captures.get(1).and_then(|hex| u8::from_str_radix(str::from_utf8(hex.as_bytes()).ok()?, 16).ok());
        Vec::from_iter(code.or(captures.get(2).map(|_| b' ')))
    })
}

/// Cuts `text` at its `input` key. Validators quote the request there, and a prompt may mention errors.
fn remove_quoted_request(text: &[u8]) -> &[u8] {
    let quote = [br#""input":"#, br"'input':"].iter().filter_map(|key| memchr::memmem::find(text, *key)).min();
    quote.and_then(|offset| text.get(..offset)).unwrap_or(text)
}

fn compile_pattern(pattern: &str) -> Result<Regex, regex::Error> {
    // Unicode classes are not needed, and would make each compiled pattern many times larger.
    RegexBuilder::new(pattern).case_insensitive(true).dot_matches_new_line(true).unicode(false).build()
}

impl RefusalRule {
    /// Returns an error for a pattern that doesn't compile, or that lacks a capture group that `means` needs.
    pub fn validate(&self) -> Result<(), Diagnostic> {
        let required_groups: &[&str] = match self.means {
            RefusalKind::RefusesParameter | RefusalKind::RefusesMessageKey | RefusalKind::RefusesEffort => &["name"],
            RefusalKind::RenamesParameter => &["name", "to"],
            _ => &[],
        };
        for pattern in &self.patterns {
            let build_diagnostic = |message: String| Diagnostic::new(message).with_span(pattern.span());
            if (self.means == RefusalKind::UnmetRequirement) != self.requirement.is_some() {
                return Err(build_diagnostic(
                    "`requirement` and `means = \"unmet-requirement\"` must be set together".into(),
                ));
            }
            let regex = compile_pattern(pattern.get_ref()).map_err(|error| {
                // The lines before the last repeat the pattern, which the snippet shows.
                let error = error.to_string();
                build_diagnostic(format!(
                    "bad pattern: {}",
                    error.lines().last().unwrap_or_default().trim_start_matches("error: ")
                ))
            })?;
            if let Some(group) =
                required_groups.iter().find(|group| !regex.capture_names().any(|name| name == Some(group)))
            {
                return Err(build_diagnostic(format!(r"the pattern needs a group `{group}`, as in (?<{group}>\w+)")));
            }
        }
        Ok(())
    }

    fn applies_to(&self, sent: Dialect, status: u16) -> bool {
        self.status.contains(&status) && self.sent.as_ref().is_none_or(|dialects| dialects.contains(&sent))
    }

    fn get_regexes(&self) -> &[Regex] {
        // No pattern fails to compile: `validate` checks a user's file when it is loaded, and a test checks the
        // built-in profiles.
        self.compiled
            .get_or_init(|| self.patterns.iter().flat_map(|pattern| compile_pattern(pattern.get_ref())).collect())
    }
}

impl RefusalKind {
    fn to_refusal(self, captures: &Captures<'_>, requirement: Option<Requirement>, sent: Dialect) -> Option<Refusal> {
        let group = |name| str::from_utf8(captures.name(name)?.as_bytes()).ok();
        let require_dialect = |dialect| (dialect != sent).then_some(LearnedConstraint::RequiresDialect(dialect));
        let constraint = match self {
            Self::Nothing => return None,
            Self::Overflow => {
                let window = group("window").and_then(|digits| digits.replace(',', "").parse().ok());
                return Some(Refusal::Overflow { window: window.filter(|&tokens| tokens > 0) });
            }
            Self::UnmetRequirement => LearnedConstraint::Requires(requirement?),
            Self::RefusesEffort => LearnedConstraint::RefusesEffort(group("name")?.to_ascii_lowercase()),
            Self::NeedsReasoning => LearnedConstraint::NeedsReasoning,
            Self::RefusesReasoning => LearnedConstraint::RefusesReasoning,
            Self::StaleReasoning => LearnedConstraint::StaleReasoning,
            Self::RefusesParameter => constraints::classify_refused_parameter(group("name")?, sent),
            Self::RenamesParameter => {
                LearnedConstraint::RenamesParameter { from: group("name")?.into(), to: group("to")?.into() }
            }
            Self::RefusesMessageKey => constraints::classify_refused_message_key(group("name")?),
            Self::RefusesImages => LearnedConstraint::RefusesPart(MediaType::Image),
            Self::RefusesAudio => LearnedConstraint::RefusesPart(MediaType::Audio),
            Self::RefusesVideo => LearnedConstraint::RefusesPart(MediaType::Video),
            Self::RefusesFiles => LearnedConstraint::RefusesPart(MediaType::File),
            Self::RefusesDeveloperRole => LearnedConstraint::RefusesDeveloperRole,
            Self::RefusesLateSystem => LearnedConstraint::RefusesLateSystem,
            Self::RefusesMarks => LearnedConstraint::RefusesBreakpoints,
            Self::SpeaksChat => require_dialect(Dialect::Chat)?,
            Self::SpeaksMessages => require_dialect(Dialect::Messages)?,
            Self::SpeaksResponses => require_dialect(Dialect::Responses)?,
        };
        Some(Refusal::Constraint(constraint))
    }
}
