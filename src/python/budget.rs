//! What a gate compiles a limit into.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use super::args::{self, whole};
use super::key::key;
use super::request::HttpOptions;
use super::store::PyStore;
use crate::clock::Micros;
use crate::key::Digest;
use crate::rate;
use crate::rule::{Kind, Rule};

/// A parsed rate. Two are equal when they decide alike.
#[pyclass(frozen, eq, module = "sluicegate._native")]
pub struct Rate(pub Arc<[Rule]>);

impl PartialEq for Rate {
    fn eq(&self, other: &Rate) -> bool {
        self.0.len() == other.0.len() && self.0.iter().all(|rule| other.0.contains(rule))
    }
}

#[pymethods]
impl Rate {
    #[new]
    #[pyo3(signature = (rate, algorithm=None))]
    fn new(rate: &Bound<'_, PyAny>, algorithm: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        Ok(Rate(args::rules(rate, algorithm)?.into()))
    }

    fn __str__(&self) -> String {
        rate::text(&self.0)
    }

    /// Whether it has a monthly or yearly quota.
    #[getter]
    fn outlasts_deploys(&self) -> bool {
        self.0.iter().any(|rule| rule.kind == Kind::CalendarMonths)
    }
}

/// Raises what `Ticket.charge` would, for a cost that is known in advance.
#[pyfunction]
pub fn check_cost(cost: &Bound<'_, PyAny>) -> PyResult<()> {
    whole("cost", cost).map(drop)
}

/// In microseconds. A request is never held without end.
#[pyfunction]
pub fn read_max_wait(value: &Bound<'_, PyAny>) -> PyResult<Micros> {
    args::seconds("max_wait", value).and_then(|_| args::patience("max_wait", value))
}

/// One limit's place in a store.
#[pyclass(frozen, module = "sluicegate._native")]
pub struct Budget {
    pub store: Py<PyStore>,
    pub options: Py<HttpOptions>,
    pub digest: Digest,
    pub name: Option<String>,
    /// Tells from a response's status code whether its request counts.
    pub count_if: Option<Py<PyAny>>,
    pub max_wait: Option<Micros>,
    was_settled: AtomicBool,
}

impl Budget {
    /// Whether tokens may come back, so that no refusal should be remembered.
    pub fn is_refundable(&self) -> bool {
        self.count_if.is_some() || self.was_settled.load(Relaxed)
    }

    pub fn note_settlement(&self) {
        self.was_settled.store(true, Relaxed);
    }
}

#[pymethods]
impl Budget {
    /// Usage belongs to `identity`, which is any key. Clients see `name`.
    #[new]
    #[pyo3(signature = (store, options, identity, name, count_if=None, max_wait=None))]
    fn new(
        store: Py<PyStore>,
        options: Py<HttpOptions>,
        identity: &Bound<'_, PyAny>,
        name: Option<String>,
        count_if: Option<Py<PyAny>>,
        max_wait: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let max_wait = max_wait.map(read_max_wait).transpose()?.filter(|time| *time > 0);
        let digest = store.get().store.limit_digest(&key(identity, 0)?);
        Ok(Budget { store, options, digest, name, count_if, max_wait, was_settled: false.into() })
    }

    #[getter]
    fn is_remote(&self) -> bool {
        self.store.get().is_remote()
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.count_if)?;
        visit.call(&self.store)
    }
}
