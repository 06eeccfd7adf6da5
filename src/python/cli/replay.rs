//! Replaying logs that Python reads, so that it can show progress and be interrupted.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyIterator;

use crate::python::gate::rate::Rate;
use crate::replay::{self, Log, Traffic};

/// Each log is a name and its blocks of bytes. Returns the report as JSON.
#[pyfunction]
pub fn run_logs(
    logs: Vec<(String, Bound<'_, PyIterator>)>,
    rates: Vec<PyRef<'_, Rate>>,
) -> PyResult<String> {
    let traffic = Traffic::new(rates.iter().map(|rate| rate.0.to_vec()).collect());
    let bytes = |block: PyResult<Bound<PyAny>>| PyResult::Ok(block?.extract::<PyBackedBytes>()?);
    let logs = logs.into_iter().map(|(name, blocks)| Log::new(name, blocks.map(bytes)));
    Ok(replay::run(logs.collect(), traffic.map_err(PyValueError::new_err)?)?.to_string())
}
