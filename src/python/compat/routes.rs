//! Finding a request's endpoint, which slowapi's middleware must know before Starlette routes the
//! request. `index` is the `RouteIndex` of `slowapi/_endpoints.py`.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};

use super::check::Object;
use super::slowapi::get;
use crate::python::invoke::Invoke;

/// Returns the endpoint that will serve a request, or `None`.
#[pyfunction]
pub fn endpoint_for<'py>(
    index: &Object<'py>,
    scope: &Object<'py>,
) -> PyResult<Option<Object<'py>>> {
    let py = index.py();
    let router = scope.get_item(intern!(py, "app"))?.getattr(intern!(py, "router"))?;
    let mut routes = router.getattr(intern!(py, "routes"))?;
    if routes.ne(index.getattr(intern!(py, "routes"))?)? {
        index.invoke_method("build", (&routes,))?;
    }
    let has_root = get(scope, intern!(py, "root_path"))?.map_or(Ok(false), |it| it.is_truthy())?;
    let path = scope.get_item(intern!(py, "path"))?;
    let path = (!has_root).then_some(&path);
    if let Some(segment) = path.and_then(first_segment) {
        let by_segment = index.getattr(intern!(py, "by_segment"))?;
        routes = match by_segment.cast::<PyDict>()?.get_item(segment)? {
            Some(candidates) => candidates,
            None => index.getattr(intern!(py, "for_any_path"))?,
        };
    }
    let endpoint = search_routes(index, &routes, scope, path)?;
    if endpoint.is_some() || scope.get_item(intern!(py, "method"))?.ne(intern!(py, "HEAD"))? {
        return Ok(endpoint);
    }
    // FastAPI may serve a HEAD request from a GET route.
    let as_get = PyDict::new(py);
    as_get.update(scope.cast()?)?;
    as_get.set_item(intern!(py, "method"), intern!(py, "GET"))?;
    search_routes(index, &routes, &as_get, path)
}

/// Returns the text between a path's first two slashes. A path that ends in a newline has none,
/// because a pattern's `$` also matches before that newline.
fn first_segment<'a>(path: &'a Object<'_>) -> Option<&'a str> {
    let path = path.cast::<PyString>().ok()?.to_str().ok().filter(|path| !path.ends_with('\n'))?;
    path.strip_prefix('/')?.split('/').next()
}

/// Returns the endpoint of the first route that matches. The frameworks' own routes are tried by
/// their pattern and methods, which is quick. Any other goes to `index.ask`, as do all routes if
/// `path` is `None`.
#[pyfunction]
pub fn search_routes<'py>(
    index: &Object<'py>,
    routes: &Object<'py>,
    scope: &Object<'py>,
    path: Option<&Object<'py>>,
) -> PyResult<Option<Object<'py>>> {
    let py = index.py();
    for route in routes.try_iter()? {
        let route = route?;
        if let Some(path) = path
            && is_built_in_route(&route)?
            && let Some(pattern) = attribute(&route, intern!(py, "path_regex"))?
        {
            if pattern.invoke_method(intern!(py, "match"), (path,))?.is_none() {
                continue;
            }
            if let Some(methods) = attribute(&route, intern!(py, "methods"))?
                && methods.contains(scope.get_item(intern!(py, "method"))?)?
            {
                return attribute(&route, intern!(py, "endpoint"));
            }
        }
        let answer = index.invoke_method(intern!(py, "ask"), (route, scope, path))?;
        if let (true, endpoint) = answer.extract()? {
            return Ok(endpoint);
        }
    }
    Ok(None)
}

/// Whether a route's class is Starlette's or FastAPI's own. A subclass may match in other ways.
#[pyfunction]
pub fn is_built_in_route(route: &Object<'_>) -> PyResult<bool> {
    let module = route.get_type().module()?;
    Ok(module == "fastapi.routing" || module == "starlette.routing")
}

/// Returns an attribute, unless it is missing or `None`.
fn attribute<'py>(
    owner: &Object<'py>,
    name: &Bound<'py, PyString>,
) -> PyResult<Option<Object<'py>>> {
    Ok(owner.getattr_opt(name)?.filter(|value| !value.is_none()))
}
