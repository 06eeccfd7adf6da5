//! Scaling a gate's rates down while its app is slow or failing, and back up as it recovers.

use std::sync::atomic::Ordering::Relaxed;

use super::Metrics;
use crate::clock::{Micros, SECOND};
use crate::store::shared::registry::Counter;

/// A scale of one.
pub const WHOLE: u64 = 1_000_000;
const ROUND: Micros = SECOND / 4;
/// A round goes on until it has this many responses, or has lasted this long.
const ENOUGH: (u64, Micros) = (10, 2 * SECOND);
/// The app is slow when more than this share of responses are.
const SLOW_SHARE: f64 = 0.1;
const CUT: f64 = 0.7;
const GROWTH: f64 = 1.04;

#[derive(Clone, Copy)]
pub struct Goals {
    pub latency: Micros,
    /// The share of responses that may be errors.
    pub errors: f64,
    /// The least scale.
    pub floor: f64,
}

/// Its state is in the registry, so that an app's workers go by the same scale.
pub struct Controller {
    goals: Goals,
    /// `WHOLE` less the scale.
    cut: Counter,
    /// When this round began, or zero before the first.
    began: Counter,
    /// This round's requests admitted, responses, slow ones, errors, and total latency.
    round: [Counter; 5],
    last_mean_latency: Counter,
}

impl Controller {
    pub fn new(metrics: &Metrics, goals: Goals) -> Controller {
        let counter = |name: &str| metrics.counter(&format!("adaptive {name}"));
        Controller {
            goals,
            cut: counter("cut"),
            began: counter("began"),
            round: ["admitted", "responses", "slow", "errors", "latency"].map(counter),
            last_mean_latency: counter("mean"),
        }
    }

    pub fn note_admission(&self) {
        self.round[0].fetch_add(1, Relaxed);
    }

    pub fn note_response(&self, took: Micros, status: u16) {
        let figures =
            [1, (took > self.goals.latency).into(), (status >= 500).into(), took.max(0) as u64];
        for (total, figure) in self.round[1..].iter().zip(figures) {
            total.fetch_add(figure, Relaxed);
        }
    }

    /// The scale for a request that comes at `now`, in parts of `WHOLE`.
    pub fn scale(&self, now: Micros) -> u64 {
        // An odd number is never taken for the zero of a fresh registry.
        let (began, mark) = (self.began.load(Relaxed), now as u64 | 1);
        let age = if began == 0 { -1 } else { (mark as Micros).wrapping_sub(began as Micros) };
        let is_over = age >= ENOUGH.1 || (age >= ROUND && self.round[1].load(Relaxed) >= ENOUGH.0);
        let start_round = || self.began.compare_exchange(began, mark, Relaxed, Relaxed).is_ok();
        if age < 0 {
            start_round();
        } else if is_over && start_round() {
            self.end_round(age);
        }
        WHOLE.saturating_sub(self.cut.load(Relaxed))
    }

    fn end_round(&self, age: Micros) {
        let [admitted, responses, slow, errors, latency] =
            self.round.each_ref().map(|total| total.swap(0, Relaxed));
        let mean = latency / responses.max(1);
        let is_draining = mean < self.last_mean_latency.swap(mean, Relaxed) / 10 * 9;
        let is_slow = slow as f64 > SLOW_SHARE * responses as f64;
        let factor = if errors as f64 > self.goals.errors * responses as f64 {
            CUT
        } else if is_slow {
            // A backlog that is already shrinking needs time, not another cut.
            if is_draining { 1.0 } else { CUT }
        } else if responses == 0 && admitted > 0 {
            1.0
        } else {
            GROWTH.powf(age as f64 / ROUND as f64)
        };
        let scale = 1.0 - self.cut.load(Relaxed) as f64 / WHOLE as f64;
        let scale = (scale * factor).max(self.goals.floor).min(1.0);
        self.cut.store(((1.0 - scale) * WHOLE as f64).round() as u64, Relaxed);
    }
}
