//! Calls to the `Engine` of `_web/engine.py`, which is the base of both web packages' `Limiter`.
//! It has the settings, and it decides what an error means.

use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyString;

use super::check::Object;
use crate::python::invoke::Invoke;

pub fn is_set(owner: &Object<'_>, name: &Bound<'_, PyString>) -> PyResult<bool> {
    owner.getattr(name)?.is_truthy()
}

/// Whether a request filter lifts every limit from the request.
pub fn is_filtered_out(engine: &Object<'_>) -> PyResult<bool> {
    let py = engine.py();
    Ok(is_set(engine, intern!(py, "_request_filters"))?
        && engine.invoke_method(intern!(py, "_is_filtered_out"), ())?.is_truthy()?)
}

/// Whether the engine has switched to its fallback, after `strategy` raised `error`.
#[cold]
pub fn fails_over(engine: &Object<'_>, strategy: &Object<'_>, error: &PyErr) -> PyResult<bool> {
    Ok(strategy.is(engine.getattr("_limiter")?) && handles(engine, "_fail_over", error)?)
}

/// Returns an error from checking the limits, unless the engine lets the request go on after it.
#[cold]
pub fn swallow(engine: &Object<'_>, error: PyErr) -> PyResult<()> {
    if handles(engine, "_swallow_check_error", &error)? { Ok(()) } else { Err(error) }
}

/// As with `except Exception`, an interrupt or an exit is never handled.
fn handles(engine: &Object<'_>, method: &str, error: &PyErr) -> PyResult<bool> {
    let py = engine.py();
    Ok(error.is_instance_of::<PyException>(py)
        && engine.invoke_method(method, (error.clone_ref(py),))?.is_truthy()?)
}
