//! What slowapi's `Limiter` does in each request. Plans and refusals are methods of that class.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use pyo3::{PyTraverseError, PyVisit, intern};

use super::check::{CheckResult, Object, Run, joined};
use super::engine::{is_filtered_out, swallow};
use super::headers::add_headers;
use crate::python::invoke::Invoke;

/// Enforces `limits`, and raises if they refuse the request. Otherwise it returns what the headers
/// describe, if anything. `checks` are those of `limits`, or `None` if they vary with the request.
#[pyfunction]
pub fn enforce_slowapi_limits<'py>(
    limiter: &Object<'py>,
    request: &Object<'py>,
    label: &Object<'py>,
    checks: &Object<'py>,
    limits: &Object<'py>,
) -> PyResult<Option<Object<'py>>> {
    let py = limiter.py();
    let scope = request.getattr(intern!(py, "scope"))?;
    let state = match get(&scope, intern!(py, "state"))? {
        Some(state) => state,
        None => scope
            .invoke_method(intern!(py, "setdefault"), (intern!(py, "state"), PyDict::new(py)))?,
    };
    let (state_key, current) =
        (limiter.getattr(intern!(py, "_state_key"))?, intern!(py, "view_rate_limit"));
    let earlier = get(&scope, &state_key)?.map(Bound::cast_into::<PyList>).transpose()?;
    let earlier = earlier.filter(|earlier| !earlier.is_empty());
    if earlier.is_none() {
        state.set_item(current, py.None())?;
    }
    let count = || {
        if is_filtered_out(limiter)? {
            return Ok(None);
        }
        let checks = match checks.is_none() {
            true => &limiter.invoke_method(intern!(py, "_checks_with"), (limits, request))?,
            false => checks,
        };
        let endpoint = match limiter.getattr(intern!(py, "_key_style"))?.eq(intern!(py, "url"))? {
            true => &scope.get_item(intern!(py, "path"))?,
            false => label,
        };
        // A WebSocket's scope has no method.
        let method = get(&scope, intern!(py, "method"))?;
        let method = method.as_ref().unwrap_or(intern!(py, "GET"));
        Run::new(limiter, request, method, endpoint).all(checks.cast()?, earlier.as_ref()).map(Some)
    };
    let counted = match count() {
        Ok(Some(counted)) => counted,
        Ok(None) => return Ok(None),
        Err(error) => return swallow(limiter, error).map(|()| None),
    };
    // The list is always a new one, so the middleware can see that a wrapper ran after it.
    let all = joined(earlier.as_ref(), &counted)?;
    scope.set_item(state_key, &all)?;
    let Some(mut reported) = counted.iter().next_back() else {
        let current_limit = |_| limiter.invoke_method(intern!(py, "_current_limit"), (&scope,));
        return earlier.map(current_limit).transpose();
    };
    if all.len() > 1 && !reported.cast_exact::<CheckResult>()?.get().breached {
        reported = limiter.invoke_method(intern!(py, "_shortest"), (all,))?;
    }
    let result = reported.cast_exact::<CheckResult>()?.get();
    state.set_item(current, (&result.limit, &result.request_args))?;
    if result.breached {
        return Err(PyErr::from_value(limiter.invoke_method("_refusal", (&result.check,))?));
    }
    Ok(Some(reported))
}

/// An ASGI `send` that adds the header fields when the response starts.
#[pyclass(frozen, module = "sluicegate.compat._native")]
pub struct SendWithHeaders {
    limiter: Py<PyAny>,
    scope: Py<PyAny>,
    send: Py<PyAny>,
    source: Py<PyAny>,
    /// The request's results so far. A wrapper that replaces them writes the headers itself.
    counted: Option<Py<PyAny>>,
    /// If the storage may block, this coroutine function adds the fields and sends the message.
    send_later: Option<Py<PyAny>>,
}

#[pymethods]
impl SendWithHeaders {
    #[new]
    fn new(
        limiter: Object<'_>,
        scope: Object<'_>,
        send: Py<PyAny>,
        source: Py<PyAny>,
        send_later: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let counted = results_in(&limiter, &scope)?.map(Bound::unbind);
        let (limiter, scope) = (limiter.unbind(), scope.unbind());
        Ok(SendWithHeaders { limiter, scope, send, source, counted, send_later })
    }

    fn __call__<'py>(&self, message: &Object<'py>) -> PyResult<Object<'py>> {
        let py = message.py();
        let (limiter, send) = (self.limiter.bind(py), self.send.bind(py));
        if !message.get_item(intern!(py, "type"))?.eq(intern!(py, "http.response.start"))?
            || results_in(limiter, self.scope.bind(py))?.as_ref().map(Bound::as_ptr)
                != self.counted.as_ref().map(Py::as_ptr)
        {
            return send.invoke((message,));
        }
        // The message is copied, because the app may send it again to another client.
        let (copy, headers) = (PyDict::new(py), PyList::empty(py));
        copy.update(message.cast()?)?;
        if let Some(own) = copy.get_item(intern!(py, "headers"))?.filter(|own| !own.is_none()) {
            headers.set_slice(0, 0, &own)?;
        }
        copy.set_item(intern!(py, "headers"), &headers)?;
        if let Some(send_later) = &self.send_later {
            return send_later.bind(py).invoke((limiter, &self.source, send, copy));
        }
        add_headers(limiter, &headers, self.source.bind(py))?;
        send.invoke((copy,))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        [&self.limiter, &self.scope, &self.send, &self.source]
            .into_iter()
            .chain(&self.counted)
            .chain(&self.send_later)
            .try_for_each(|object| visit.call(object))
    }
}

fn results_in<'py>(limiter: &Object<'py>, scope: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    get(scope, &limiter.getattr(intern!(limiter.py(), "_state_key"))?)
}

/// Returns `scope.get(key)`. A scope is nearly always a dict, but Starlette takes any mapping.
pub fn get<'py>(scope: &Object<'py>, key: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    match scope.cast_exact::<PyDict>() {
        Ok(scope) => scope.get_item(key),
        Err(_) => Ok(Some(scope.invoke_method("get", (key,))?).filter(|value| !value.is_none())),
    }
}
