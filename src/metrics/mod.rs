//! What a gate counts, in a registry that its app's workers share.

pub mod adaptive;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::clock::{self, Micros, SECOND};
use crate::store::StoreMetrics;
use crate::store::shared::registry::{Counter, Registry};

/// The upper bounds of the store's latency histogram, before its last, endless one.
pub const LATENCY_BOUNDS: [Micros; 11] =
    [100, 250, 500, 1000, 2500, 5000, 10_000, 25_000, 50_000, 100_000, 500_000];
const QUIET_FOR: Micros = 10 * SECOND;

/// One gate's part of a registry, with the counters of its store.
pub struct Metrics {
    registry: Arc<Registry>,
    prefix: String,
    errors: Counter,
    latencies: Vec<Counter>,
    latency_sum: Counter,
}

impl Metrics {
    pub fn new(registry: Arc<Registry>, prefix: String) -> Metrics {
        let counter = |name: &str| registry.counter(&format!("{prefix}{name}"));
        let latencies = (0..=LATENCY_BOUNDS.len()).map(|nth| counter(&format!("latency {nth}")));
        let latencies = latencies.collect();
        let (errors, latency_sum) = (counter("errors"), counter("latency sum"));
        Metrics { registry, prefix, errors, latencies, latency_sum }
    }

    pub fn counter(&self, name: &str) -> Counter {
        self.registry.counter(&format!("{}{name}", self.prefix))
    }

    pub fn read(&self) -> Vec<(String, u64)> {
        self.registry.read(&self.prefix)
    }
}

impl StoreMetrics for Metrics {
    fn note_error(&self) {
        self.errors.fetch_add(1, Relaxed);
    }

    fn note_latency(&self, took: Micros) {
        self.latencies[LATENCY_BOUNDS.partition_point(|bound| *bound < took)].fetch_add(1, Relaxed);
        self.latency_sum.fetch_add(took as u64, Relaxed);
    }
}

/// One limit's decisions.
pub struct DecisionCounters {
    label: String,
    allowed: Counter,
    /// Or shadowed.
    refused: Counter,
    quiet_until: Counter,
}

impl DecisionCounters {
    pub fn new(metrics: &Metrics, label: &str, is_shadow: bool) -> DecisionCounters {
        let counter = |kind: &str| metrics.counter(&format!("{kind} {label}"));
        DecisionCounters {
            label: label.into(),
            allowed: counter("allowed"),
            refused: counter(if is_shadow { "shadowed" } else { "refused" }),
            quiet_until: counter("quiet"),
        }
    }

    #[inline]
    pub fn allow(&self) {
        self.allowed.fetch_add(1, Relaxed);
    }

    /// Returns the limit's label and its refusals so far, if it is time to log one.
    pub fn refuse(&self) -> Option<(&str, u64)> {
        let (count, now) = (self.refused.fetch_add(1, Relaxed) + 1, clock::uptime() as u64);
        // A time that is further off is from before a reboot.
        let is_quiet = |until| (now + 1..now + 2 * QUIET_FOR as u64).contains(&until);
        let next = |until| (!is_quiet(until)).then_some(now + QUIET_FOR as u64);
        self.quiet_until.try_update(Relaxed, Relaxed, next).ok().map(|_| (&*self.label, count))
    }
}
