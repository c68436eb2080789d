use jiff::{SignedDuration, Timestamp};
use uuid::Uuid;

use super::policy::{EntryTerms, PausePolicy};
use crate::cache::{Pause, PauseClass, PauseObservation, PauseStatistics};
use crate::transcript::{Digest, EventId};

const TTL_SECONDS: f64 = 300.0;

fn get_time(seconds: i64) -> Timestamp {
    Timestamp::UNIX_EPOCH + SignedDuration::from_secs(seconds)
}

/// Records a request at `seconds` that ends `previous_pause`, and returns the pause that it starts.
fn record_request(
    statistics: &mut PauseStatistics,
    seconds: i64,
    previous_pause: Option<Pause>,
    preamble_key: Option<Digest>,
) -> Pause {
    let turn_id = EventId(Uuid::new_v4());
    let started =
        Pause { turn_id, started_at: get_time(seconds), class: PauseClass::Conversation, prompt_tokens: 9000 };
    statistics.record_observation(&PauseObservation {
        default_ttl_seconds: TTL_SECONDS,
        started,
        ended: previous_pause.map(|pause| (pause, 1.0)),
        opens_conversation: previous_pause.is_none(),
        preamble_key,
    });
    started
}

fn select_ping_limit(statistics: &PauseStatistics, class: PauseClass, seconds: i64, read_price: f64) -> u32 {
    let policy = PausePolicy { statistics, class, default_ttl_seconds: TTL_SECONDS, now: get_time(seconds) };
    policy.select_ping_limit(EntryTerms { ttl_seconds: TTL_SECONDS, read_price, write_price: 1.25 }, read_price)
}

#[test]
fn initial_ping_limit_rises_as_the_read_price_falls() {
    let limits =
        [1.0, 0.1, 0.025].map(|price| select_ping_limit(&Default::default(), PauseClass::Conversation, 0, price));
    assert!(limits[0] == 0 && limits[1] > 0 && limits[2] > limits[1], "{limits:?}");
}

#[test]
fn open_pauses_count_only_for_the_time_that_has_passed() {
    let mut statistics = PauseStatistics::default();
    let initial_limit = select_ping_limit(&statistics, PauseClass::Conversation, 0, 0.1);
    (0..500).for_each(|_| _ = record_request(&mut statistics, 0, None, None));
    assert_eq!(select_ping_limit(&statistics, PauseClass::Conversation, 290, 0.1), initial_limit);
    assert_eq!(select_ping_limit(&statistics, PauseClass::Conversation, 7200, 0.1), 0);
}

#[test]
fn displaced_conversations_get_pings_only_if_they_return() {
    for returns in [true, false] {
        let (mut statistics, key) = (PauseStatistics::default(), Some(Digest::default()));
        for start_seconds in (0..30).map(|day| day * 86_400) {
            let first_pause = record_request(&mut statistics, start_seconds, None, key);
            record_request(&mut statistics, start_seconds + 10, None, key);
            assert_eq!(statistics.resolve_class(&first_pause), PauseClass::Displaced);
            if returns {
                record_request(&mut statistics, start_seconds + 400, Some(first_pause), key);
            }
        }
        assert_eq!(select_ping_limit(&statistics, PauseClass::Displaced, 30 * 86_400, 0.1) > 0, returns);
    }
}

#[test]
fn statistics_stay_bounded_and_survive_serialization() {
    let (mut statistics, mut random) = (PauseStatistics::default(), fastrand::Rng::with_seed(1));
    let (mut pauses, mut seconds) = ([None; 200], 0);
    for _ in 0..20_000 {
        seconds += random.i64(0..60);
        let (index, key) = (random.usize(..pauses.len()), Digest::from_parts(&[&[random.u8(..)]]));
        pauses[index] =
            Some(record_request(&mut statistics, seconds, pauses[index].filter(|_| random.bool()), Some(key)));
    }
    let text = serde_json::to_string(&statistics).unwrap();
    assert!(text.len() < 100_000, "{}", text.len());
    assert_eq!(serde_json::from_str::<PauseStatistics>(&text).unwrap(), statistics);
}
