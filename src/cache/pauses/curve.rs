//! The Kaplan-Meier estimate of a pause's duration. It counts an open pause only for the time that has passed, so
//! conversations in progress are not mistaken for abandoned ones.

#[derive(Clone, Copy, Debug)]
pub struct PauseSample {
    /// The duration of the pause, or its duration so far if it is open.
    pub seconds: f64,
    pub weight: f64,
    /// The fraction of the prompt that the next request could reuse. `None` if the pause is open.
    pub reused_fraction: Option<f64>,
}

impl PauseSample {
    /// A pause that ended with a request that could reuse the whole prompt.
    pub fn ended(seconds: f64, weight: f64) -> Self {
        Self { seconds, weight, reused_fraction: Some(1.0) }
    }

    /// A pause that never ends.
    pub fn abandoned(weight: f64) -> Self {
        Self { seconds: f64::INFINITY, weight, reused_fraction: None }
    }
}

/// A step function of the time since a request.
pub struct ReturnCurve(Vec<CurvePoint>);

#[derive(Clone, Copy)]
struct CurvePoint {
    seconds: f64,
    idle_fraction: f64,
    reused_fraction: f64,
}

const INITIAL_POINT: CurvePoint = CurvePoint { seconds: 0.0, idle_fraction: 1.0, reused_fraction: 0.0 };

impl ReturnCurve {
    pub(super) fn new(mut samples: Vec<PauseSample>) -> Self {
        samples.sort_by(|left, right| left.seconds.total_cmp(&right.seconds));
        let mut remaining_weight: f64 = samples.iter().map(|sample| sample.weight).sum();
        let (mut points, mut point) = (Vec::new(), INITIAL_POINT);
        for sample in samples {
            if let Some(reused_fraction) = sample.reused_fraction {
                let ended_fraction = point.idle_fraction * sample.weight / remaining_weight.max(sample.weight);
                point = CurvePoint {
                    seconds: sample.seconds,
                    idle_fraction: point.idle_fraction - ended_fraction,
                    reused_fraction: point.reused_fraction + ended_fraction * reused_fraction,
                };
                points.push(point);
            }
            remaining_weight -= sample.weight;
        }
        Self(points)
    }

    /// Returns the fraction of prompt tokens whose conversation is still idle after `seconds`.
    pub fn get_idle_fraction(&self, seconds: f64) -> f64 {
        self.find_point(seconds).idle_fraction
    }

    /// Returns the fraction of prompt tokens that a request reuses within `seconds`.
    pub fn get_reused_fraction(&self, seconds: f64) -> f64 {
        self.find_point(seconds).reused_fraction
    }

    fn find_point(&self, seconds: f64) -> CurvePoint {
        let point_count = self.0.partition_point(|point| point.seconds <= seconds);
        self.0[..point_count].last().copied().unwrap_or(INITIAL_POINT)
    }
}
