//! What a gate compiles a limit into.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};

use super::args::{self, whole};
use super::decision::Decision;
use super::key;
use super::monitor::Monitor;
use super::rate::Rate;
use super::request::HttpOptions;
use super::store::PyStore;
use crate::claim::Claim;
use crate::clock::Micros;
use crate::key::Digest;
use crate::metrics::DecisionCounters;
use crate::metrics::adaptive::{Controller, WHOLE};
use crate::store::Action;

/// Raises what `Ticket.charge` would, for a cost that is known in advance.
#[pyfunction]
pub fn check_cost(cost: &Bound<'_, PyAny>) -> PyResult<()> {
    whole("cost", cost).map(drop)
}

/// In microseconds. A request is never held without end.
#[pyfunction]
pub fn read_max_wait(value: &Bound<'_, PyAny>) -> PyResult<Micros> {
    args::seconds("max_wait", value).and_then(|_| args::patience("max_wait", value))
}

/// One limit's place in a store.
#[pyclass(frozen, module = "sluicegate._native")]
pub struct Budget {
    pub store: Py<PyStore>,
    pub options: Py<HttpOptions>,
    pub digest: Digest,
    pub name: Option<String>,
    /// Tells from a response's status code whether its request counts.
    pub count_if: Option<Py<PyAny>>,
    max_wait: Option<Micros>,
    /// It counts, but refuses nothing and tells the client nothing.
    pub is_shadow: bool,
    pub counters: DecisionCounters,
    pub controller: Option<Arc<Controller>>,
    was_settled: AtomicBool,
}

impl Budget {
    pub fn claim(&self, rate: &Rate, key: Digest, tokens: u64) -> Claim {
        let scale = self.controller.as_ref().map(|it| it.scale(self.store.get().stopwatch()));
        let rules = match scale {
            Some(scale @ ..WHOLE) => rate.scaled(scale, tokens),
            _ => rate.0.clone(),
        };
        let mut claim = Claim::new(rules, key, tokens);
        claim.patience = self.max_wait;
        claim
    }

    /// Counts a refusal, and now and then logs it. The key is never said.
    pub fn note_refusal(&self, py: Python<'_>, claim: &Claim) -> PyResult<()> {
        let Some((label, count)) = self.counters.refuse() else { return Ok(()) };
        let verb = if self.is_shadow { "would have refused" } else { "refused" };
        let decision = Decision::new(claim.rules(), &claim.outcomes);
        let rule = decision.rule();
        super::log(
            py,
            "info",
            &format!("the limit {label:?} {verb} a request under {rule:?}; {count} so far"),
        )
    }

    /// Whether tokens may come back, so that no refusal should be remembered.
    pub fn is_refundable(&self) -> bool {
        self.count_if.is_some() || self.was_settled.load(Relaxed)
    }

    pub fn note_settlement(&self) {
        self.was_settled.store(true, Relaxed);
    }
}

#[pymethods]
impl Budget {
    /// Usage belongs to `identity`, which is any key. Clients see `name`, and metrics `label`.
    #[new]
    #[pyo3(signature = (monitor, options, identity, *, label, name=None, count_if=None, max_wait=0, shadow=false, adapts=true))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        monitor: &Monitor,
        options: Py<HttpOptions>,
        identity: &Bound<'_, PyAny>,
        label: &str,
        name: Option<String>,
        count_if: Option<Py<PyAny>>,
        max_wait: Micros,
        shadow: bool,
        adapts: bool,
    ) -> PyResult<Self> {
        Ok(Budget {
            store: monitor.store.clone_ref(identity.py()),
            options,
            digest: monitor.store.get().store.backend.limit_digest(&key::key(identity, 0)?),
            name,
            count_if,
            max_wait: (max_wait > 0 && !shadow).then_some(max_wait),
            is_shadow: shadow,
            counters: DecisionCounters::new(&monitor.metrics, label, shadow),
            controller: monitor.controller.clone().filter(|_| adapts),
            was_settled: false.into(),
        })
    }

    /// What a request of one token would be told. `None` if `rate` is a guess, and no override
    /// stands in its place.
    fn usage(
        &self,
        key: &Bound<'_, PyAny>,
        rate: &Rate,
        is_guess: bool,
    ) -> PyResult<Option<Decision>> {
        let (py, key) = (key.py(), key::client_digest(self.digest, key)?);
        let mut claim = self.claim(rate, key, 1);
        let answer = self.store.get().asking(py)(Action::Peek, &[claim.charge()])?;
        claim.note_answer(&answer, &mut answer.iter());
        let is_known = !is_guess || answer.overriding(key).is_some();
        Ok(is_known.then(|| Decision::new(claim.rules(), &claim.outcomes)))
    }

    fn reset(&self, key: &Bound<'_, PyAny>) -> PyResult<()> {
        self.store.get().change(key.py(), Action::Reset, key::client_digest(self.digest, key)?)
    }

    #[pyo3(name = "override")]
    fn override_rate(&self, key: &Bound<'_, PyAny>, rate: Option<&Rate>) -> PyResult<()> {
        let text = rate.map(Rate::__str__).unwrap_or_default();
        self.store.get().change(
            key.py(),
            Action::Override(&text),
            key::client_digest(self.digest, key)?,
        )
    }

    #[getter]
    fn is_remote(&self) -> bool {
        self.store.get().is_remote()
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.count_if)?;
        visit.call(&self.store)
    }
}
