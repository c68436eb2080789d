//! Tests of session lists, session statistics and hourly totals.

use jiff::SignedDuration;

use super::generator::{ConversationGenerator, ConversationStep, START_TIME};
use super::{TENANT_A, TENANT_B, TestBackend, suite};
use crate::accounting::{SessionStats, UsageLabels};
use crate::store::{SessionListQuery, StoreErrorKind};
use crate::transcript::{Cause, Mode};

suite!([sqlite, memory, postgres]:
    session_stats_accumulate_across_commits,
    title_is_the_first_user_text_without_injected_tags,
    lists_are_searched_filtered_and_paged,
    a_prefix_resolves_unless_it_is_ambiguous,
    hourly_totals_include_deleted_sessions,
);

async fn session_stats_accumulate_across_commits(backend: TestBackend) {
    let (store, mut generator) = (backend.open_store().await, ConversationGenerator::new(0));
    let session = store.create_committed_session(TENANT_A, &mut generator, "Mend the gate", "Yes.").await;
    assert!(!store.get_listing(session.id).await.unwrap().unwrap().stats.is_retention_exempt);
    generator.mode = Mode::Observe;
    store.append_and_commit(&session, generator.generate_step(ConversationStep::Checkpoint)).await;

    let summary = store.get_listing(session.id).await.unwrap().unwrap().stats;
    assert_eq!(summary, session.read(|transcript| SessionStats::from_events(transcript.events(), transcript)));
    assert_eq!(
        (summary.created, summary.updated, summary.message_count, summary.is_retention_exempt),
        (START_TIME, generator.now, 4, true)
    );
    assert_eq!([summary.title, summary.route, summary.model], ["Mend the gate", "local", "small"]);
    let totals = summary.totals;
    assert_eq!(
        (totals.requests, totals.repaired_requests, totals.prompt_tokens, totals.reported_reuse()),
        (2, 1, 2200, Some(0.8))
    );
    assert_eq!(
        [totals.net_saving().tokens, totals.potential_saving.tokens, totals.direct_cost.dollars * 1e6].map(f64::round),
        [792.0, 198.0, 2816.0]
    );
    assert_eq!(totals.estimated_reuse(), Some(0.4));
    // The break of a first request is a miss between conversations.
    for cause in [Cause::BetweenConversations, Cause::Clock] {
        let loss = totals.misses_by_cause[&cause];
        assert_eq!((loss.request_count, loss.tokens_lost), (1, 150));
    }
    let labels = UsageLabels { route: "local".into(), model: "small".into(), user: String::new() };
    assert_eq!(store.get_labeled_totals(START_TIME).await.unwrap(), [(labels, totals)]);
}

async fn title_is_the_first_user_text_without_injected_tags(backend: TestBackend) {
    let store = backend.open_store().await;
    for (text, title) in [
        ("<notes a=\"1\">\n<b>x</b></notes>\n<env>y</env> Paint\r\n the\u{0}\u{1b}fence ", "Paint the fence"),
        ("<env>y</env><query>Paint it</query>", "Paint it"),
        ("<3 you, 2 > 1", "<3 you, 2 > 1"),
        (&"é".repeat(500), &format!("{}…", "é".repeat(80))),
    ] {
        let session = store.create_committed_session(TENANT_A, &mut ConversationGenerator::new(0), text, "Yes.").await;
        assert_eq!(store.get_listing(session.id).await.unwrap().unwrap().stats.title, title);
    }
}

async fn lists_are_searched_filtered_and_paged(backend: TestBackend) {
    let store = backend.open_store().await;
    for (seed, tenant, title) in
        [(1, TENANT_A, "Écrire 100%"), (2, TENANT_B, "a_b!"), (3, TENANT_A, "axb"), (4, TENANT_A, "1000")]
    {
        store.create_committed_session(tenant, &mut ConversationGenerator::new(seed), title, "Yes.").await;
    }
    let list_titles = async |query: SessionListQuery| {
        let page = store.list_sessions(&query).await.unwrap();
        (page.sessions.into_iter().map(|listing| listing.stats.title).collect::<Vec<_>>().join(","), page.total_count)
    };
    assert_eq!(list_titles(SessionListQuery::default()).await, ("1000,axb,a_b!,Écrire 100%".into(), 4));
    assert_eq!(
        list_titles(SessionListQuery { tenant: Some(TENANT_A), limit: 1, offset: 1, ..SessionListQuery::default() })
            .await,
        ("axb".into(), 3)
    );
    assert_eq!(
        list_titles(SessionListQuery { limit: usize::MAX, offset: usize::MAX, ..SessionListQuery::default() }).await,
        (String::new(), 4)
    );
    for (search, found) in [("éCRIRE", "Écrire 100%"), ("100%", "Écrire 100%"), (" a_b! ", "a_b!"), ("'\\\0", "")] {
        assert_eq!(
            list_titles(SessionListQuery { search: search.into(), ..SessionListQuery::default() }).await.0,
            found
        );
    }
    let earlier = store.list_sessions_before(TENANT_A, START_TIME + SignedDuration::from_secs(4), 5).await.unwrap();
    assert_eq!(earlier.iter().map(|listing| &listing.stats.title).collect::<Vec<_>>(), ["axb", "Écrire 100%"]);
}

async fn a_prefix_resolves_unless_it_is_ambiguous(backend: TestBackend) {
    let (store, mut ids) = (backend.open_store().await, Vec::new());
    assert_eq!(store.resolve_session_id("last").await.unwrap_err().kind, StoreErrorKind::NotFound);
    for seed in 0..17 {
        ids.push(
            store.create_committed_session(TENANT_A, &mut ConversationGenerator::new(seed), "hello", "hi").await.id,
        );
    }
    let last = ids[16].to_string();
    for name in ["last", " Last\n", &last, &last[..11].to_uppercase()] {
        assert_eq!(store.resolve_session_id(name).await.unwrap(), ids[16]);
    }
    for name in ["", "-", "nonsense", "é", &format!("{last}0"), "00000000-0000-0"] {
        assert_eq!(store.resolve_session_id(name).await.unwrap_err().kind, StoreErrorKind::NotFound, "{name}");
    }
    // There are sixteen hex digits, so at least two of seventeen ids start with the same one.
    let mut names: Vec<_> = ids.iter().map(ToString::to_string).collect();
    names.sort();
    let ids_with_same_digit = names.windows(2).find(|pair| pair[0][..1] == pair[1][..1]).unwrap();
    let error = store.resolve_session_id(&ids_with_same_digit[0][..1]).await.unwrap_err();
    assert!(
        error.kind == StoreErrorKind::Ambiguous && ids_with_same_digit.iter().all(|id| error.to_string().contains(id)),
        "{error}"
    );
}

async fn hourly_totals_include_deleted_sessions(backend: TestBackend) {
    let store = backend.open_store().await;
    for seconds in [10, 3700, 3800, 11_000] {
        let session =
            store.create_committed_session(TENANT_A, &mut ConversationGenerator::new(seconds), "hello", "hi").await;
        store.delete_session(session.id).await.unwrap();
    }
    let hours = store.get_hourly_totals(START_TIME + SignedDuration::from_mins(90)).await.unwrap();
    let actual: Vec<_> = hours
        .iter()
        .map(|hour| (hour.start.duration_since(START_TIME).as_hours(), hour.totals.tokens_lost()))
        .collect();
    assert_eq!(actual, [(1, 300), (3, 150)]);
}
