//! Computes the geometry of stacked bars, in percent of the bar's full length.

use crate::accounting::{TokenBreakdown, UsageTotals};

pub struct BarSegment {
    pub css_class: &'static str,
    pub start: f64,
    pub size: f64,
}

/// Builds the bar of one request. The full length represents `max_tokens`.
pub fn build_request_bar(breakdown: &TokenBreakdown, max_tokens: u64) -> Vec<BarSegment> {
    let TokenBreakdown { cached, repaired, lost, new } = *breakdown;
    let parts = [("cached", cached), ("repaired", repaired), ("lost", lost), ("new", new)];
    stack_segments(parts.map(|(css_class, tokens)| (css_class, tokens as f64 / max_tokens.max(1) as f64)))
}

/// Builds a full-length bar for `totals`. It has no "repaired" segment, because `totals` does not record which cache hits
/// were due to repairs.
pub fn build_totals_bar(totals: &UsageTotals) -> Vec<BarSegment> {
    let Some(cached) = totals.reported_reuse().or(totals.estimated_reuse()) else { return Vec::new() };
    let lost = totals.tokens_lost() as f64 / totals.estimated_prompt_tokens.max(1) as f64;
    stack_segments([("cached", cached), ("lost", lost), ("new", 1.0)])
}

/// Places `fractions` end to end, clips them at 100%, and omits the empty ones.
pub fn stack_segments(fractions: impl IntoIterator<Item = (&'static str, f64)>) -> Vec<BarSegment> {
    let (mut segments, mut start) = (Vec::new(), 0.0);
    for (css_class, fraction) in fractions {
        let size = (fraction * 100.0).min(100.0 - start);
        if size > 0.0 {
            segments.push(BarSegment { css_class, start, size });
        }
        start += size;
    }
    segments
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bar_is_clipped_if_reported_cached_tokens_exceed_the_prompt() {
        let build_segments = |cached_tokens| {
            let totals = UsageTotals { measured_prompt_tokens: 100, cached_tokens, ..UsageTotals::default() };
            let segments = build_totals_bar(&totals);
            segments.iter().map(|segment| (segment.css_class, segment.start, segment.size)).collect::<Vec<_>>()
        };
        assert_eq!(build_segments(75), [("cached", 0.0, 75.0), ("new", 75.0, 25.0)]);
        assert_eq!(build_segments(900), [("cached", 0.0, 100.0)]);
    }
}
