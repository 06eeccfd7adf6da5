//! The native parts of policy files and of the command.

mod policy;
mod replay;

use pyo3::prelude::*;

pub fn modules(py: Python<'_>) -> PyResult<[Bound<'_, PyModule>; 2]> {
    let parser = PyModule::new(py, "sluicegate._policy_parser")?;
    parser.add("MAX_BYTES", crate::policy::MAX_BYTES)?;
    parser.add_function(wrap_pyfunction!(policy::parse, &parser)?)?;
    let command = PyModule::new(py, "sluicegate.cli._native")?;
    command.add_function(wrap_pyfunction!(replay::run_logs, &command)?)?;
    Ok([parser, command])
}
