//! The native half of a gate: what one request has been charged, and what to tell its client.

use std::sync::Arc;

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyString};
use pyo3::{PyTraverseError, PyVisit, intern};
use smallvec::SmallVec;

use super::args::{self, whole};
use super::clock::to_seconds;
use super::decision::Decision;
use super::errand::WouldWait;
use super::key::key;
use super::request::{HttpOptions, Request};
use super::response::Fields;
use super::store::PyStore;
use crate::http::{self, Layer, problem};
use crate::key::Digest;
use crate::rate;
use crate::rule::{Kind, Rule};
use crate::store::{Action, Charge, Outcomes};

/// A parsed rate. Two are equal when they decide alike.
#[pyclass(frozen, eq, module = "sluicegate._native")]
pub struct Rate(Arc<[Rule]>);

impl PartialEq for Rate {
    fn eq(&self, other: &Rate) -> bool {
        self.0.len() == other.0.len() && self.0.iter().all(|rule| other.0.contains(rule))
    }
}

#[pymethods]
impl Rate {
    #[new]
    #[pyo3(signature = (rate, algorithm=None))]
    fn new(rate: &Bound<'_, PyAny>, algorithm: Option<&Bound<'_, PyAny>>) -> PyResult<Self> {
        Ok(Rate(args::rules(rate, algorithm)?.into()))
    }

    fn __str__(&self) -> String {
        rate::text(&self.0)
    }

    /// Whether it has a monthly or yearly quota.
    #[getter]
    fn outlasts_deploys(&self) -> bool {
        self.0.iter().any(|rule| rule.kind == Kind::CalendarMonths)
    }
}

/// Raises what `Ticket.charge` would, for a cost that is known in advance.
#[pyfunction]
pub fn check_cost(cost: &Bound<'_, PyAny>) -> PyResult<()> {
    whole("cost", cost).map(drop)
}

/// One limit's place in a store.
#[pyclass(frozen, module = "sluicegate._native")]
pub struct Budget {
    store: Py<PyStore>,
    options: Py<HttpOptions>,
    digest: Digest,
    name: Option<String>,
}

#[pymethods]
impl Budget {
    /// Usage belongs to `identity`, which is any key. Clients see `name`.
    #[new]
    fn new(
        store: Py<PyStore>,
        options: Py<HttpOptions>,
        identity: &Bound<'_, PyAny>,
        name: Option<String>,
    ) -> PyResult<Self> {
        let digest = store.get().store.limit_digest(&key(identity, 0)?);
        Ok(Budget { store, options, digest, name })
    }

    #[getter]
    fn is_remote(&self) -> bool {
        self.store.get().is_remote()
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.store)
    }
}

/// What a request asks of one limit, and what the limit's rules said.
struct Spend {
    budget: Py<Budget>,
    rate: Py<Rate>,
    key: Digest,
    tokens: u64,
    outcomes: Outcomes,
}

impl Spend {
    fn charge(&self) -> Charge<'_> {
        Charge { rules: &self.rate.get().0, key: self.key, tokens: self.tokens }
    }

    fn store(&self) -> &PyStore {
        self.budget.get().store.get()
    }

    fn layers(&self) -> impl Iterator<Item = Layer<'_>> {
        let (name, rules) = (self.budget.get().name.as_deref(), &self.rate.get().0);
        rules.iter().zip(&self.outcomes).map(move |(rule, outcome)| Layer {
            name,
            has_siblings: rules.len() > 1,
            rule,
            outcome,
        })
    }
}

/// One request's account with its limits.
#[pyclass(subclass, module = "sluicegate._native")]
pub struct Ticket {
    asgi: bool,
    /// The server's `start_response` or `send`.
    outlet: Option<Py<PyAny>>,
    spends: Vec<Spend>,
    /// Those from here on have not been charged.
    charged: usize,
    progress: Progress,
}

/// How far `charge` had got when it had to wait for the store, so that it can carry on.
#[derive(Default)]
enum Progress {
    #[default]
    Idle,
    /// With the first spend that is its own.
    Charging(usize),
    /// After a refusal, or after this error.
    Refunding(Option<PyErr>),
}

impl Ticket {
    fn add<'py>(&mut self, request: Request<'_, 'py>, terms: &Bound<'py, PyList>) -> PyResult<()> {
        terms.iter().try_for_each(|term| {
            let (budget, rate, key, cost): (
                Py<Budget>,
                Py<Rate>,
                Bound<'py, PyAny>,
                Bound<'py, PyAny>,
            ) = term.extract()?;
            let key = request.digest(budget.get().digest, &key, budget.get().options.get())?;
            // A budget that a request meets twice, by name, is charged once, at the higher cost.
            let twins = self
                .spends
                .iter()
                .filter(|spend| spend.key == key && spend.rate.get() == rate.get());
            let paid = twins.map(|spend| spend.tokens).reduce(u64::saturating_add);
            let cost = whole("cost", &cost)?;
            if paid.is_none_or(|paid| paid < cost) {
                let tokens = cost - paid.unwrap_or(0);
                self.spends.push(Spend { budget, rate, key, tokens, outcomes: Outcomes::new() });
            }
            Ok(())
        })
    }

    /// Charges the spends from `self.charged` on. They go together unless two share a key.
    fn charge_pending(&mut self, py: Python<'_>) -> PyResult<bool> {
        while self.charged < self.spends.len() {
            let pending = &mut self.spends[self.charged..];
            let repeats = |nth: &usize| {
                pending[..*nth].iter().any(|earlier| earlier.key == pending[*nth].key)
            };
            let together = (1..pending.len()).find(repeats).unwrap_or(pending.len());
            let batch = &mut pending[..together];
            let mut outcomes = Outcomes::new();
            let charges: SmallVec<[Charge; 4]> = batch.iter().map(Spend::charge).collect();
            let fits = batch[0].store().apply(py, true, Action::Take, &charges, &mut outcomes)?;
            drop(charges);
            let mut outcomes = outcomes.into_iter();
            for spend in batch {
                spend.outcomes.extend(outcomes.by_ref().take(spend.rate.get().0.len()));
            }
            if !fits {
                self.spends.truncate(self.charged + together);
                return Ok(false);
            }
            self.charged += together;
        }
        Ok(true)
    }

    fn outlet<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.try_borrow()?.outlet.as_ref().into_pyobject(this.py()).map_err(Into::into)
    }

    fn layers(&self) -> SmallVec<[Layer<'_>; 4]> {
        self.spends.iter().flat_map(Spend::layers).collect()
    }

    /// The limit that speaks for the request. Its gate's header styles and clock are used.
    fn decisive(&self) -> Option<&Spend> {
        let decided = self.spends.iter().filter(|spend| !spend.outcomes.is_empty());
        decided.min_by_key(|spend| spend.outcomes.iter().map(|outcome| outcome.slack()).min())
    }

    fn refusal(&self) -> PyResult<(&Spend, Layer<'_>)> {
        let refusal = self.decisive().zip(http::decisive(&self.layers()));
        refusal.ok_or_else(|| PyRuntimeError::new_err("no limit has seen this request"))
    }

    /// `headers` with this request's fields, if it met any limit.
    fn with_fields<'py>(
        &self,
        py: Python<'py>,
        headers: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Option<Bound<'py, PyList>>> {
        let Some(spend) = self.decisive() else { return Ok(None) };
        let mut fields = Fields::new(py, self.asgi);
        let styles = spend.budget.get().options.get().styles;
        styles.render(&self.layers(), spend.store().store.clock.wall(), |field, value| {
            fields.push(field, value)
        });
        fields.added_to(headers).map(Some)
    }
}

#[pymethods]
impl Ticket {
    #[new]
    fn new(asgi: bool, outlet: Option<Py<PyAny>>) -> Self {
        Ticket { asgi, outlet, spends: Vec::new(), charged: 0, progress: Progress::Idle }
    }

    /// Charges `terms`, each `(budget, rate, key, cost)` and all on one store.
    ///
    /// Returns the seconds for which to hold the request, or `None` if it is refused. After a
    /// refusal or an error nothing is left charged, by this call or by an earlier one.
    fn charge<'py>(
        &mut self,
        request: &Bound<'py, PyDict>,
        terms: &Bound<'py, PyList>,
    ) -> PyResult<Option<f64>> {
        let (py, request) = (request.py(), Request { raw: request, asgi: self.asgi });
        loop {
            self.progress = match std::mem::take(&mut self.progress) {
                Progress::Idle => {
                    self.spends.truncate(self.charged);
                    match self.add(request, terms) {
                        Ok(()) => Progress::Charging(self.charged),
                        Err(error) => Progress::Refunding(Some(error)),
                    }
                }
                Progress::Charging(first) => match self.charge_pending(py) {
                    Ok(true) => {
                        let outcomes =
                            self.spends[first..].iter().flat_map(|spend| &spend.outcomes);
                        return Ok(Some(to_seconds(
                            outcomes.map(|outcome| outcome.delay).max().unwrap_or(0),
                        )));
                    }
                    Ok(false) => Progress::Refunding(None),
                    Err(error) if error.is_instance_of::<WouldWait>(py) => {
                        self.progress = Progress::Charging(first);
                        return Err(error);
                    }
                    Err(error) => Progress::Refunding(Some(error)),
                },
                Progress::Refunding(cause) => match self.refund(py) {
                    Ok(()) => return cause.map_or(Ok(None), Err),
                    Err(error) => {
                        self.progress = Progress::Refunding(cause);
                        return Err(error);
                    }
                },
            };
        }
    }

    /// Gives back all that this request has been charged.
    fn refund(&mut self, py: Python<'_>) -> PyResult<()> {
        while let Some(last) = self.charged.checked_sub(1) {
            let spend = &self.spends[last];
            spend.store().apply(
                py,
                true,
                Action::Refund(&spend.outcomes),
                &[spend.charge()],
                &mut Outcomes::new(),
            )?;
            self.spends.remove(last);
            self.charged = last;
        }
        Ok(())
    }

    #[getter]
    fn decision(&self) -> PyResult<Decision> {
        let (spend, _) = self.refusal()?;
        Ok(Decision::new(&spend.rate.get().0, &spend.outcomes))
    }

    /// The value of `Retry-After`, if waiting would help.
    #[getter]
    fn retry_after(&self) -> PyResult<Option<u64>> {
        Ok(self.refusal()?.1.retry_after())
    }

    /// Why the request was refused, in a sentence.
    #[getter]
    fn detail(&self) -> PyResult<String> {
        Ok(problem::detail(self.refusal()?.1))
    }

    /// The `application/problem+json` body of the refusal.
    #[getter]
    fn problem<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let (spend, top) = self.refusal()?;
        let body = problem::body(spend.budget.get().options.get().styles, &self.layers(), top);
        Ok(PyBytes::new(py, body.as_bytes()))
    }

    /// Calls a WSGI server's `start_response`, with the fields added.
    #[pyo3(signature = (status, headers, exc_info=None))]
    fn start_response<'py>(
        this: &Bound<'py, Self>,
        status: &Bound<'py, PyAny>,
        headers: &Bound<'py, PyAny>,
        exc_info: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let start_response = Ticket::outlet(this)?;
        let all = this.try_borrow()?.with_fields(this.py(), Some(headers))?;
        let headers = all.as_ref().map_or(headers, Bound::as_any);
        match exc_info {
            Some(exc_info) => start_response.call1((status, headers, exc_info)),
            None => start_response.call1((status, headers)),
        }
    }

    /// Calls an ASGI server's `send`, with the fields added to the message that starts a response.
    fn send<'py>(
        this: &Bound<'py, Self>,
        message: &Bound<'py, PyDict>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, send) = (this.py(), Ticket::outlet(this)?);
        if let Some(kind) = message.get_item(intern!(py, "type"))?
            && let "http.response.start" | "websocket.accept" | "websocket.http.response.start" =
                kind.cast::<PyString>()?.to_str()?
        {
            let name = intern!(py, "headers");
            let headers = message.get_item(name)?.filter(|headers| !headers.is_none());
            let all = this.try_borrow()?.with_fields(py, headers.as_ref())?;
            if let Some(all) = all {
                // The app may send the same message again, to another client.
                let message = message.copy()?;
                message.set_item(name, all)?;
                return send.call1((message,));
            }
        }
        send.call1((message,))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.outlet)
    }

    fn __clear__(&mut self) {
        self.outlet = None;
    }
}
