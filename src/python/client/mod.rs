//! What the transports decide, as `sluicegate._client._native`.

mod call;
mod margin;
mod pause;

use pyo3::prelude::*;

pub fn module(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    let module = PyModule::new(py, "sluicegate._client._native")?;
    module.add_class::<call::Policy>()?;
    module.add_class::<call::Call>()?;
    Ok(module)
}
