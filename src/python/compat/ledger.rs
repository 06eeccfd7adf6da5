//! A store that follows the user's clock, faked or not.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyString};
use pyo3::{PyTraverseError, PyVisit};

use super::meter::Meter;
use super::roster::Roster;
use crate::clock::{Clock, GivenTime, Micros, system_time};
use crate::decision::Outcome;
use crate::key::Digest;
use crate::python::clock::unix_nanos;
use crate::python::key;
use crate::python::store::PyStore;
use crate::rule::Rule;
use crate::store::{Action, Charge, Outcomes, Report};

/// A rule, with what the drop-in modules must know beside it.
pub struct Measure {
    pub rule: Rule,
    /// What the rule counts for one of the user's tokens.
    pub parts: u64,
    /// No charge counts for longer than this.
    pub lifetime: Micros,
}

#[pyclass(frozen, module = "sluicegate.compat._native")]
pub struct Ledger {
    /// The store, on `time`.
    pub told: PyStore,
    pub time: Arc<GivenTime>,
    /// The same store on its own clock, if other processes use it too.
    pub shared: Option<PyStore>,
    pub root: Digest,
    pub roster: Option<Roster>,
    /// An object and the name of its clock, which is looked up each time so that patches apply.
    clock: (Py<PyAny>, Py<PyString>),
}

impl Ledger {
    /// Reads the clock. Returns the store to call, and the reading.
    #[inline(always)]
    pub fn tick<'py>(&self, py: Python<'py>) -> PyResult<(&PyStore, Bound<'py, PyAny>)> {
        let read = || self.clock.0.bind(py).call_method0(self.clock.1.bind(py));
        let Some(shared) = &self.shared else {
            let (before, reading) = (self.time.now() * 1000, read()?);
            match nanos(&reading)? {
                now if now == before => {}
                now if now < before => self.set_time(&reading)?,
                // Another thread may have read a later time meanwhile, which is no step back.
                now => self.time.follow(|| PyResult::Ok(now.max(self.time.now() * 1000)))?,
            }
            return Ok((&self.told, reading));
        };
        // Only a clock that is read under the store's lock is exact across processes. So the
        // user's is followed only while it is faked, which shows in its being out of step.
        let (before, reading, after) = (system_time(), read()?, system_time());
        if (before - 1..=after + 1).contains(&(nanos(&reading)? / 1000)) {
            return Ok((shared, reading));
        }
        self.set_time(&reading)?;
        Ok((&self.told, reading))
    }

    #[inline(always)]
    pub fn set_time(&self, reading: &Bound<'_, PyAny>) -> PyResult<()> {
        self.time.follow(|| nanos(reading))
    }

    #[inline(always)]
    pub fn take(
        &self,
        py: Python<'_>,
        store: &PyStore,
        measure: &Arc<Measure>,
        key: Digest,
        tokens: u64,
        report: &mut impl Report,
    ) -> PyResult<bool> {
        if let Some(roster) = &self.roster {
            roster.note(key, measure, self.time.now());
        }
        let rules = std::slice::from_ref(&measure.rule);
        store.apply(py, true, Action::Take, &[Charge { rules, key, tokens }], report)
    }
}

#[pymethods]
impl Ledger {
    #[new]
    #[pyo3(signature = (store, clock, *, name=None, shared=false, roster=false))]
    fn new(
        store: &Bound<'_, PyStore>,
        clock: (Py<PyAny>, Py<PyString>),
        name: Option<&Bound<'_, PyAny>>,
        shared: bool,
        roster: bool,
    ) -> PyResult<Self> {
        let (py, store, time) = (store.py(), store.get(), Arc::<GivenTime>::default());
        let mut told = store.clone_ref(py);
        told.store.clock = Clock::Given(time.clone());
        let name = name.map_or(Ok(crate::key::Key::ABSENT), |name| key::key(name, 0))?;
        Ok(Ledger {
            told,
            time,
            shared: shared.then(|| store.clone_ref(py)),
            root: store.store.backend.limit_digest(&name),
            roster: roster.then(Roster::default),
            clock,
        })
    }

    /// The bucket that `key` was last charged to, if it is remembered.
    fn bucket_of(this: &Bound<'_, Self>, key: &Bound<'_, PyAny>) -> PyResult<Option<Meter>> {
        let key = key::digest(this.get().root, key)?;
        let measure = this.get().roster.as_ref().and_then(|roster| roster.bucket_of(key));
        Ok(measure.map(|measure| Meter::new(this, measure)))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.clock.0)
    }
}

#[inline(always)]
pub fn nanos(reading: &Bound<'_, PyAny>) -> PyResult<i64> {
    match reading.cast_exact::<PyFloat>().map(|seconds| seconds.value()) {
        // Nearly every reading, rounded as `unix_nanos` would but with no call.
        Ok(seconds @ 0.0..4e9) => Ok((seconds * 1e6 + 0.5) as i64 * 1000),
        _ => unix_nanos("the clock's result", reading),
    }
}

/// The outcome of `action` under one rule.
pub fn outcome(
    py: Python<'_>,
    store: &PyStore,
    action: Action,
    rule: &Rule,
    key: Digest,
    tokens: u64,
) -> PyResult<Outcome> {
    let (rules, mut outcomes) = (std::slice::from_ref(rule), Outcomes::new());
    store.apply(py, true, action, &[Charge { rules, key, tokens }], &mut outcomes)?;
    Ok(outcomes.first().copied().unwrap_or_default())
}
