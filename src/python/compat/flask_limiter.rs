//! What Flask-Limiter's `Limiter` does in each request. Plans, refusals and the rarer features are
//! methods of that class, which these functions call.

use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use pyo3::{PyTraverseError, PyVisit, intern};

use super::check::{CheckResult, Object, Run, joined};
use super::engine::{is_filtered_out, is_set, swallow};
use super::headers::add_headers;
use crate::python::invoke::Invoke;

/// What one limiter has done in one request. It is kept in the request's `__dict__`.
#[pyclass(frozen, module = "sluicegate.compat._native")]
pub struct RequestState(Mutex<Contents>);

/// The lock is held only to copy or swap one of these, and never while Python code can run.
struct Contents {
    plan: Py<PyAny>,
    counted: Option<Py<PyList>>,
    latest: Option<Py<PyList>>,
}

#[pymethods]
impl RequestState {
    #[getter]
    fn plan<'py>(&self, py: Python<'py>) -> Object<'py> {
        self.0.lock().plan.bind(py).clone()
    }

    /// The results of all of the request's checks.
    #[getter]
    fn counted<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyList>> {
        self.0.lock().counted.as_ref().map(|results| results.bind(py).clone())
    }

    /// The results of the last group of checks.
    #[getter]
    fn latest<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyList>> {
        self.0.lock().latest.as_ref().map(|results| results.bind(py).clone())
    }

    #[setter]
    fn set_latest(&self, results: Py<PyList>) {
        let _replaced = self.0.lock().latest.replace(results);
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let Some(contents) = self.0.try_lock() else { return Ok(()) };
        visit.call(&contents.plan)?;
        visit.call(&contents.counted)?;
        visit.call(&contents.latest)
    }
}

/// Where a request keeps one limiter's state.
struct StateEntry<'py> {
    attributes: Bound<'py, PyDict>,
    key: Object<'py>,
}

impl<'py> StateEntry<'py> {
    fn of(limiter: &Object<'py>, request: &Object<'py>) -> PyResult<Self> {
        let attributes = request.getattr(intern!(request.py(), "__dict__"))?.cast_into()?;
        Ok(StateEntry { attributes, key: limiter.getattr(intern!(request.py(), "_state_key"))? })
    }

    fn get(&self) -> PyResult<Option<Bound<'py, RequestState>>> {
        Ok(self.attributes.get_item(&self.key)?.map(Bound::cast_into_exact).transpose()?)
    }

    /// Gives the request's state this plan. If there is no state yet, it makes one.
    fn set_plan(&self, plan: &Object<'py>) -> PyResult<Bound<'py, RequestState>> {
        let (py, plan) = (plan.py(), plan.clone().unbind());
        if let Some(state) = self.get()? {
            let _replaced = std::mem::replace(&mut state.get().0.lock().plan, plan);
            return Ok(state);
        }
        let contents = Contents { plan, counted: None, latest: None };
        let state = Bound::new(py, RequestState(contents.into()))?;
        self.attributes.set_item(&self.key, &state)?;
        Ok(state)
    }
}

/// Finds the request's plan, and enforces the limits that run before the view. `plans` holds the
/// app's plans by endpoint and method, and under `None` the plan for a request that has no route.
#[pyfunction]
pub fn before_flask_request<'py>(
    limiter: &Object<'py>,
    plans: &Bound<'py, PyDict>,
    version: u64,
    request: &Object<'py>,
) -> PyResult<()> {
    let py = limiter.py();
    let rule = request.getattr(intern!(py, "url_rule"))?;
    let method = request.getattr(intern!(py, "method"))?;
    let known = match rule.is_none() {
        true => plans.get_item(rule)?,
        false => plans.get_item((rule.getattr(intern!(py, "endpoint"))?, &method))?,
    };
    let plan = match known {
        Some(plan) if plan.getattr(intern!(py, "version"))?.extract::<u64>()? == version => plan,
        _ => limiter.invoke_method("_plan", (request,))?,
    };
    let state = StateEntry::of(limiter, request)?.set_plan(&plan)?;
    if is_set(&plan, intern!(py, "has_early_work"))? && is_set(limiter, intern!(py, "enabled"))? {
        enforce(limiter, &py.None().into_bound(py), request, &method, &state)?;
    }
    Ok(())
}

/// Enforces the limits of a wrapper or a `with` block. It raises if they refuse the request.
#[pyfunction]
pub fn enforce_flask_stack<'py>(
    limiter: &Object<'py>,
    stack: &Object<'py>,
    request: &Object<'py>,
) -> PyResult<()> {
    let (py, entry) = (limiter.py(), StateEntry::of(limiter, request)?);
    let state = match entry.get()? {
        Some(state) => state,
        None if is_set(limiter, intern!(py, "initialized"))? => {
            entry.set_plan(&limiter.invoke_method("_plan", (request,))?)?
        }
        None => return limiter.invoke_method("_warn_unattached", ()).map(drop),
    };
    enforce(limiter, stack, request, &request.getattr(intern!(py, "method"))?, &state)
}

/// Makes any deductions, and adds the header fields.
#[pyfunction]
pub fn after_flask_request<'py>(
    limiter: &Object<'py>,
    request: &Object<'py>,
    response: &Object<'py>,
) -> PyResult<()> {
    let py = limiter.py();
    let Some(state) = StateEntry::of(limiter, request)?.get()? else { return Ok(()) };
    let Some(latest) = state.get().latest(py) else { return Ok(()) };
    if is_set(limiter, intern!(py, "_has_deductions"))? {
        limiter.invoke_method(intern!(py, "_deduct"), (&state, response))?;
    }
    let source = match latest.len() {
        1 => latest.get_item(0)?,
        _ => limiter.invoke_method(intern!(py, "_reported"), (latest,))?,
    };
    // `Headers.set` would cost more than all the rest of the limiter's work.
    let headers = response.getattr(intern!(py, "headers"))?.getattr(intern!(py, "_list"))?;
    add_headers(limiter, &headers, &source)
}

/// If `stack` is `None`, this enforces the limits that run before the view.
fn enforce<'py>(
    limiter: &Object<'py>,
    stack: &Object<'py>,
    request: &Object<'py>,
    method: &Object<'py>,
    state: &Bound<'py, RequestState>,
) -> PyResult<()> {
    let py = limiter.py();
    let (plan, earlier) = (state.get().plan(py), state.get().counted(py));
    let endpoint = &match limiter.getattr(intern!(py, "_request_identifier"))?.is_none() {
        true => plan.getattr(intern!(py, "endpoint"))?,
        false => limiter.invoke_method(intern!(py, "_custom_endpoint"), ())?,
    };
    let count = || {
        if !endpoint.is_truthy()? || is_filtered_out(limiter)? {
            return Ok(None);
        }
        let checks = match plan.getattr(intern!(py, "fixed"))?.cast::<PyDict>()?.get_item(stack)? {
            Some(checks) => checks,
            None => plan.invoke_method(intern!(py, "checks"), (stack,))?,
        };
        if is_set(limiter, intern!(py, "_has_meta"))? {
            limiter
                .invoke_method(intern!(py, "_check_meta"), (state, request, endpoint, &checks))?;
        }
        let stop_at_breach = is_set(limiter, intern!(py, "_fail_on_first_breach"))?;
        let run = Run { stop_at_breach, ..Run::new(limiter, request, method, endpoint) };
        run.all(checks.cast()?, earlier.as_ref()).map(Some)
    };
    let counted = match count() {
        Ok(Some(counted)) if !counted.is_empty() => counted,
        Ok(_) => return Ok(()),
        Err(error) => return swallow(limiter, error),
    };
    let all = joined(earlier.as_ref(), &counted)?.unbind();
    let _replaced = state.get().0.lock().counted.replace(all);
    state.get().set_latest(counted.clone().unbind());
    for result in &counted {
        if result.cast_exact::<CheckResult>()?.get().breached {
            return limiter.invoke_method("_refuse", (plan, request, endpoint, &counted)).map(drop);
        }
    }
    Ok(())
}
