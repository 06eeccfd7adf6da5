//! The stores that limiters use in place of their own, while a test has the `sluicegate_clock`.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::clock::{Clock, GivenTime};
use crate::key::{Digest, Key};
use crate::python::clock::ManualClock;
use crate::python::store::PyStore;
use crate::store::{Backend, DEFAULT_MEMORY_BYTES, Memory};

static IS_ON: AtomicBool = AtomicBool::new(false);
/// Taken only while attached to Python, so never held across a fork.
static TEST: Mutex<Option<Test>> = Mutex::new(None);

struct Test {
    time: Arc<GivenTime>,
    stores: HashMap<Digest, Arc<Memory>>,
}

/// Has every limiter follow this clock, with nothing counted yet. `None` ends that.
#[pyfunction]
pub fn set_test_clock(clock: Option<&ManualClock>) {
    *TEST.lock() = clock.map(|clock| Test { time: clock.0.clone(), stores: HashMap::new() });
    IS_ON.store(clock.is_some(), Relaxed);
}

#[inline(always)]
pub fn is_on() -> bool {
    IS_ON.load(Relaxed)
}

/// The store that takes the place of `own`, for the limiter with this digest.
#[cold]
pub fn store_in_place_of(py: Python<'_>, own: &PyStore, digest: Digest) -> Option<Box<PyStore>> {
    let (limiter, max_bytes) = match &own.store.backend {
        Backend::Memory(memory) => (digest, memory.max_bytes),
        Backend::Shared(_) => (digest, DEFAULT_MEMORY_BYTES),
        // A name has the same digest on every server.
        Backend::Remote(remote) => {
            (digest.of(&Key::text(remote.server.describe().as_bytes())), DEFAULT_MEMORY_BYTES)
        }
    };
    let mut replacement = Box::new(own.clone_ref(py));
    let mut test = TEST.lock();
    let Test { time, stores } = test.as_mut()?;
    let memory = stores.entry(limiter.alone()).or_insert_with(|| Memory::new(max_bytes).into());
    replacement.store.backend = Backend::Memory(memory.clone());
    if matches!(own.store.clock, Clock::Steady) {
        replacement.store.clock = Clock::Given(time.clone());
    }
    Some(replacement)
}
