//! What the transports decide, as `sluicegate._client._native`.

use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};

use super::args::{timeout, whole, wrong_value};
use super::clock::Clocks;
use super::decision::Decision;
use super::limiter::Limiter;
use super::reservation::{exceeded, send};
use super::task::{self, Driver, Object, Polled, Work};
use crate::admission::Machine;
use crate::clock::uptime;
use crate::{outbound, rate};

pub fn module(py: Python<'_>) -> PyResult<Bound<'_, PyModule>> {
    let module = PyModule::new(py, "sluicegate._client._native")?;
    module.add_class::<Policy>()?;
    module.add_class::<OutgoingCall>()?;
    Ok(module)
}

/// What all the calls of one transport share.
#[pyclass(frozen, module = "sluicegate._client._native")]
struct Policy {
    policy: Arc<outbound::Policy>,
    limiter: Py<Limiter>,
    /// What it was made from, for pickling.
    arguments: Py<PyTuple>,
}

#[pymethods]
impl Policy {
    #[new]
    fn new(limiter: &Bound<'_, Limiter>, tries: &Object, deadline: &Object) -> PyResult<Self> {
        let most = match whole("tries", tries)? {
            0 => return Err(wrong_value("tries", "at least 1", tries)),
            most => most,
        };
        let rules = limiter.get().rules.clone();
        Ok(Policy {
            policy: outbound::Policy::new(rules, most, timeout("deadline", deadline)?).into(),
            limiter: limiter.clone().unbind(),
            arguments: (limiter, tries, deadline).into_pyobject(limiter.py())?.unbind(),
        })
    }

    fn __getnewargs__(&self) -> &Py<PyTuple> {
        &self.arguments
    }

    /// Whether a turn holds a slot, which has to be released.
    #[getter]
    fn has_slots(&self) -> bool {
        rate::has_slots(&self.policy.written)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.arguments)?;
        visit.call(&self.limiter)
    }
}

/// One request, through all of its tries.
#[pyclass(module = "sluicegate._client._native")]
struct OutgoingCall {
    call: outbound::OutgoingCall,
    clocks: Clocks,
}

#[pymethods]
impl OutgoingCall {
    #[new]
    fn new(
        policy: &Policy,
        host: &Object,
        method: &str,
        has_idempotency_key: bool,
    ) -> PyResult<Self> {
        let (py, limiter) = (host.py(), policy.limiter.get());
        let (host, clocks) =
            (limiter.digest_of(Some(host))?, limiter.own_store.clocks.clone_ref(py));
        clocks.read(py)?;
        let (policy, request) = (policy.policy.clone(), (method, has_idempotency_key));
        let call = outbound::OutgoingCall::new(policy, limiter.budget(py), host, request, uptime());
        Ok(OutgoingCall { call, clocks })
    }

    /// Waits until the request may go out. Raises if that would be past the deadline.
    fn wait_for_turn(this: Bound<'_, Self>) -> PyResult<Object<'_>> {
        task::start(this.py(), Calling { call: this.unbind(), is_cancelled: false })
    }

    /// Tells the store what the response means.
    fn note_response(
        this: Bound<'_, Self>,
        status: u16,
        fields: Vec<(String, String)>,
    ) -> PyResult<Object<'_>> {
        this.try_borrow()?.clocks.read(this.py())?;
        this.try_borrow_mut()?.call.note_response(status, &fields, uptime());
        OutgoingCall::wait_for_turn(this)
    }

    /// Whether the request may go again.
    fn plan_retry(&mut self, py: Python<'_>) -> PyResult<bool> {
        self.clocks.read(py).map(|()| self.call.plan_retry(uptime()))
    }

    fn release<'py>(&mut self, py: Python<'py>) -> PyResult<Object<'py>> {
        send(py, self.call.release(), &self.clocks)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.clocks.traverse(&visit)
    }
}

struct Calling {
    call: Py<OutgoingCall>,
    is_cancelled: bool,
}

impl Work for Calling {
    fn poll<'py>(
        &mut self,
        py: Python<'py>,
        driver: &mut Driver,
        _: Option<Object<'py>>,
    ) -> PyResult<Polled<Object<'py>>> {
        let OutgoingCall { call, clocks } = &mut *self.call.try_borrow_mut(py)?;
        clocks.read(py)?;
        driver.poll(py, call, clocks)?.then(|may_go| {
            if may_go || self.is_cancelled {
                return py.None().into_bound_py_any(py);
            }
            let (rules, outcomes) = call.refusal();
            Err(exceeded(py, Decision::new(&rules, &outcomes)))
        })
    }

    fn cancel(&mut self, py: Python<'_>) -> PyResult<()> {
        self.is_cancelled = true;
        self.call.try_borrow_mut(py)?.call.cancel();
        Ok(())
    }

    fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.call)
    }
}
