//! The native parts of the drop-in modules, as `sluicegate.compat._native`.

mod counters;
mod fields;
mod ledger;
mod meter;
mod roster;
mod snapshot;
mod strategy;
mod tally;

use pyo3::prelude::*;

pub fn module(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    let module = PyModule::new(py, "sluicegate.compat._native")?;
    module.add_class::<counters::Counters>()?;
    module.add_class::<counters::Quota>()?;
    module.add_class::<fields::Fields>()?;
    module.add_class::<ledger::Ledger>()?;
    module.add_class::<meter::Consumer>()?;
    module.add_class::<meter::Meter>()?;
    module.add_class::<strategy::Strategy>()?;
    module.add_class::<tally::Tally>()?;
    module.add_function(wrap_pyfunction!(counters::sliding_window, &module)?)?;
    module.add_function(wrap_pyfunction!(tally::tally, &module)?)?;
    module.add_function(wrap_pyfunction!(strategy::key_path, &module)?)?;
    Ok(module)
}
