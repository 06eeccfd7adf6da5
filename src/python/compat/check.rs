//! Charging one rule of a web request, with the figures for its headers in the same call.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCFunction, PyList, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};

use super::counters::{ItemRules, KeyHandle, WindowStats};
use super::strategy::Strategy;
use crate::python::args::whole;

/// The result of one check for one request.
#[pyclass(frozen, module = "sluicegate.compat._native")]
pub struct CheckResult {
    #[pyo3(get)]
    check: Py<PyAny>,
    #[pyo3(get)]
    limit: Py<PyAny>,
    #[pyo3(get)]
    request_args: Py<PyList>,
    #[pyo3(get)]
    cost: u64,
    #[pyo3(get)]
    pub breached: bool,
    /// The amount, and the window as the hit left it. `None` if the strategy has to be asked.
    pub figures: Option<(u64, WindowStats)>,
}

#[pymethods]
impl CheckResult {
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.check)?;
        visit.call(&self.limit)?;
        visit.call(&self.request_args)
    }
}

/// Hits the check's rule, or only tests it.
#[pyfunction]
pub fn run_check<'py>(
    strategy: &Bound<'py, PyAny>,
    check: Bound<'py, PyAny>,
    request_args: Bound<'py, PyList>,
    cost: &Bound<'py, PyAny>,
    spend: bool,
) -> PyResult<CheckResult> {
    let (py, cost) = (strategy.py(), whole("cost", cost)?);
    let limit = check.getattr(intern!(py, "limit"))?;
    let decide = strategy.getattr(if spend { intern!(py, "hit") } else { intern!(py, "test") })?;
    let direct = match strategy.cast::<Strategy>() {
        // A subclass or a mock may have put something else in the method's place.
        Ok(strategy) if spend && decide.is_exact_instance_of::<PyCFunction>() => {
            let hit = |handle: KeyHandle, window_kind, rules: &ItemRules| {
                handle.hit_and_read(window_kind, rules, cost)
            };
            strategy.get().directly(&limit, &request_args.to_tuple(), hit)?
        }
        _ => None,
    };
    let (fits, figures) = match direct {
        Some((fits, amount, window)) => (fits, Some((amount, window))),
        None => {
            let args: Vec<_> = std::iter::once(limit.clone()).chain(&request_args).collect();
            let cost = [("cost", cost)].into_py_dict(py)?;
            (decide.call(PyTuple::new(py, args)?, Some(&cost))?.is_truthy()?, None)
        }
    };
    let (check, limit, request_args) = (check.unbind(), limit.unbind(), request_args.unbind());
    Ok(CheckResult { check, limit, request_args, cost, breached: !fits, figures })
}
