//! A rate that a gate has parsed.

use std::sync::Arc;

use pyo3::prelude::*;

use crate::python::args;
use crate::rate;
use crate::rule::{DAY, Rule};

/// A parsed rate. Two are equal when they decide alike.
#[pyclass(frozen, module = "sluicegate._native")]
pub struct Rate(pub Arc<[Rule]>);

#[pymethods]
impl Rate {
    #[new]
    #[pyo3(signature = (rate, algorithm=None))]
    pub fn new(rate: &Bound<'_, PyAny>, algorithm: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        Ok(Rate(args::rules(rate, algorithm)?.into()))
    }

    fn __eq__(&self, other: &Rate) -> bool {
        rate::are_alike(&self.0, &other.0)
    }

    pub fn __str__(&self) -> String {
        rate::text(&self.0)
    }

    #[getter]
    fn has_slots(&self) -> bool {
        rate::has_slots(&self.0)
    }

    /// Whether a rule spans as long as the shortest month.
    #[getter]
    fn outlasts_deploys(&self) -> bool {
        self.0.iter().any(|rule| rule.span >= 28 * DAY)
    }
}
