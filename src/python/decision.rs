//! `Decision`.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyString, PyTuple, PyType};

use super::clock::to_seconds;
use crate::clock::{Micros, SECOND};
use crate::decision::{Outcome, decisive};
use crate::rule::{Kind, Rule};

/// Whether a request fits, and what is left. True when allowed.
#[pyclass(frozen, eq, hash, module = "sluicegate")]
pub struct Decision {
    /// Whether the request fits.
    #[pyo3(get)]
    allowed: bool,
    /// The tokens left under `rule`.
    #[pyo3(get)]
    remaining: u64,
    /// Whether the store was failing, so that `on_error` decided.
    #[pyo3(get)]
    pub degraded: bool,
    retry_after: Micros,
    reset_after: Micros,
    rules: Arc<[Rule]>,
    nth: usize,
}

impl Decision {
    /// That of whichever of `rules` refused for longest, or else has least left.
    pub fn new(rules: &Arc<[Rule]>, outcomes: &[Outcome]) -> Decision {
        let (nth, Outcome { fits, remaining, retry_after, reset_after, .. }) =
            decisive(outcomes).unwrap_or_default();
        let (degraded, rules) = (outcomes.iter().any(|outcome| outcome.degraded), rules.clone());
        Decision { allowed: fits, remaining, degraded, retry_after, reset_after, rules, nth }
    }

    fn parts(&self) -> (bool, u64, Micros, Micros, &str) {
        (self.allowed, self.remaining, self.retry_after, self.reset_after, self.rule())
    }
}

#[pymethods]
impl Decision {
    /// The most tokens that `rule` admits at once.
    #[getter]
    fn limit(&self) -> u64 {
        self.rules[self.nth].limit
    }

    /// Seconds until the same request would pass: 0.0 if it did, and inf if it never can.
    #[getter]
    fn retry_after(&self) -> f64 {
        to_seconds(self.retry_after)
    }

    /// Seconds until `rule` has its whole limit back.
    #[getter]
    fn reset_after(&self) -> f64 {
        to_seconds(self.reset_after)
    }

    /// The rule that refused for longest, or else the one with least left.
    #[getter]
    pub fn rule(&self) -> &str {
        &self.rules[self.nth].text
    }

    fn __reduce__<'py>(
        this: &Bound<'py, Self>,
    ) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyTuple>)> {
        let parts = (this.get().limit(), this.get().parts(), this.get().degraded)
            .into_pyobject(this.py())?;
        Ok((this.get_type().getattr("_unpickle")?, parts))
    }

    #[classmethod]
    #[pyo3(signature = (limit, parts, degraded=false))]
    fn _unpickle(
        _class: &Bound<'_, PyType>,
        limit: u64,
        parts: (bool, u64, Micros, Micros, String),
        degraded: bool,
    ) -> PyResult<Self> {
        let (allowed, remaining, retry_after, reset_after, text) = parts;
        let rule =
            Rule::new(Kind::SlidingLog, limit, SECOND, text).map_err(PyValueError::new_err)?;
        Ok(Decision {
            allowed,
            remaining,
            degraded,
            retry_after,
            reset_after,
            rules: [rule].into(),
            nth: 0,
        })
    }

    fn __bool__(&self) -> bool {
        self.allowed
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!(
            "Decision(allowed={}, limit={}, remaining={}, retry_after={:?}, reset_after={:?}, rule={}{})",
            if self.allowed { "True" } else { "False" },
            self.limit(),
            self.remaining,
            self.retry_after(),
            self.reset_after(),
            PyString::new(py, self.rule()).repr()?,
            if self.degraded { ", degraded=True" } else { "" },
        ))
    }
}

impl PartialEq for Decision {
    fn eq(&self, other: &Decision) -> bool {
        (self.parts(), self.degraded) == (other.parts(), other.degraded)
    }
}

impl Hash for Decision {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.parts().hash(hasher);
    }
}
