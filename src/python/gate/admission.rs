//! What one request has been charged, and what its client is told.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList};
use pyo3::{PyTraverseError, PyVisit, intern};

use super::budget::Budget;
use super::charging::{Charging, Progress};
use super::response;
use super::stage::Stage;
use crate::admission::{Admission, Claim};
use crate::clock::{self, Micros, SECOND};
use crate::http::{Verdict, problem};
use crate::python::args::whole;
use crate::python::clock::Clocks;
use crate::python::decision::Decision;
use crate::python::invoke::Invoke;
use crate::python::reservation::{already_settled, send};
use crate::python::task::{self, Object};

const UPKEEP_EVERY: Micros = SECOND / 4;

static UPKEEP: OnceLock<Py<PyAny>> = OnceLock::new();
static UPKEEP_DUE: AtomicI64 = AtomicI64::new(0);

/// From now on, a request calls `upkeep` a few times a second as it begins. No thread is needed.
#[pyfunction]
pub fn start_upkeep(upkeep: Py<PyAny>) {
    _ = UPKEEP.set(upkeep);
    UPKEEP_DUE.store(0, Relaxed);
}

#[pyclass(subclass, module = "sluicegate._native")]
#[derive(Default)]
pub struct RequestAdmission {
    pub admission: Admission,
    pub clocks: Clocks,
    is_asgi: bool,
    /// The server's `start_response` or `send`.
    respond: Option<Py<PyAny>>,
    /// The limits that it has met which have a `count_if`.
    conditional: Vec<Py<Budget>>,
    failure: Option<Box<Failure>>,
    /// Whether there may be something to do when the response ends.
    #[pyo3(get, set)]
    pub is_open: bool,
    /// The response's status code, once it has started.
    #[pyo3(get)]
    status: Option<u16>,
    /// The headers that a WSGI app gave, kept while it is open.
    #[pyo3(get)]
    headers: Option<Py<PyAny>>,
}

/// A refusal, an error or a cancellation, on the way through some of the request's limits.
struct Failure {
    /// The claims that were refused, and their gate.
    refusal: Option<(Admission, Py<PyAny>)>,
    /// If the view may have caught it, the status which shows that it did not.
    only_with_status: Option<u16>,
}

impl RequestAdmission {
    #[inline]
    pub fn note_stage(&mut self, py: Python<'_>, stage: &Stage) {
        self.clocks.include(py, stage.clocks());
        let budgets = stage.members.iter().map(|member| &member.budget);
        let conditional = budgets.filter(|budget| budget.get().count_if.is_some());
        self.conditional.extend(conditional.map(|budget| budget.clone_ref(py)));
    }

    #[inline]
    pub fn note_admitted(&mut self, admitted: &mut Admission) {
        self.admission.join(admitted);
        self.is_open |= self.admission.is_open() || !self.conditional.is_empty();
    }

    /// If the request ends this way, `finish` refunds all that it was charged before.
    pub fn note_failure(&mut self, py: Python<'_>, stage: &Stage, refused: Option<Admission>) {
        // Of tasks that fail side by side, the app hears of a refusal first.
        if refused.is_some() || self.failure.is_none() {
            let status = if refused.is_some() { 429 } else { 500 };
            let refusal = refused.map(|refused| (refused, stage.gate.clone_ref(py)));
            let only_with_status = stage.is_catchable.then_some(status);
            self.failure = Some(Failure { refusal, only_with_status }.into());
        }
        self.is_open |= !self.admission.claims().is_empty();
    }

    /// The failure, if the response shows that the request has ended in it.
    fn final_failure(&self) -> Option<&Failure> {
        let is_final = |status| status == self.status.unwrap_or(500);
        self.failure.as_deref().filter(|failure| failure.only_with_status.is_none_or(is_final))
    }

    /// What the header fields are about.
    #[inline]
    fn shown(&self) -> &Admission {
        let refusal = self.final_failure().and_then(|failure| failure.refusal.as_ref());
        refusal.map_or(&self.admission, |(refused, _)| refused)
    }

    fn refused(&self) -> PyResult<&(Admission, Py<PyAny>)> {
        self.failure.as_ref().and_then(|failure| failure.refusal.as_ref()).ok_or_else(not_refused)
    }

    fn refusal(&self) -> PyResult<(Verdict<'_>, &Claim)> {
        self.refused()?.0.decisive().ok_or_else(not_refused)
    }

    fn respond<'py>(&self, py: Python<'py>) -> Object<'py> {
        self.respond.as_ref().map_or_else(|| py.None(), |it| it.clone_ref(py)).into_bound(py)
    }
}

fn not_refused() -> PyErr {
    PyRuntimeError::new_err("no limit has refused this request")
}

#[pymethods]
impl RequestAdmission {
    #[new]
    fn new(py: Python<'_>, is_asgi: bool, respond: Option<Py<PyAny>>) -> PyResult<Self> {
        if let Some(upkeep) = UPKEEP.get() {
            let now = clock::uptime();
            let next = |due| (now >= due).then_some(now + UPKEEP_EVERY);
            if UPKEEP_DUE.try_update(Relaxed, Relaxed, next).is_ok() {
                upkeep.bind(py).invoke(())?;
            }
        }
        Ok(RequestAdmission { is_asgi, respond, ..RequestAdmission::default() })
    }

    /// Charges each stage in turn. Returns whether the request is admitted, or a `Task` that says.
    ///
    /// `raw` is the environ or the scope, and `argument` is for the app's functions. After a
    /// refusal, an error or a cancellation, this call has charged nothing.
    fn admit(
        this: Bound<'_, Self>,
        stages: Py<PyList>,
        raw: Py<PyDict>,
        argument: Py<PyAny>,
    ) -> PyResult<Object<'_>> {
        let (py, is_asgi, progress) = (this.py(), this.try_borrow()?.is_asgi, Progress::default());
        task::start(
            py,
            Charging { request: this.unbind(), stages, raw, argument, is_asgi, progress },
        )
    }

    #[setter]
    fn set_status(&mut self, py: Python<'_>, status: Option<u16>) -> PyResult<()> {
        self.status = status;
        if self.is_open {
            self.clocks.read(py)?;
            if self.final_failure().is_some() {
                self.admission.stop_timing();
            }
            self.admission.note_response(status.unwrap_or(500));
        }
        Ok(())
    }

    /// Notes the true cost of what `budget` was charged, for `flush` to send.
    fn note_cost(&mut self, budget: &Budget, actual: &Object) -> PyResult<()> {
        let actual = whole("actual", actual)?;
        budget.was_settled.store(true, Relaxed);
        self.admission.settle(&budget.budget, actual).map_err(already_settled)
    }

    /// Notes the refunds that the response calls for: for everything if the request has failed, and
    /// else for each limit whose `count_if` rejects the status. What was settled stays so.
    fn finish(&mut self, py: Python<'_>) -> PyResult<()> {
        self.set_status(py, self.status)?;
        if self.final_failure().is_some() {
            self.admission.refund_all();
            return Ok(());
        }
        for budget in std::mem::take(&mut self.conditional) {
            let Budget { budget, count_if: Some(count_if), .. } = budget.get() else { continue };
            if self.admission.has_charged(budget)
                && !count_if.bind(py).invoke((self.status.unwrap_or(500),))?.is_truthy()?
            {
                self.admission.refund(budget);
            }
        }
        Ok(())
    }

    /// Sends what has been noted, and frees the slots if `is_leaving`. Returns `None` or a `Task`.
    fn flush<'py>(&mut self, py: Python<'py>, is_leaving: bool) -> PyResult<Object<'py>> {
        self.is_open &= !is_leaving;
        send(py, self.admission.flush(is_leaving), &self.clocks)
    }

    /// The gate whose limit has refused the request.
    #[getter]
    fn refused_by(&self) -> PyResult<&Py<PyAny>> {
        self.refused().map(|(_, gate)| gate)
    }

    /// Notes the status of a refusal that the view may catch, or with `None` that it did not.
    fn expect_status(&mut self, status: Option<u16>) {
        if let Some(failure) = &mut self.failure {
            failure.only_with_status = failure.only_with_status.and(status);
        }
    }

    #[getter]
    fn decision(&self) -> PyResult<Decision> {
        self.refusal().map(|(_, claim)| Decision::new(claim.rules(), &claim.outcomes))
    }

    /// The value of `Retry-After`, if waiting would help.
    #[getter]
    fn retry_after(&self) -> PyResult<Option<u64>> {
        Ok(self.refusal()?.0.retry_after())
    }

    /// Why the request was refused, in a sentence.
    #[getter]
    fn detail(&self) -> PyResult<String> {
        Ok(problem::detail(self.refusal()?.0))
    }

    /// The `application/problem+json` body of the refusal.
    #[getter]
    fn problem<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        Ok(PyBytes::new(py, self.refused()?.0.problem().ok_or_else(not_refused)?.as_bytes()))
    }

    /// Notes the status, and puts the fields in a dict, each as a name and a value under its name
    /// in lower case. Returns whether it is open.
    fn start_in(&mut self, status: u16, headers: &Bound<'_, PyDict>) -> PyResult<bool> {
        self.set_status(headers.py(), Some(status))?;
        response::add_to_dict(self.shown(), headers).map(|()| self.is_open)
    }

    /// Calls a WSGI server's `start_response`, with the fields added.
    #[pyo3(signature = (status, headers, exc_info=None))]
    fn start_response<'py>(
        this: &Bound<'py, Self>,
        status: &Object<'py>,
        headers: &Object<'py>,
        exc_info: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let (py, mut request) = (this.py(), this.try_borrow_mut()?);
        request
            .set_status(py, status.extract::<&str>()?.get(..3).and_then(|it| it.parse().ok()))?;
        request.headers = request.is_open.then(|| headers.clone().unbind());
        let all = response::added_to(py, request.shown(), false, Some(headers))?;
        let (start_response, headers) = (request.respond(py), all.as_ref().unwrap_or(headers));
        drop(request);
        match exc_info {
            Some(exc_info) => start_response.invoke((status, headers, exc_info)),
            None => start_response.invoke((status, headers)),
        }
    }

    /// Calls an ASGI server's `send`, with the fields added to the message that starts a response.
    /// While it is open, the body goes through the subclass's `send_body`.
    fn send<'py>(this: &Bound<'py, Self>, message: &Bound<'py, PyDict>) -> PyResult<Object<'py>> {
        let (py, mut request) = (this.py(), this.try_borrow_mut()?);
        let (send, mut message) = (request.respond(py), message.clone());
        let kind = message.get_item(intern!(py, "type"))?;
        match kind.as_ref().map_or(Ok(""), |kind| kind.extract::<&str>())? {
            "http.response.start" | "websocket.accept" | "websocket.http.response.start" => {
                let status = message.get_item(intern!(py, "status"))?;
                request.set_status(py, status.map_or(Ok(101), |status| status.extract()).ok())?;
                let name = intern!(py, "headers");
                let headers = message.get_item(name)?.filter(|headers| !headers.is_none());
                if let Some(all) = response::added_to(py, request.shown(), true, headers.as_ref())?
                {
                    // The app may send the same message again, to another client.
                    message = message.copy()?;
                    message.set_item(name, all)?;
                }
            }
            "http.response.body" if request.is_open => {
                drop(request);
                return this.invoke_method(intern!(py, "send_body"), (send, message));
            }
            _ => {}
        }
        drop(request);
        send.invoke((message,))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.conditional.iter().try_for_each(|budget| visit.call(budget))?;
        visit.call(&self.headers)?;
        let refusal = self.failure.as_ref().and_then(|failure| failure.refusal.as_ref());
        visit.call(refusal.map(|(_, gate)| gate))?;
        visit.call(&self.respond)?;
        self.clocks.traverse(&visit)
    }

    fn __clear__(&mut self) {
        self.respond = None;
    }
}
