//! The native parts of the drop-in modules, as `sluicegate.compat._native`.

mod allowance;
mod check;
mod clocked_store;
mod counters;
mod engine;
mod flask_limiter;
mod headers;
mod key_index;
mod routes;
mod slowapi;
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
    module.add_class::<flask_limiter::RequestState>()?;
    module.add_class::<slowapi::SendWithHeaders>()?;
    module.add_class::<strategy::Strategy>()?;
    module.add_class::<check::CheckOptions>()?;
    module.add_class::<check::CheckResult>()?;
    module.add_function(wrap_pyfunction!(counters::sliding_window, &module)?)?;
    module.add_function(wrap_pyfunction!(check::identifiers_for, &module)?)?;
    module.add_function(wrap_pyfunction!(check::plain, &module)?)?;
    module.add_function(wrap_pyfunction!(check::run_meta_checks, &module)?)?;
    module.add_function(wrap_pyfunction!(flask_limiter::after_flask_request, &module)?)?;
    module.add_function(wrap_pyfunction!(flask_limiter::before_flask_request, &module)?)?;
    module.add_function(wrap_pyfunction!(flask_limiter::enforce_flask_stack, &module)?)?;
    module.add_function(wrap_pyfunction!(routes::endpoint_for, &module)?)?;
    module.add_function(wrap_pyfunction!(routes::is_built_in_route, &module)?)?;
    module.add_function(wrap_pyfunction!(routes::search_routes, &module)?)?;
    module.add_function(wrap_pyfunction!(slowapi::enforce_slowapi_limits, &module)?)?;
    module.add_function(wrap_pyfunction!(check::whole_cost, &module)?)?;
    module.add_function(wrap_pyfunction!(headers::add_headers, &module)?)?;
    module.add_function(wrap_pyfunction!(strategy::key_path, &module)?)?;
    Ok(module)
}
