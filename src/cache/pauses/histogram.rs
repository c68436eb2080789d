//! The durations of one class of pauses, in bounded memory.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{MAX_PAUSE_LIFETIMES, Pause, PauseSample};

const HALF_LIFE_DAYS: f64 = 60.0;
const SECONDS_PER_DAY: i64 = 86_400;
/// Durations that differ by less than about 9% share a bucket.
const BUCKETS_PER_DOUBLING: f64 = 8.0;
/// All durations below this fraction of the default lifetime share a bucket.
const MIN_BUCKET_LIFETIMES: f64 = 0.5;
/// Open pauses are grouped by start time, into this many slots per default lifetime.
const SLOTS_PER_LIFETIME: f64 = 4.0;

/// All weights are in prompt tokens, decayed from the day on which the pause started to `day`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct PauseHistogram {
    /// Days since the Unix epoch.
    day: i64,
    /// The pauses that have ended, by the logarithm of their duration.
    ended: BTreeMap<i32, Bucket>,
    /// The weight of the pauses that have not ended, by the end of their slot in Unix milliseconds. A weight is
    /// negative while another replica has recorded the start of a pause and not yet stored it.
    open: BTreeMap<i64, f64>,
    /// The weight of the pauses that exceeded `MAX_PAUSE_LIFETIMES`.
    abandoned_weight: f64,
    pause_count: f64,
    total_weight: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Bucket {
    weight: f64,
    /// The part of `weight` that the next request could reuse.
    reused_weight: f64,
    /// The weighted sum of the durations. Their mean is exact for a client with a fixed period.
    weighted_seconds: f64,
}

impl PauseHistogram {
    pub fn start_pause(&mut self, pause: &Pause, ttl_seconds: f64) {
        self.advance_to(pause.started_at, ttl_seconds);
        let weight = self.get_weight(pause);
        *self.open.entry(get_slot(pause, ttl_seconds)).or_default() += weight;
        self.pause_count += 1.0;
        self.total_weight += weight;
    }

    /// Removes `pause` from the open pauses.
    pub fn remove_pause(&mut self, pause: &Pause, ttl_seconds: f64) {
        let (slot, weight) = (get_slot(pause, ttl_seconds), self.get_weight(pause));
        let slot_weight = self.open.entry(slot).or_default();
        *slot_weight -= weight;
        // The tolerance allows for rounding errors.
        if slot_weight.abs() <= weight * 1e-6 {
            self.open.remove(&slot);
        }
    }

    pub fn end_pause(&mut self, pause: &Pause, ended_at: Timestamp, reused_fraction: f64, ttl_seconds: f64) {
        self.advance_to(ended_at, ttl_seconds);
        let seconds = ended_at.duration_since(pause.started_at).as_secs_f64().max(0.0);
        if seconds >= MAX_PAUSE_LIFETIMES * ttl_seconds {
            return;
        }
        self.remove_pause(pause, ttl_seconds);
        let weight = self.get_weight(pause);
        // A bucket ends exactly at the default lifetime, so hits and misses are never averaged.
        let index = ((seconds / ttl_seconds).max(MIN_BUCKET_LIFETIMES).log2() * BUCKETS_PER_DOUBLING).ceil() as i32;
        let bucket = self.ended.entry(index).or_default();
        bucket.weight += weight;
        bucket.reused_weight += weight * reused_fraction;
        bucket.weighted_seconds += weight * seconds;
    }

    pub fn get_mean_weight(&self) -> Option<f64> {
        (self.total_weight > 0.0).then(|| self.total_weight / self.pause_count)
    }

    pub fn iter_samples(&self, now: Timestamp) -> impl Iterator<Item = PauseSample> {
        let ended = self.ended.values().map(|bucket| PauseSample {
            seconds: bucket.weighted_seconds / bucket.weight,
            weight: bucket.weight,
            reused_fraction: Some(bucket.reused_weight / bucket.weight),
        });
        let open = self.open.iter().map(move |(&slot, &weight)| PauseSample {
            seconds: now.as_millisecond().saturating_sub(slot) as f64 / 1e3,
            weight,
            reused_fraction: None,
        });
        ended.chain(open).chain([PauseSample::abandoned(self.abandoned_weight)]).filter(|sample| sample.weight > 0.0)
    }

    /// Decays the weights to the day of `now`, and counts the oldest open pauses as abandoned.
    fn advance_to(&mut self, now: Timestamp, ttl_seconds: f64) {
        let day = get_day(now);
        if day > self.day {
            let factor = compute_decay(day - self.day);
            let bucket_sums = (self.ended.values_mut())
                .flat_map(|bucket| [&mut bucket.weight, &mut bucket.reused_weight, &mut bucket.weighted_seconds]);
            let totals = [&mut self.abandoned_weight, &mut self.pause_count, &mut self.total_weight];
            for sum in bucket_sums.chain(self.open.values_mut()).chain(totals) {
                *sum *= factor;
            }
            self.day = day;
        }
        let oldest_slot = now.as_millisecond().saturating_sub((MAX_PAUSE_LIFETIMES * ttl_seconds * 1e3) as i64);
        while let Some(slot) = self.open.first_entry().filter(|slot| *slot.key() < oldest_slot) {
            self.abandoned_weight += slot.remove().max(0.0);
        }
    }

    fn get_weight(&self, pause: &Pause) -> f64 {
        pause.prompt_tokens as f64 * compute_decay(self.day - get_day(pause.started_at))
    }
}

fn get_day(time: Timestamp) -> i64 {
    time.as_second().div_euclid(SECONDS_PER_DAY)
}

fn compute_decay(day_count: i64) -> f64 {
    0.5_f64.powf(day_count.max(0) as f64 / HALF_LIFE_DAYS)
}

fn get_slot(pause: &Pause, ttl_seconds: f64) -> i64 {
    let slot_milliseconds = ((ttl_seconds * 1e3 / SLOTS_PER_LIFETIME) as i64).max(1);
    (pause.started_at.as_millisecond().div_euclid(slot_milliseconds) + 1).saturating_mul(slot_milliseconds)
}
