use jiff::Timestamp;
use uuid::Uuid;

use super::request_log::TextLogLine;
use super::*;
use crate::transcript::{
    CacheBreak, CacheEstimate, Cause, ClientRequest, Digest, EventId, Lineage, Mode, Prices, PromptPosition,
    PromptPreamble, Repair, TurnKind, TurnReport, UpstreamTarget,
};

const HEALTH: StoreHealth =
    StoreHealth { is_up: true, error_count: 2, disk_bytes: 4096, cached_bytes: 100, queue_length: 0 };

fn build_estimate(prompt_tokens: u64, cached_tokens: u64) -> CacheEstimate {
    CacheEstimate {
        prompt_tokens,
        matched_tokens: cached_tokens,
        cacheable_tokens: cached_tokens,
        cached_tokens,
        cache_write_tokens: 0,
    }
}

/// Builds the report of a repaired clock change: the prompt costs 10,000 tokens directly, and 1,900 as projected.
fn build_clock_report() -> TurnReport {
    TurnReport {
        repairs: vec![Repair::ToolOrder, Repair::Clock],
        direct: build_estimate(10_000, 0),
        projected: build_estimate(10_000, 9_000),
        prices: Prices { input: Some(20.0), output: Some(100.0), ..Prices::default() },
        ..TurnReport::default()
    }
}

fn build_outcome(mode: Mode, kind: TurnKind, report: TurnReport) -> RequestOutcome {
    let (issuer, relation) = kind.into_parts();
    let (id, digest, dialect) = (EventId(Uuid::nil()), Digest::default(), Dialect::Chat);
    let preamble = PromptPreamble {
        id,
        system: Vec::new(),
        is_system_top_level: false,
        tools: [].into(),
        render_cache: Default::default(),
    };
    let request = ClientRequest {
        dialect,
        fields: [].into(),
        preamble: preamble.into(),
        messages: Default::default(),
        prefix_hash: digest,
        breakpoints: Vec::new(),
    };
    let (route, profile, model) = (String::from("main"), String::from("generic"), String::from("m1"));
    let turn = Turn {
        id,
        parent_id: (kind != TurnKind::Opening).then_some(id),
        timestamp: Timestamp::UNIX_EPOCH,
        lineage: Lineage {
            issuer,
            relation,
            is_parent_verified: true,
            root_turn_id: id,
            preamble_version: id,
            end_user_hash: None,
            client_session_hash: None,
            affinity_key: digest,
        },
        plan: request.to_unrepaired_plan(),
        request,
        target: UpstreamTarget {
            route: route.clone(),
            account_id: digest,
            cache_id: None,
            endpoint: None,
            fallback_model: None,
            profile: profile.clone(),
            profile_version: digest,
            model: model.clone(),
            dialect,
            mode,
        },
        options: Default::default(),
        report,
    };
    RequestOutcome {
        route,
        profile,
        dialect,
        model,
        status: 200,
        recorded_turn: Some((SessionId(Uuid::from_u128(0x0abc_def1 << 96)), turn.into())),
        finish_status: Some(FinishStatus::Finished),
        usage: Usage {
            prompt_tokens: Some(11_000),
            cached_tokens: Some(9_900),
            output_tokens: Some(40),
            ..Usage::default()
        },
        usage_hint: None,
        overhead: Duration::from_micros(80),
        time_to_first_byte: Some(Duration::from_millis(300)),
        duration: Duration::from_millis(1250),
    }
}

fn build_faithful_outcome(report: TurnReport) -> RequestOutcome {
    build_outcome(Mode::Faithful, TurnKind::Continuation, report)
}

fn format_line(outcome: &RequestOutcome) -> String {
    TextLogLine { outcome, cost: outcome.compute_cost().as_ref() }.to_string()
}

fn record_outcomes(outcomes: impl IntoIterator<Item = RequestOutcome>) -> Telemetry {
    let telemetry = Telemetry::default();
    outcomes.into_iter().for_each(|outcome| telemetry.record_request(&outcome));
    telemetry
}

/// Sums the samples of the metric `name` whose labels contain `label`.
#[track_caller]
fn sum_samples(telemetry: &Telemetry, name: &str, label: &str) -> f64 {
    let text = telemetry.encode_metrics(&HEALTH, &[]).unwrap();
    let samples = text.lines().filter(|line| line.split(['{', ' ']).next() == Some(&format!("refrain_{name}")));
    let values = samples.filter(|line| line.contains(label)).map(|line| line.rsplit(' ').next().unwrap());
    values.map(|value| value.parse::<f64>().unwrap()).reduce(|a, b| a + b).expect("a sample")
}

#[test]
fn log_line_lists_repairs_and_cache_break() {
    let cache_break =
        Some(CacheBreak { position: PromptPosition::Message(2), cause: Cause::MessageEdited, tokens_lost: 1_024 });
    assert_eq!(
        format_line(&build_faithful_outcome(TurnReport { cache_break, ..build_clock_report() })),
        "0abcdef1 m1: 11,000 in, 90% cached, 40 out, $0.0458, 1.2 s; repaired tool-order, clock; \
         break at message 3: message-edited, ~1,024 tokens lost"
    );
}

#[test]
fn unreported_usage_is_unknown_and_not_zero() {
    let build_unreported_outcome = || RequestOutcome {
        usage: Usage::default(),
        usage_hint: Some("use --details".into()),
        ..build_faithful_outcome(build_clock_report())
    };
    assert!(
        format_line(&build_unreported_outcome())
            .starts_with("0abcdef1 m1: ~10,000 in, cached unknown (~90% expected), ~$0.0380, 1.2 s")
    );

    let telemetry = record_outcomes([
        build_unreported_outcome(),
        build_unreported_outcome(),
        build_faithful_outcome(build_clock_report()),
    ]);
    assert_eq!(sum_samples(&telemetry, "unknown_usage_requests_total", ""), 2.0);
    assert_eq!(sum_samples(&telemetry, "usage_hint_info", r#"hint="use --details""#), 1.0);
    for (name, tokens) in [("measured_prompt", 11_000.0), ("cached", 9_900.0), ("expected_cached", 9_900.0)] {
        assert_eq!(sum_samples(&telemetry, &format!("{name}_tokens_total"), ""), tokens);
    }
}

#[test]
fn observe_mode_reports_potential_saving_without_repairs() {
    let observed = RequestOutcome {
        usage: Usage::default(),
        ..build_outcome(Mode::Observe, TurnKind::Continuation, build_clock_report())
    };
    assert!(
        format_line(&observed)
            .ends_with("; faithful would repair tool-order, clock; could save ~8,100 tokens ($0.1620)")
    );

    let telemetry = record_outcomes([observed]);
    assert_eq!(sum_samples(&telemetry, "repairs_total", ""), 0.0);
    assert_eq!(sum_samples(&telemetry, "estimated_saving_tokens", ""), 0.0);
    assert_eq!(sum_samples(&telemetry, "estimated_repaired_cost_tokens_total", ""), 1_900.0);
    assert_eq!(
        telemetry.format_savings(),
        "Observed 1 request. Faithful mode would have saved an estimated 8,100 tokens ($0.1620), 81% of the prompts' \
         cost. The prompts cost $0.2000 and the output $0.0000, $0.2000 in all."
    );
}

#[test]
fn negative_saving_lists_reasoning_and_summary_costs() {
    let reasoning_report = TurnReport {
        direct: build_estimate(1_000, 0),
        projected: build_estimate(1_500, 0),
        restored_reasoning: build_estimate(500, 0),
        ..build_clock_report()
    };
    // The summary costs 1,900 prompt tokens, and 40 output tokens at five times the input price.
    let summary = build_outcome(Mode::Faithful, TurnKind::Summary, build_clock_report());
    let usage = Usage { output_tokens: Some(40), ..Usage::default() };
    let outcomes = [build_faithful_outcome(reasoning_report), summary];
    let telemetry = record_outcomes(outcomes.map(|outcome| RequestOutcome { usage, ..outcome }));
    assert_eq!(
        telemetry.format_savings(),
        "Estimated net saving against going direct, over 1 request: -2,600 tokens (-$0.0520), -260% of the prompts' \
         cost. That is after spending 500 tokens ($0.0100) on restored reasoning and 2,100 tokens ($0.0420) on summaries. \
         The prompts cost $0.0720 and the output $0.0040, $0.0760 in all."
    );
    assert_eq!(sum_samples(&telemetry, "estimated_saving_tokens", ""), -2_600.0);
}

#[test]
fn refused_request_has_no_cost_or_saving() {
    let build_refused_outcome = |status| RequestOutcome {
        status,
        usage: Usage::default(),
        finish_status: None,
        ..build_faithful_outcome(build_clock_report())
    };
    assert_eq!(format_line(&build_refused_outcome(429)), "0abcdef1 m1: status 429, 1.2 s");

    let telemetry = record_outcomes([400, 429, 499, 502].map(build_refused_outcome));
    assert_eq!(*telemetry.savings.lock(), SavingsTotals::default());
    for status in ["4xx", "429", "499", "5xx"] {
        assert_eq!(sum_samples(&telemetry, "requests_total", &format!(r#"status="{status}""#)), 1.0);
    }
    assert_eq!(sum_samples(&telemetry, "requests_total", r#"model="other""#), 4.0);
}

#[test]
fn cache_misses_are_counted_by_reason() {
    let cache_break =
        Some(CacheBreak { position: PromptPosition::System(0), cause: Cause::SystemRewritten, tokens_lost: 700 });
    let build_uncached_outcome = |report| RequestOutcome {
        usage: Usage { prompt_tokens: Some(10_000), cached_tokens: Some(0), ..Usage::default() },
        ..build_faithful_outcome(report)
    };
    let telemetry = record_outcomes([
        build_uncached_outcome(TurnReport {
            cache_break,
            projected: build_estimate(10_000, 0),
            ..build_clock_report()
        }),
        build_uncached_outcome(TurnReport {
            projected: CacheEstimate { cached_tokens: 0, ..build_estimate(10_000, 8_000) },
            ..build_clock_report()
        }),
        build_uncached_outcome(build_clock_report()),
    ]);
    for (reason, tokens) in [("changed", 700.0), ("expired", 8_000.0), ("provider", 9_000.0)] {
        assert_eq!(sum_samples(&telemetry, "estimated_missed_tokens_total", reason), tokens);
    }
    assert_eq!(sum_samples(&telemetry, "estimated_lost_tokens_total", "system-rewritten"), 700.0);
    assert_eq!(sum_samples(&telemetry, "repairs_total", r#"kind="clock""#), 3.0);
}

#[test]
fn model_label_cardinality_is_bounded() {
    let build_outcome_for_model =
        |model: String| RequestOutcome { model, ..build_faithful_outcome(build_clock_report()) };
    let invalid_names = ["x".repeat(500), "two\nlines".into(), String::new()];
    let valid_names = (0..200).chain([0]).map(|index| format!("model-{index}"));
    let telemetry = record_outcomes(invalid_names.into_iter().chain(valid_names).map(build_outcome_for_model));
    let text = telemetry.encode_metrics(&HEALTH, &[]).unwrap();
    assert_eq!(text.matches("\nrefrain_prompt_tokens_total{").count(), metrics::MAX_MODEL_LABELS + 1);
    assert_eq!(sum_samples(&telemetry, "requests_total", r#"model="model-0""#), 2.0);
    assert_eq!(sum_samples(&telemetry, "requests_total", r#"model="other""#), 153.0);
}

#[test]
fn model_name_is_escaped_and_truncated() {
    let format_line_for_model = |model: &str| {
        format_line(&RequestOutcome { model: model.into(), ..build_faithful_outcome(build_clock_report()) })
    };
    assert!(
        format_line_for_model("a\u{1b}[2J\r\n\u{9b}\u{202e}é").starts_with(r"0abcdef1 a\u{1b}[2J\r\n\u{9b}\u{202e}é: ")
    );
    assert!(format_line_for_model(&format!("x{}", "é".repeat(5_000))).len() < 200);
}

#[test]
fn every_metric_is_documented() {
    let telemetry = record_outcomes([RequestOutcome {
        usage: Usage::default(),
        usage_hint: Some("a".into()),
        ..build_faithful_outcome(build_clock_report())
    }]);
    telemetry.record_failure("bad_request");
    let text = telemetry.encode_metrics(&HEALTH, &[]).unwrap();
    for name in text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(include_str!("../../docs/metrics.md").contains(&format!("`{name}`")), "{name}");
    }
}
