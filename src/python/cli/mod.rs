//! The native parts of policy files and of the command.

mod policy;
mod replay;

use pyo3::prelude::*;

pub fn register(native: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = native.py();
    let parser = PyModule::new(py, "sluicegate._policy_parser")?;
    parser.add("MAX_BYTES", crate::policy::MAX_BYTES)?;
    parser.add_function(wrap_pyfunction!(policy::parse, &parser)?)?;
    let command = PyModule::new(py, "sluicegate.cli._native")?;
    command.add_function(wrap_pyfunction!(replay::run_logs, &command)?)?;
    let modules = py.import("sys")?.getattr("modules")?;
    [parser, command].iter().try_for_each(|module| modules.set_item(module.name()?, module))
}
