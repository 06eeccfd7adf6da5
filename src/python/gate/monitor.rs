//! A gate's counters, and its adaptive controller.

use std::sync::Arc;

use pyo3::prelude::*;

use crate::clock::{self, Micros};
use crate::metrics::adaptive::{Controller, Goals};
use crate::metrics::{LATENCY_BOUNDS, Metrics};
use crate::python::args::{number, seconds, wrong_value};
use crate::python::clock::Clocks;
use crate::python::store::{PyStore, StoreError};
use crate::store::Store;
use crate::store::shared::registry::Registry;

/// Scales a gate's rates between `floor` and the rates as written, so that nine in ten responses
/// start within `latency`, and at most the share `errors` have a status of 500 or more.
#[pyclass(frozen, module = "sluicegate")]
pub struct Adaptive(Goals);

#[pymethods]
impl Adaptive {
    #[new]
    #[pyo3(signature = (latency, *, errors=None, floor=None), text_signature = "(latency, *, errors=0.05, floor=0.1)")]
    fn new(
        latency: &Bound<'_, PyAny>,
        errors: Option<&Bound<'_, PyAny>>,
        floor: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let share = |name, value: Option<&Bound<'_, PyAny>>, least: f64, default| {
            let Some(value) = value else { return Ok(default) };
            let wanted = format!("a share from {least} to 1");
            match number(name, &wanted, value)? {
                share if (least..=1.0).contains(&share) => Ok(share),
                _ => Err(wrong_value(name, &wanted, value)),
            }
        };
        let latency = match (seconds("latency", latency)? * 1e6) as Micros {
            micros @ 1.. => micros,
            _ => return Err(wrong_value("latency", "above 0", latency)),
        };
        let (errors, floor) =
            (share("errors", errors, 0.0, 0.05)?, share("floor", floor, 0.001, 0.1)?);
        Ok(Adaptive(Goals { latency, errors, floor }))
    }
}

/// Counters that are shared by all on this machine who have opened `store`, if it has a file.
#[pyclass(frozen, name = "Registry", module = "sluicegate._native")]
pub struct PyRegistry(Arc<Registry>);

#[pymethods]
impl PyRegistry {
    #[new]
    #[pyo3(signature = (store=None))]
    fn new(store: Option<&PyStore>) -> PyResult<Self> {
        let file = store.and_then(|store| store.store.backend.file());
        let registry = file.map_or_else(Registry::private, Registry::of);
        let failed = |error| StoreError::new_err(format!("cannot share metrics: {error}"));
        Ok(PyRegistry(registry.map_err(failed)?.into()))
    }

    fn read(&self, prefix: &str) -> Vec<(String, u64)> {
        self.0.read(prefix)
    }

    /// Leaves a text for other processes to `read`, with the time.
    fn post(&self, text: &str) {
        self.0.counter(text).store(clock::uptime() as u64, std::sync::atomic::Ordering::Relaxed);
    }
}

/// A store, with all that one gate measures of its use.
#[pyclass(frozen, module = "sluicegate._native")]
pub struct Monitor {
    pub store: Arc<Store>,
    pub clocks: Clocks,
    pub metrics: Arc<Metrics>,
    pub controller: Option<Arc<Controller>>,
}

#[pymethods]
impl Monitor {
    #[classattr]
    const LATENCY_BOUNDS: [Micros; LATENCY_BOUNDS.len()] = LATENCY_BOUNDS;

    #[new]
    #[pyo3(signature = (store, registry, prefix, adaptive=None))]
    fn new(
        py: Python<'_>,
        store: &PyStore,
        registry: &PyRegistry,
        prefix: String,
        adaptive: Option<&Adaptive>,
    ) -> PyResult<Self> {
        let metrics = Arc::new(Metrics::new(registry.0.clone(), prefix));
        let controller = adaptive.map(|goals| Controller::new(&metrics, goals.0).into());
        let clocks = store.clocks.clone_ref(py);
        let store = Store { metrics: Some(metrics.clone()), ..store.store.clone() };
        Ok(Monitor { store: store.into(), clocks, metrics, controller })
    }

    fn read(&self) -> Vec<(String, u64)> {
        self.metrics.read()
    }

    /// On a local store: the records that it holds, the logs that it has coarsened, and the live
    /// records that it has dropped.
    fn stats(&self, py: Python<'_>) -> PyResult<Option<(u64, u64, u64)>> {
        self.clocks.read(py)?;
        let stats = py.detach(|| self.store.stats());
        Ok(stats.map(|(records, evicted)| (records, evicted.coarsened, evicted.dropped)))
    }

    fn __traverse__(&self, visit: pyo3::PyVisit<'_>) -> Result<(), pyo3::PyTraverseError> {
        self.clocks.traverse(&visit)
    }
}
