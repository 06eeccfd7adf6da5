//! The native parts of policy files and of the command.

mod policy;

use pyo3::prelude::*;

pub fn register(native: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = native.py();
    let parser = PyModule::new(py, "sluicegate._policy_parser")?;
    parser.add("MAX_BYTES", crate::policy::MAX_BYTES)?;
    parser.add_function(wrap_pyfunction!(policy::parse, &parser)?)?;
    py.import("sys")?.getattr("modules")?.set_item(parser.name()?, parser)
}
