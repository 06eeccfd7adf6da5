//! What the transports decide, as `sluicegate._client._native`.

mod call;
mod margin;
mod pause;

use pyo3::prelude::*;

pub fn register(native: &Bound<'_, PyModule>) -> PyResult<()> {
    let module = PyModule::new(native.py(), "sluicegate._client._native")?;
    module.add_class::<call::Policy>()?;
    module.add_class::<call::Call>()?;
    native.py().import("sys")?.getattr("modules")?.set_item(module.name()?, module)
}
