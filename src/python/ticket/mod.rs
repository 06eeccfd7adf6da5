//! The native half of a gate: what one request has been charged, and what to tell its client.

mod charging;
mod telling;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList};
use pyo3::{PyTraverseError, PyVisit, intern};

use super::args::whole;
use super::budget::Budget;
use super::decision::Decision;
use super::errand::WouldWait;
use super::request::Request;
use super::reservation::{send_orders, settle};
use super::upkeep;
use super::waiter::{self, Answer};
use crate::claim::Claim;
use crate::clock::Micros;
use crate::http::problem;
use crate::waiting::Wait;
use crate::waiting::line::Bell;
use charging::Spend;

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
    /// For the spends that are being charged, if they may have to wait their turn.
    wait: Option<Box<Wait>>,
    bell: Bell,
    /// The spend whose controller awaits the response, and since when.
    timed: Option<(usize, Micros)>,
    /// Whether there may be something to `book` when the response ends.
    #[pyo3(get, set)]
    is_open: bool,
    /// The response's status code, once it has started.
    #[pyo3(get)]
    status: Option<u16>,
    /// The headers that a WSGI app gave, kept while the ticket is open.
    #[pyo3(get)]
    headers: Option<Py<PyAny>>,
}

/// How far `charge` had got when it had to wait for the store or for a turn.
#[derive(Default)]
enum Progress {
    #[default]
    Idle,
    Charging,
    /// After a refusal, or after this error.
    Refunding(Option<PyErr>),
}

impl Ticket {
    fn outlet<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        this.try_borrow()?.outlet.as_ref().into_pyobject(this.py()).map_err(Into::into)
    }
}

#[pymethods]
impl Ticket {
    #[new]
    fn new(py: Python<'_>, asgi: bool, outlet: Option<Py<PyAny>>) -> PyResult<Self> {
        upkeep::run_if_due(py)?;
        Ok(Ticket {
            asgi,
            outlet,
            spends: Vec::new(),
            charged: 0,
            progress: Progress::Idle,
            wait: None,
            bell: Bell::default(),
            timed: None,
            is_open: false,
            status: None,
            headers: None,
        })
    }

    #[setter]
    fn set_status(&mut self, py: Python<'_>, status: Option<u16>) -> PyResult<()> {
        self.status = status;
        if let Some((nth, since)) = self.timed.take()
            && let Some(spend) = self.spends.get(nth)
            && let Some(controller) = &spend.budget.get().controller
        {
            spend.store().read_clock(py)?;
            controller.note_response(spend.store().stopwatch() - since, status.unwrap_or(500));
        }
        Ok(())
    }

    /// Charges `terms`, each `(budget, rate, key, cost)` and all on one store.
    ///
    /// Returns whether the request is admitted, or else a pause, after which to `resume`. After a
    /// refusal or an error nothing is left charged, by this call or by an earlier one.
    fn charge<'py>(
        &mut self,
        request: &Bound<'py, PyDict>,
        terms: &Bound<'py, PyList>,
    ) -> PyResult<Answer> {
        if let Progress::Idle = self.progress {
            self.spends.truncate(self.charged);
            self.progress = match self.add(Request { raw: request, asgi: self.asgi }, terms) {
                Ok(()) => Progress::Charging,
                Err(error) => Progress::Refunding(Some(error)),
            };
        }
        self.resume(request.py())
    }

    fn resume(&mut self, py: Python<'_>) -> PyResult<Answer> {
        let cause = match std::mem::take(&mut self.progress) {
            Progress::Refunding(cause) => cause,
            _ => match self.charge_pending(py) {
                Ok(Answer::Final(true)) => return Ok(Answer::Final(true)),
                Ok(Answer::Final(false)) => None,
                Err(error) if !error.is_instance_of::<WouldWait>(py) => Some(error),
                unfinished => {
                    self.progress = Progress::Charging;
                    return unfinished;
                }
            },
        };
        match self.abandon(py) {
            Ok(()) => cause.map_or(Ok(Answer::Final(false)), Err),
            Err(error) => {
                self.progress = Progress::Refunding(cause);
                Err(error)
            }
        }
    }

    /// As `Waiter.listen`.
    fn listen(&mut self, ring: Py<PyAny>, home: usize) {
        self.bell = waiter::bell(ring, home);
        self.wait.iter_mut().for_each(|wait| wait.set_bell(self.bell.clone()));
    }

    /// Stops any waiting, and gives back all that this request has been charged.
    fn abandon(&mut self, py: Python<'_>) -> PyResult<()> {
        self.stop_waiting();
        (self.progress, self.timed) = (Progress::Idle, None);
        self.spends[..self.charged].iter_mut().for_each(|spend| _ = spend.claim.settle(0));
        self.book(py, true)?;
        self.spends.drain(..std::mem::take(&mut self.charged));
        Ok(())
    }

    /// Notes the true cost of what `budget` was charged, for `book` to send.
    fn settle(&mut self, budget: &Budget, actual: &Bound<'_, PyAny>) -> PyResult<()> {
        let mut actual = whole("actual", actual)?;
        budget.note_settlement();
        for spend in self.spends[..self.charged]
            .iter_mut()
            .filter(|spend| spend.budget.get().digest == budget.digest)
        {
            // A budget that was met twice has the whole cost put on its first charge.
            settle(&mut spend.claim, std::mem::take(&mut actual))?;
        }
        Ok(())
    }

    /// Notes a refund for each limit whose `count_if` rejects the status, unless it was settled.
    fn judge(&mut self, py: Python<'_>) -> PyResult<()> {
        self.stop_waiting();
        self.set_status(py, self.status)?;
        for spend in &mut self.spends[..self.charged] {
            if let Some(count_if) = &spend.budget.get().count_if
                && !count_if.bind(py).call1((self.status.unwrap_or(500),))?.is_truthy()?
            {
                _ = spend.claim.settle(0);
            }
        }
        Ok(())
    }

    /// This request's header fields, for a framework that has no WSGI or ASGI around it.
    fn fields<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyList>> {
        Ok(self.with_fields(py, None)?.unwrap_or_else(|| PyList::empty(py)))
    }

    /// Whether there is anything to `book` on leaving.
    #[getter]
    fn is_due(&self) -> bool {
        self.spends[..self.charged].iter().any(|spend| spend.claim.is_due(true))
    }

    /// Sends the settlements that have been noted, and if `leaving` frees the slots too.
    fn book(&mut self, py: Python<'_>, leaving: bool) -> PyResult<()> {
        let charged = &mut self.spends[..self.charged];
        while let Some(first) = charged.iter().find(|spend| spend.claim.is_due(leaving)) {
            // One call can take the claims on one store that have different keys.
            let degraded = |claim: &Claim| claim.outcomes.iter().any(|outcome| outcome.degraded);
            let (store, to_fallback) =
                (first.budget.get().store.clone_ref(py), degraded(&first.claim));
            let mut claims: Vec<&mut Claim> = Vec::new();
            for Spend { budget, claim, .. } in charged.iter_mut() {
                let belongs = budget.get().store.is(&store) && degraded(claim) == to_fallback;
                if belongs
                    && claim.is_due(leaving)
                    && claims.iter().all(|other| other.key != claim.key)
                {
                    claims.push(claim);
                }
            }
            send_orders(py, store.get(), &mut claims, leaving)?;
        }
        self.is_open &= !leaving;
        Ok(())
    }

    #[getter]
    fn decision(&self) -> PyResult<Decision> {
        let (spend, _) = self.refusal()?;
        Ok(Decision::new(spend.claim.rules(), &spend.claim.outcomes))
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
        let body = problem::body(spend.budget.get().options.get().styles, &self.verdicts(), top);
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
        let mut ticket = this.try_borrow_mut()?;
        ticket.set_status(
            this.py(),
            status.extract::<&str>()?.get(..3).and_then(|code| code.parse().ok()),
        )?;
        ticket.headers = ticket.is_open.then(|| headers.clone().unbind());
        let all = ticket.with_fields(this.py(), Some(headers))?;
        drop(ticket);
        let headers = all.as_ref().map_or(headers, Bound::as_any);
        match exc_info {
            Some(exc_info) => start_response.call1((status, headers, exc_info)),
            None => start_response.call1((status, headers)),
        }
    }

    /// Calls an ASGI server's `send`, with the fields added to the message that starts a response.
    /// While the ticket is open, the body goes through the subclass's `send_body`.
    fn send<'py>(
        this: &Bound<'py, Self>,
        message: &Bound<'py, PyDict>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, send) = (this.py(), Ticket::outlet(this)?);
        let kind = message.get_item(intern!(py, "type"))?;
        match kind.as_ref().map_or(Ok(""), |kind| kind.extract::<&str>())? {
            "http.response.start" | "websocket.accept" | "websocket.http.response.start" => {}
            "http.response.body" if this.try_borrow()?.is_open => {
                return this.call_method1(intern!(py, "send_body"), (send, message));
            }
            _ => return send.call1((message,)),
        }
        let status = message.get_item(intern!(py, "status"))?;
        this.try_borrow_mut()?
            .set_status(py, status.map_or(Ok(101), |status| status.extract()).ok())?;
        let name = intern!(py, "headers");
        let headers = message.get_item(name)?.filter(|headers| !headers.is_none());
        let Some(all) = this.try_borrow()?.with_fields(py, headers.as_ref())? else {
            return send.call1((message,));
        };
        // The app may send the same message again, to another client.
        let message = message.copy()?;
        message.set_item(name, all)?;
        send.call1((message,))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.headers)?;
        visit.call(&self.outlet)
    }

    fn __clear__(&mut self) {
        self.outlet = None;
    }
}
