//! What a gate compiles a limit into.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use super::monitor::Monitor;
use super::rate::Rate;
use super::request::HttpOptions;
use crate::admission::{self, Adaptive, Admission, Claim};
use crate::clock::Micros;
use crate::key::Digest;
use crate::metrics::DecisionCounters;
use crate::python::args::{self, whole};
use crate::python::clock::Clocks;
use crate::python::reservation::Returns;
use crate::python::task::{self, Object};
use crate::python::{key, options};
use crate::rule::Rule;
use crate::store::Command;

/// Raises what a request would, for a cost that is known in advance.
#[pyfunction]
pub fn check_cost(cost: &Object) -> PyResult<()> {
    whole("cost", cost).map(drop)
}

#[pyfunction]
pub fn check_on_error(on_error: &Object) -> PyResult<()> {
    options::on_error(on_error).map(drop)
}

/// In microseconds. A request is never held without end.
#[pyfunction]
pub fn read_max_wait(value: &Object) -> PyResult<Micros> {
    args::seconds("max_wait", value).and_then(|_| args::timeout("max_wait", value))
}

/// One limit's place in a store.
#[pyclass(frozen, module = "sluicegate._native")]
pub struct Budget {
    pub budget: Arc<admission::Budget>,
    pub clocks: Clocks,
    pub options: Py<HttpOptions>,
    /// Tells from a response's status code whether its request counts.
    pub count_if: Option<Py<PyAny>>,
    max_wait: Option<Micros>,
    pub was_settled: AtomicBool,
}

impl Budget {
    #[inline]
    pub fn claim(&self, rules: Arc<[Rule]>, key: Digest, tokens: u64) -> Claim {
        let mut claim = Claim::new(self.budget.clone(), rules, key, tokens);
        claim.timeout = self.max_wait;
        claim.waits = !self.budget.is_shadow && (self.max_wait.is_some() || claim.leaks());
        claim.is_refundable = self.count_if.is_some() || self.was_settled.load(Relaxed);
        claim
    }

    fn run<'py>(
        &self,
        key: &Object<'py>,
        rules: Arc<[Rule]>,
        command: Command,
        returns: Returns,
    ) -> PyResult<Object<'py>> {
        let tokens = u64::from(matches!(command, Command::Peek));
        let claim = self.claim(rules, key::client_digest(self.budget.digest, key)?, tokens);
        let (py, admission) = (key.py(), Admission::of_command(claim, command));
        task::finish(returns.start(py, admission, self.clocks.clone_ref(py))?)
    }
}

#[pymethods]
impl Budget {
    /// Usage belongs to `identity`, which is any key. Clients see `name`, and metrics `label`.
    #[new]
    #[pyo3(signature = (monitor, options, identity, *, label, name=None, count_if=None, max_wait=0, shadow=false, adapts=true, on_error=None))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        monitor: &Monitor,
        options: Py<HttpOptions>,
        identity: &Object,
        label: &str,
        name: Option<String>,
        count_if: Option<Py<PyAny>>,
        max_wait: Micros,
        shadow: bool,
        adapts: bool,
        on_error: Option<&Object>,
    ) -> PyResult<Self> {
        let mut store = monitor.store.clone();
        if let Some(on_error) = on_error {
            Arc::make_mut(&mut store).on_error = options::on_error(on_error)?;
        }
        let budget = admission::Budget {
            store,
            digest: monitor.store.backend.limit_digest(&key::key(identity, 0)?),
            name,
            styles: options.get().styles,
            is_shadow: shadow,
            counters: Some(DecisionCounters::new(&monitor.metrics, label, shadow)),
            adaptive: monitor.controller.clone().filter(|_| adapts).map(Adaptive::new),
        };
        Ok(Budget {
            budget: budget.into(),
            clocks: monitor.clocks.clone_ref(identity.py()),
            options,
            count_if,
            max_wait: (max_wait > 0 && !shadow).then_some(max_wait),
            was_settled: false.into(),
        })
    }

    /// What a request of one token would be told. `None` if `rate` is a guess, and the key has no
    /// override.
    fn usage<'py>(&self, key: &Object<'py>, rate: &Rate, is_guess: bool) -> PyResult<Object<'py>> {
        let returns = if is_guess { Returns::DecisionOfOverride } else { Returns::Decision };
        self.run(key, rate.0.clone(), Command::Peek, returns)
    }

    fn reset<'py>(&self, key: &Object<'py>) -> PyResult<Object<'py>> {
        self.run(key, crate::rate::any(), Command::Reset, Returns::Nothing)
    }

    #[pyo3(name = "override")]
    fn override_rate<'py>(&self, key: &Object<'py>, rate: Option<&Rate>) -> PyResult<Object<'py>> {
        let command = Command::Override(rate.map(Rate::__str__).unwrap_or_default());
        self.run(key, crate::rate::any(), command, Returns::Nothing)
    }

    #[getter]
    fn is_remote(&self) -> bool {
        self.budget.store.remote().is_some()
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.count_if)?;
        self.clocks.traverse(&visit)
    }
}
