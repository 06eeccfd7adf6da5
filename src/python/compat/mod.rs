//! The native parts of the drop-in modules, as `sluicegate.compat._native`.

mod allowance;
mod check;
mod clocked_store;
mod counters;
mod headers;
mod key_index;
mod snapshot;
mod strategy;

use pyo3::prelude::*;

pub fn module(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    let module = PyModule::new(py, "sluicegate.compat._native")?;
    module.add_class::<counters::Counters>()?;
    module.add_class::<counters::ItemRules>()?;
    module.add_class::<headers::HeaderWriter>()?;
    module.add_class::<clocked_store::ClockedStore>()?;
    module.add_class::<allowance::Consumer>()?;
    module.add_class::<allowance::Allowance>()?;
    module.add_class::<strategy::Strategy>()?;
    module.add_class::<check::CheckResult>()?;
    module.add_function(wrap_pyfunction!(counters::sliding_window, &module)?)?;
    module.add_function(wrap_pyfunction!(check::run_check, &module)?)?;
    module.add_function(wrap_pyfunction!(strategy::key_path, &module)?)?;
    Ok(module)
}
