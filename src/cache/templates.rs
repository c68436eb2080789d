//! Learns which lines of a tenant's system prompts are shared, and which vary. It holds hashes and sizes only.
//!
//! A *variant* is one distinct system prompt. A *template* is the latest variant of a series of similar ones, with
//! the *streak* of each line: the number of consecutive variants that contained it. Lines of the application's own
//! text have the longest streak, and a line of one user's data has a streak of 1.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::dialect::{ContentPart, read};
use crate::text::LineStability;
use crate::transcript::{PromptPreamble, SessionId, Turn};

/// A line belongs to the template once this many variants in a row contain it.
const MIN_SHARED_STREAK: u8 = 3;
/// Streaks saturate at this length, so a line that the application adds becomes stable after this many variants.
const MAX_STREAK: u8 = 32;
const MAX_TEMPLATES: usize = 16;
/// The number of variants that a template recognizes when they are sent again.
const MAX_RECENT_VARIANTS: usize = 16;
/// A system prompt with more lines than this is not observed.
const MAX_LINES: usize = 4096;
/// Two variants are related if they share lines of at least this total size.
const MIN_SHARED_BYTES: u64 = 256;

/// The templates of one tenant, cache and model, least recently changed first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Templates(Vec<Template>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Template {
    /// The session that sent the latest variant.
    session_id: SessionId,
    /// The hashes of the latest variants, oldest first.
    variant_hashes: Vec<u64>,
    total_bytes: u64,
    streaks: LineStreaks,
}

/// The hash and streak of each distinct line of one variant, sorted by hash.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LineStreaks {
    lines: Vec<(u32, u8)>,
    longest_streak: u8,
}

/// One variant.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TemplateObservation {
    variant_hash: u64,
    /// The hash and size of each distinct line, sorted by hash.
    lines: Vec<(u32, u32)>,
}

impl TemplateObservation {
    /// Returns `None` if `turn` adds nothing to `known`. A turn that reuses an earlier plan is skipped, so that a
    /// conversation with a clock does not hash its system text on every request.
    pub fn from_turn(turn: &Turn, known: &Templates) -> Option<Self> {
        let preamble = &turn.request.preamble;
        if turn.plan.reused_message_count > 0 || known.find_by_variant(hash_variant(preamble)).is_some() {
            return None;
        }
        Self::from_preamble(preamble)
    }

    /// Returns `None` if the system text of `preamble` is too short or too long to be a variant.
    pub fn from_preamble(preamble: &PromptPreamble) -> Option<Self> {
        let mut lines = Vec::new();
        for part in preamble.system.iter().flat_map(|message| read::read_neutral_content(message).parts) {
            let ContentPart::Text(json) = part else { continue };
            let text = json.to_text()?;
            let non_blank = text.lines().map(str::trim).filter(|line| !line.is_empty());
            lines.extend(non_blank.map(|line| (hash_line(line), line.len() as u32)).take(MAX_LINES + 1));
            if lines.len() > MAX_LINES {
                return None;
            }
        }
        lines.sort_unstable();
        lines.dedup_by_key(|(hash, _)| *hash);
        let observation = Self { variant_hash: hash_variant(preamble), lines };
        (observation.count_bytes() >= MIN_SHARED_BYTES).then_some(observation)
    }

    fn count_bytes(&self) -> u64 {
        self.lines.iter().map(|&(_, size)| u64::from(size)).sum()
    }

    fn count_shared_bytes(&self, template: &Template) -> u64 {
        let shared = self.lines.iter().filter(|&&(hash, _)| template.streaks.get_streak(hash) > 0);
        shared.map(|&(_, size)| u64::from(size)).sum()
    }

    /// Returns the streaks of the lines, given those of the `previous` variant. `increment` is 0 for a variant that
    /// `previous` has already counted.
    fn extend_streaks(&self, previous: &LineStreaks, increment: u8) -> LineStreaks {
        let extend = |&(hash, _): &(u32, u32)| (hash, (previous.get_streak(hash) + increment).clamp(1, MAX_STREAK));
        let lines: Vec<_> = self.lines.iter().map(extend).collect();
        LineStreaks { longest_streak: lines.iter().map(|&(_, streak)| streak).max().unwrap_or(0), lines }
    }
}

impl Templates {
    /// Adds a variant that `session_id` sent. A variant that is already known changes nothing.
    pub fn observe(&mut self, observation: &TemplateObservation, session_id: SessionId) {
        if self.find_by_variant(observation.variant_hash).is_some() {
            return;
        }
        let closest = self.find_closest(observation);
        let (mut variant_hashes, streaks) = match closest.map(|(index, _)| &self.0[index]) {
            Some(previous) => (previous.variant_hashes.clone(), observation.extend_streaks(&previous.streaks, 1)),
            None => (Vec::new(), observation.extend_streaks(&LineStreaks::default(), 1)),
        };
        variant_hashes.push(observation.variant_hash);
        variant_hashes.drain(..variant_hashes.len().saturating_sub(MAX_RECENT_VARIANTS));

        match closest {
            Some((index, shared_bytes)) if 2 * shared_bytes >= self.0[index].total_bytes => _ = self.0.remove(index),
            // A distant match is kept, because it may be another application that shares only boilerplate. Related
            // templates are evicted first, so that one application's variants cannot displace the others.
            _ if self.0.len() >= MAX_TEMPLATES => {
                let is_related = |template: &Template| observation.count_shared_bytes(template) >= MIN_SHARED_BYTES;
                self.0.remove(self.0.iter().position(is_related).unwrap_or(0));
            }
            _ => {}
        }
        self.0.push(Template { session_id, variant_hashes, total_bytes: observation.count_bytes(), streaks });
    }

    /// Removes the templates that hold the line hashes of a session for which `is_deleted` is true.
    pub fn remove_sessions(&mut self, is_deleted: impl Fn(SessionId) -> bool) {
        self.0.retain(|template| !is_deleted(template.session_id));
    }

    /// Returns the streaks of the system lines of `preamble`, or `None` before the third variant of its template.
    pub fn compute_streaks(&self, preamble: &PromptPreamble) -> Option<LineStreaks> {
        let known = self.find_by_variant(hash_variant(preamble));
        let increment = u8::from(known.is_none());
        let is_old_enough = |template: &Template| template.streaks.longest_streak + increment >= MIN_SHARED_STREAK;
        // A constant system prompt returns here, before its text is decoded.
        if !known.map_or_else(|| self.0.iter().any(is_old_enough), is_old_enough) {
            return None;
        }
        let observation = TemplateObservation::from_preamble(preamble)?;
        let template = known.or_else(|| Some(&self.0[self.find_closest(&observation)?.0]))?;
        let streaks = observation.extend_streaks(&template.streaks, increment);
        (streaks.longest_streak >= MIN_SHARED_STREAK).then_some(streaks)
    }

    fn find_by_variant(&self, variant_hash: u64) -> Option<&Template> {
        self.0.iter().rfind(|template| template.variant_hashes.contains(&variant_hash))
    }

    /// Returns the index of the template that shares the most bytes with `observation`, and that byte count.
    fn find_closest(&self, observation: &TemplateObservation) -> Option<(usize, u64)> {
        let shared_sizes = self.0.iter().map(|template| observation.count_shared_bytes(template)).enumerate();
        shared_sizes.filter(|&(_, size)| size >= MIN_SHARED_BYTES).max_by_key(|&(_, size)| size)
    }
}

impl LineStreaks {
    /// Returns the streaks of the last of `preambles`, which are consecutive variants.
    pub fn from_series<'a>(preambles: impl IntoIterator<Item = &'a PromptPreamble>) -> Option<Self> {
        preambles.into_iter().try_fold(Self::default(), |previous, preamble| {
            Some(TemplateObservation::from_preamble(preamble)?.extend_streaks(&previous, 1))
        })
    }

    pub fn classify_line(&self, line: &str) -> LineStability {
        match self.get_streak(hash_line(line.trim())) {
            0 | 1 => LineStability::Unique,
            streak if streak < self.longest_streak => LineStability::Recurring,
            _ => LineStability::Stable,
        }
    }

    fn get_streak(&self, line_hash: u32) -> u8 {
        self.lines.binary_search_by_key(&line_hash, |&(hash, _)| hash).map_or(0, |index| self.lines[index].1)
    }
}

fn hash_line(line: &str) -> u32 {
    xxh3_64(line.as_bytes()) as u32
}

fn hash_variant(preamble: &PromptPreamble) -> u64 {
    let mut hasher = Xxh3::new();
    preamble.system.iter().for_each(|message| hasher.update(&message.metadata.canonical_hash.0));
    hasher.digest()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use uuid::Uuid;

    use super::*;
    use crate::transcript::{Dialect, EventId, Role};

    fn generate_lines(name: &str, line_count: usize) -> String {
        (0..line_count).map(|number| format!("This is line {number} of the text that is named {name}.\n")).collect()
    }

    fn build_preamble(text: &str) -> PromptPreamble {
        PromptPreamble {
            id: EventId(Uuid::nil()),
            system: vec![Arc::new(read::build_text_message(Dialect::Chat, Role::System, text))],
            is_system_top_level: false,
            tools: Arc::new([]),
            render_cache: Default::default(),
        }
    }

    /// Returns the stability of the last line of `text` before it is observed.
    fn observe_text(templates: &mut Templates, text: &str) -> Option<LineStability> {
        let preamble = build_preamble(text);
        let streaks = templates.compute_streaks(&preamble);
        templates.observe(&TemplateObservation::from_preamble(&preamble).unwrap(), SessionId(Uuid::nil()));
        streaks.map(|streaks| streaks.classify_line(text.lines().last().unwrap()))
    }

    #[test]
    fn edited_line_becomes_stable() {
        let (mut templates, handbook) = (Templates::default(), generate_lines("handbook", 20));
        let mut observe_variant =
            |user_id: u8, rule: &str| observe_text(&mut templates, &format!("User: {user_id}\n{handbook}{rule}"));
        assert_eq!(
            [0, 1, 2].map(|user_id| observe_variant(user_id, "Old rule.")),
            [None, None, Some(LineStability::Stable)]
        );
        let stabilities: Vec<_> = (0..MAX_STREAK).filter_map(|user_id| observe_variant(user_id, "New rule.")).collect();
        assert_eq!(stabilities[..2], [LineStability::Unique, LineStability::Recurring]);
        assert_eq!(stabilities.last(), Some(&LineStability::Stable));
    }

    #[test]
    fn variants_of_one_application_do_not_evict_another() {
        let mut templates = Templates::default();
        let format_rare_variant = |user_id| format!("User: {user_id}\n{}", generate_lines("rare", 20));
        (0..2).for_each(|user_id| _ = observe_text(&mut templates, &format_rare_variant(user_id)));
        for number in 0..4 * MAX_TEMPLATES {
            observe_text(&mut templates, &(generate_lines(&number.to_string(), 50) + &generate_lines("handbook", 10)));
        }
        assert_eq!(templates.0.len(), MAX_TEMPLATES);
        assert_eq!(observe_text(&mut templates, &format_rare_variant(2)), Some(LineStability::Stable));

        templates.remove_sessions(|_| true);
        assert_eq!(templates, Templates::default());
    }
}
