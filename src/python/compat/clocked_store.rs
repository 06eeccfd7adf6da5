//! A store that follows the user's clock, even when a test has faked that clock.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyFloat, PyString};
use pyo3::{PyTraverseError, PyVisit};

use super::allowance::Allowance;
use super::key_index::KeyIndex;
use crate::clock::{Clock, GivenTime, Micros, system_time};
use crate::decision::Outcome;
use crate::key::Digest;
use crate::python::clock::unix_nanos;
use crate::python::invoke::Invoke;
use crate::python::key;
use crate::python::store::PyStore;
use crate::rule::Rule;
use crate::store::{Action, Charge, Outcomes, Report};

/// A rule, with its scale and its lifetime.
pub struct RuleSpec {
    pub rule: Rule,
    /// The rule counts this many tokens for each of the user's, so that fractions can be charged.
    pub parts: u64,
    /// No charge counts for longer than this.
    pub lifetime: Micros,
}

#[pyclass(frozen, module = "sluicegate.compat._native")]
pub struct ClockedStore {
    /// The store, with `time` as its clock.
    pub on_user_clock: PyStore,
    pub time: Arc<GivenTime>,
    /// The same store on its own clock, if other processes use it too.
    pub shared: Option<PyStore>,
    pub root: Digest,
    pub key_index: Option<KeyIndex>,
    /// An object and the name of its clock. Each call looks the name up, so that patches apply.
    clock: (Py<PyAny>, Py<PyString>),
}

impl ClockedStore {
    /// Reads the clock. Returns the store to call, and the reading.
    #[inline(always)]
    pub fn read_clock<'py>(&self, py: Python<'py>) -> PyResult<(&PyStore, Bound<'py, PyAny>)> {
        let read = || self.clock.0.bind(py).invoke_method(self.clock.1.bind(py), ());
        let Some(shared) = &self.shared else {
            let (before, reading) = (self.time.now() * 1000, read()?);
            match nanos(&reading)? {
                now if now == before => {}
                now if now < before => self.set_time(&reading)?,
                // Another thread may have set a later time meanwhile, and that must not be undone.
                now => self.time.follow(|| PyResult::Ok(now.max(self.time.now() * 1000)))?,
            }
            return Ok((&self.on_user_clock, reading));
        };
        // Counts are exact across processes only if the clock is read under the store's lock. So
        // the user's clock is followed only while it is faked, when it differs from the system's.
        let (before, reading, after) = (system_time(), read()?, system_time());
        if (before - 1..=after + 1).contains(&(nanos(&reading)? / 1000)) {
            return Ok((shared, reading));
        }
        self.set_time(&reading)?;
        Ok((&self.on_user_clock, reading))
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
        spec: &Arc<RuleSpec>,
        key: Digest,
        tokens: u64,
        report: &mut impl Report,
    ) -> PyResult<bool> {
        if let Some(key_index) = &self.key_index {
            key_index.record(key, spec, self.time.now());
        }
        let rules = std::slice::from_ref(&spec.rule);
        store.apply(py, true, Action::Take, &[Charge { rules, key, tokens }], report)
    }
}

#[pymethods]
impl ClockedStore {
    #[new]
    #[pyo3(signature = (store, clock, *, name=None, shared=false, key_index=false))]
    fn new(
        store: &Bound<'_, PyStore>,
        clock: (Py<PyAny>, Py<PyString>),
        name: Option<&Bound<'_, PyAny>>,
        shared: bool,
        key_index: bool,
    ) -> PyResult<Self> {
        let (py, store, time) = (store.py(), store.get(), Arc::<GivenTime>::default());
        let mut on_user_clock = store.clone_ref(py);
        on_user_clock.store.clock = Clock::Given(time.clone());
        let name = name.map_or(Ok(crate::key::Key::ABSENT), |name| key::key(name, 0))?;
        Ok(ClockedStore {
            on_user_clock,
            time,
            shared: shared.then(|| store.clone_ref(py)),
            root: store.store.backend.limit_digest(&name),
            key_index: key_index.then(KeyIndex::default),
            clock,
        })
    }

    /// Returns the bucket that `key` was last charged to, if the key index still has the key.
    fn bucket_of(this: &Bound<'_, Self>, key: &Bound<'_, PyAny>) -> PyResult<Option<Allowance>> {
        let key = key::digest(this.get().root, key)?;
        let spec = this.get().key_index.as_ref().and_then(|key_index| key_index.bucket_of(key));
        Ok(spec.map(|spec| Allowance::new(this, spec)))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.clock.0)
    }
}

#[inline(always)]
pub fn nanos(reading: &Bound<'_, PyAny>) -> PyResult<i64> {
    match reading.cast_exact::<PyFloat>().map(|seconds| seconds.value()) {
        // Nearly every reading is such a float. It is rounded inline, as `unix_nanos` would.
        Ok(seconds @ 0.0..4e9) => Ok((seconds * 1e6 + 0.5) as i64 * 1000),
        _ => unix_nanos("the clock's result", reading),
    }
}

/// Applies `action` to one key under one rule, and returns the outcome.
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
