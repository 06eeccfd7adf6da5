//! The functions in `sluicegate._hooks`, which is all of our Python that Rust calls on its own.

use std::sync::OnceLock;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use super::invoke::{Arguments, Invoke};

static HOOKS: OnceLock<Py<PyModule>> = OnceLock::new();

#[pyfunction]
pub fn set_hooks(module: Py<PyModule>) {
    _ = HOOKS.set(module);
}

pub fn call<'py>(
    py: Python<'py>,
    name: &str,
    args: impl Arguments<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let hooks =
        HOOKS.get().ok_or_else(|| PyRuntimeError::new_err("sluicegate is not fully imported"));
    hooks?.bind(py).invoke_method(name, args)
}

/// Writes to the `sluicegate` logger. Call it with no lock held.
#[cold]
pub fn log(py: Python<'_>, level: &str, message: &str) -> PyResult<()> {
    call(py, "log", (level, message)).map(drop)
}

pub fn warn(py: Python<'_>, message: &str) -> PyResult<()> {
    log(py, "warning", message)
}
