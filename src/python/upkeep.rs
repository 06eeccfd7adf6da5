//! Having Python look at its policy files now and then, with no thread: a request does it.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use pyo3::prelude::*;

use crate::clock::{self, Micros, NEVER, SECOND};

const EVERY: Micros = SECOND / 4;

static DUE: AtomicI64 = AtomicI64::new(NEVER);

/// From now on, requests call `sluicegate._gate.named.follow_policies`.
#[pyfunction]
pub fn start_upkeep() {
    DUE.store(0, Relaxed);
}

#[inline]
pub fn run_if_due(py: Python<'_>) -> PyResult<()> {
    if DUE.load(Relaxed) != NEVER {
        let now = clock::uptime();
        if DUE.fetch_update(Relaxed, Relaxed, |due| (now >= due).then_some(now + EVERY)).is_ok() {
            py.import("sluicegate._gate.named")?.call_method0("follow_policies")?;
        }
    }
    Ok(())
}
