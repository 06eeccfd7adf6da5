//! Counting a web request against its checks, for both Flask-Limiter and slowapi.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyBytes, PyCFunction, PyFloat, PyList, PyString, PyTuple, PyType};
use pyo3::{PyTraverseError, PyVisit, intern};
use smallvec::SmallVec;

use super::counters::{ItemRules, KeyHandle, WindowStats};
use super::engine::{fails_over, is_set};
use super::strategy::Strategy;
use crate::python::args::whole;
use crate::python::invoke::Invoke;

pub type Object<'py> = Bound<'py, PyAny>;
type Identifiers<'py> = SmallVec<Object<'py>, 4>;

/// What each request needs of a `Check`. One object is faster to read than so many attributes.
#[pyclass(frozen, module = "sluicegate.compat._native")]
pub struct CheckOptions {
    limit: Py<PyAny>,
    key_func: Py<PyAny>,
    scope: Option<Py<PyAny>>,
    exempt_when: Option<Py<PyAny>>,
    deduct_when: Option<Py<PyAny>>,
    cost: Py<PyAny>,
    has_methods: bool,
    per_method: bool,
    shared: bool,
}

#[pymethods]
impl CheckOptions {
    #[new]
    fn new(check: &Object<'_>) -> PyResult<Self> {
        Ok(CheckOptions {
            limit: check.getattr("limit")?.unbind(),
            key_func: check.getattr("key_func")?.unbind(),
            scope: check.getattr("scope")?.extract()?,
            exempt_when: check.getattr("exempt_when")?.extract()?,
            deduct_when: check.getattr("deduct_when")?.extract()?,
            cost: check.getattr("cost")?.unbind(),
            has_methods: !check.getattr("methods")?.is_none(),
            per_method: check.getattr("per_method")?.is_truthy()?,
            shared: check.getattr("shared")?.is_truthy()?,
        })
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        [&self.limit, &self.key_func, &self.cost]
            .into_iter()
            .chain([&self.scope, &self.exempt_when, &self.deduct_when].into_iter().flatten())
            .try_for_each(|object| visit.call(object))
    }
}

fn options_of<'py>(check: &Object<'py>) -> PyResult<Bound<'py, CheckOptions>> {
    Ok(check.getattr(intern!(check.py(), "_options"))?.cast_into_exact()?)
}

/// The result of one check for one request.
#[pyclass(frozen, module = "sluicegate.compat._native")]
pub struct CheckResult {
    #[pyo3(get)]
    pub check: Py<PyAny>,
    #[pyo3(get)]
    pub limit: Py<PyAny>,
    #[pyo3(get)]
    pub request_args: Py<PyList>,
    #[pyo3(get)]
    cost: u64,
    #[pyo3(get)]
    pub breached: bool,
    /// The limit's amount, and the window after the hit. Only our own strategies give them.
    pub figures: Option<(u64, WindowStats)>,
}

#[pymethods]
impl CheckResult {
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.check)?;
        visit.call(&self.limit)?;
        visit.call(&self.request_args)
    }
}

/// Tests the meta limits' checks until one refuses. With `spend`, it charges them all instead.
#[pyfunction]
pub fn run_meta_checks<'py>(
    engine: &Object<'py>,
    checks: &Bound<'py, PyList>,
    request: &Object<'py>,
    endpoint: &Object<'py>,
    spend: bool,
) -> PyResult<Bound<'py, PyList>> {
    let method = request.getattr(intern!(request.py(), "method"))?;
    let run = Run::new(engine, request, &method, endpoint);
    Run { stop_at_breach: !spend, spend, is_meta: true, ..run }.all(checks, None)
}

/// Returns the identifiers under which a check counts `key`, for use outside a request.
#[pyfunction]
pub fn identifiers_for<'py>(
    engine: &Object<'py>,
    check: &Object<'py>,
    key: &Object<'py>,
    method: &Object<'py>,
    endpoint: &Object<'py>,
) -> PyResult<Vec<Object<'py>>> {
    let request = &engine.py().None().into_bound(engine.py());
    Ok(Run::new(engine, request, method, endpoint)
        .identifiers(options_of(check)?.get(), key)?
        .into_vec())
}

/// Returns a request's earlier results, followed by its latest.
pub fn joined<'py>(
    earlier: Option<&Bound<'py, PyList>>,
    latest: &Bound<'py, PyList>,
) -> PyResult<Bound<'py, PyList>> {
    earlier.map_or_else(|| Ok(latest.clone()), |earlier| Ok(earlier.add(latest)?.cast_into()?))
}

/// One pass over a list of checks, for one request.
pub struct Run<'a, 'py> {
    pub engine: &'a Object<'py>,
    pub request: &'a Object<'py>,
    pub method: &'a Object<'py>,
    pub endpoint: &'a Object<'py>,
    pub stop_at_breach: bool,
    /// If this is false, the checks are only tested.
    pub spend: bool,
    /// A meta limit's refusal is not logged, and the fallback's limits do not replace it.
    pub is_meta: bool,
}

impl<'a, 'py> Run<'a, 'py> {
    pub fn new(
        engine: &'a Object<'py>,
        request: &'a Object<'py>,
        method: &'a Object<'py>,
        endpoint: &'a Object<'py>,
    ) -> Self {
        Run { engine, request, method, endpoint, stop_at_breach: true, spend: true, is_meta: false }
    }

    /// Charges each check in turn, unless the request was charged for it `earlier`.
    pub fn all(
        &self,
        checks: &Bound<'py, PyList>,
        earlier: Option<&Bound<'py, PyList>>,
    ) -> PyResult<Bound<'py, PyList>> {
        let (py, &Run { engine, request, is_meta, .. }) = (checks.py(), self);
        let (strategy, in_force) = match is_set(engine, intern!(py, "_storage_dead"))? {
            false => (engine.getattr(intern!(py, "_limiter"))?, checks.clone()),
            true => {
                engine.invoke_method("_during_outage", (checks, request, is_meta))?.extract()?
            }
        };
        let results = PyList::empty(py);
        for check in in_force {
            let options = options_of(&check)?;
            let options = options.get();
            if !self.is_covered_by(&check, options)? {
                continue;
            }
            let key = options.key_func.bind(py).invoke((request,))?;
            let (identifiers, cost) = (self.identifiers(options, &key)?, self.cost(options)?);
            if earlier.map_or(Ok(false), |it| is_charged(it, options, &identifiers, cost))? {
                continue;
            }
            let spend = self.spend && options.deduct_when.is_none();
            let result = match run_check(&strategy, check, options, &identifiers, cost, spend) {
                Ok(result) => Bound::new(py, result)?,
                Err(error) if fails_over(engine, &strategy, &error)? => {
                    return self.all(checks, earlier);
                }
                Err(error) => return Err(error),
            };
            results.append(&result)?;
            let CheckResult { limit, breached, .. } = result.get();
            if *breached && !is_meta {
                engine
                    .invoke_method(intern!(py, "_log_breach"), (limit, key, identifiers.last()))?;
            }
            if *breached && self.stop_at_breach {
                break;
            }
        }
        Ok(results)
    }

    fn is_covered_by(&self, check: &Object<'py>, options: &CheckOptions) -> PyResult<bool> {
        let py = check.py();
        if options.has_methods
            && !check.invoke_method(intern!(py, "covers"), (self.method,))?.is_truthy()?
        {
            return Ok(false);
        }
        let Some(exempt_when) = &options.exempt_when else { return Ok(true) };
        Ok(!plain(exempt_when.bind(py).invoke((self.request,))?)?.is_truthy()?)
    }

    fn identifiers(&self, options: &CheckOptions, key: &Object<'py>) -> PyResult<Identifiers<'py>> {
        let (py, scope) = (key.py(), self.scope(options)?);
        let prefix = self.engine.getattr(intern!(py, "_key_prefix"))?;
        if is_missing(key)? {
            // The address is used instead. The empty part keeps it apart from any real key.
            let address = self.engine.invoke_method(intern!(py, "_address"), (self.request,))?;
            return Ok([prefix, intern!(py, "").clone().into_any(), address, scope].into());
        }
        Ok(match prefix.is_truthy()? {
            true => [prefix, key.clone(), scope].into(),
            false => [key.clone(), scope].into(),
        })
    }

    fn scope(&self, options: &CheckOptions) -> PyResult<Object<'py>> {
        let py = self.engine.py();
        let join = |left: &Object<'py>, right: &Object<'py>| {
            intern!(py, "{}:{}").invoke_method(intern!(py, "format"), (left, right))
        };
        let mut scope = self.endpoint.clone();
        if let Some(own) = &options.scope {
            let mut own = own.bind(py).clone();
            if own.is_callable() {
                own = plain(own.invoke((self.request, self.endpoint))?)?;
            }
            if !own.is_none() && !own.eq(intern!(py, ""))? {
                scope = if options.shared { own } else { join(&scope, &own)? };
            }
        }
        if options.per_method { join(&scope, self.method) } else { Ok(scope) }
    }

    fn cost(&self, options: &CheckOptions) -> PyResult<u64> {
        match options.cost.bind(self.engine.py()) {
            cost if cost.is_callable() => whole_cost(&cost.invoke((self.request,))?),
            cost => whole_cost(cost),
        }
    }
}

/// Whether a key function gave `None`, an empty string or empty bytes.
fn is_missing(key: &Object<'_>) -> PyResult<bool> {
    if key.is_exact_instance_of::<PyString>() {
        return key.is_empty();
    }
    let key = plain(key.clone())?;
    Ok(key.is_none() || key.eq("")? || key.eq(PyBytes::new(key.py(), b""))?)
}

/// Returns what a user's callable gave. It raises for a coroutine, which nothing would await.
#[pyfunction]
pub fn plain(result: Object<'_>) -> PyResult<Object<'_>> {
    static COROUTINE: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    if !result.is_exact_instance(COROUTINE.import(result.py(), "types", "CoroutineType")?) {
        return Ok(result);
    }
    result.invoke_method("close", ())?;
    let name = result.getattr("__qualname__")?;
    Err(PyTypeError::new_err(format!("a limit's callable gave the coroutine {name}, not a value")))
}

/// Rounds a cost up. The originals accept fractions, such as a share of the body's length.
#[pyfunction]
pub fn whole_cost(cost: &Object<'_>) -> PyResult<u64> {
    match cost.cast::<PyFloat>().map(|cost| cost.value()) {
        Ok(cost @ 0.0..f64::INFINITY) => Ok(cost.ceil() as u64),
        _ => whole("cost", cost),
    }
}

/// Whether an earlier check of the request made the same charge, and admitted the request.
fn is_charged(
    earlier: &Bound<'_, PyList>,
    options: &CheckOptions,
    identifiers: &[Object<'_>],
    cost: u64,
) -> PyResult<bool> {
    let py = earlier.py();
    for result in earlier {
        let result = result.cast::<CheckResult>()?.get();
        if !result.breached
            && result.cost == cost
            && result.request_args.bind(py).eq(PyList::new(py, identifiers)?)?
            && result.limit.bind(py).eq(&options.limit)?
            && result.check.bind(py).getattr(intern!(py, "deduct_when"))?.eq(&options.deduct_when)?
        {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Hits the check's rule, or only tests it.
fn run_check<'py>(
    strategy: &Object<'py>,
    check: Object<'py>,
    options: &CheckOptions,
    identifiers: &[Object<'py>],
    cost: u64,
    spend: bool,
) -> PyResult<CheckResult> {
    let py = strategy.py();
    let limit = options.limit.bind(py).clone();
    let decide = strategy.getattr(if spend { intern!(py, "hit") } else { intern!(py, "test") })?;
    let direct = match strategy.cast::<Strategy>() {
        // A subclass or a mock may have put something else in the method's place.
        Ok(strategy) if spend && decide.is_exact_instance_of::<PyCFunction>() => {
            let hit = |key: KeyHandle, kind, rules: &ItemRules| key.hit_and_read(kind, rules, cost);
            strategy.get().directly(&limit, identifiers, hit)?
        }
        _ => None,
    };
    let (fits, figures) = match direct {
        Some((fits, amount, window)) => (fits, Some((amount, window))),
        None => {
            let args: Vec<_> = std::iter::once(&limit).chain(identifiers).collect();
            let cost = [("cost", cost)].into_py_dict(py)?;
            (decide.invoke_with(&PyTuple::new(py, args)?, &cost)?.is_truthy()?, None)
        }
    };
    let (check, limit) = (check.unbind(), limit.unbind());
    let request_args = PyList::new(py, identifiers)?.unbind();
    Ok(CheckResult { check, limit, request_args, cost, breached: !fits, figures })
}
