//! Calling a remote store from an event loop, with no second copy of any method.
//!
//! `Errand.attempt` calls an ordinary method. Where that would wait for the network, it leaves its
//! request on the errand and unwinds. Python has a thread run the errands that have gathered, in
//! one round trip, and attempts the method again, which then finds its answer waiting.

use std::cell::Cell;
use std::sync::Arc;

use pyo3::exceptions::PyBaseException;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use super::remote::run_io;
use crate::key::Digest;
use crate::rule::Rule;
use crate::store::remote::Remote;
use crate::store::{Action, Charge, Order, Outcomes, Request, Store, StoreError, leases};

pyo3::create_exception!(sluicegate._native, WouldWait, PyBaseException);

thread_local!(static ATTEMPTING: Cell<Option<Py<Errand>>> = const { Cell::new(None) });

/// A request that owns its parts.
struct Parcel {
    remote: Arc<Remote>,
    store: Store,
    action: Action<'static>,
    orders: Vec<Order>,
    override_text: String,
    charges: Vec<(Vec<Rule>, Digest, u64)>,
}

#[derive(Default)]
#[pyclass(module = "sluicegate._native")]
pub struct Errand {
    parcel: Option<Parcel>,
    answer: Option<Result<Outcomes, StoreError>>,
    may_hold_slots: bool,
}

/// The caller was cancelled, and will never free the slots that it may have been granted.
impl Drop for Errand {
    fn drop(&mut self) {
        if self.may_hold_slots && self.answer.is_some() {
            leases::change_holder();
        }
    }
}

#[pymethods]
impl Errand {
    #[new]
    fn new() -> Self {
        Errand::default()
    }

    /// The method's result, or this errand if it has to be run first.
    #[pyo3(signature = (method, args, kwargs=None))]
    fn attempt<'py>(
        this: Bound<'py, Self>,
        method: &Bound<'py, PyAny>,
        args: Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let outer = ATTEMPTING.replace(Some(this.clone().unbind()));
        let result = method.call(args, kwargs);
        ATTEMPTING.set(outer);
        match result {
            Err(error) if error.is_instance_of::<WouldWait>(this.py()) => Ok(this.into_any()),
            result => result,
        }
    }
}

/// Runs `call` with the errand that is being attempted, if any, hidden from whatever `call` calls.
pub fn with_current<T>(call: impl FnOnce(Option<&Py<Errand>>) -> T) -> T {
    let errand = ATTEMPTING.take();
    let result = call(errand.as_ref());
    ATTEMPTING.set(errand);
    result
}

impl Errand {
    pub fn take_answer(&mut self) -> Option<Result<Outcomes, StoreError>> {
        self.answer.take()
    }

    /// Leaves the request to be run, and returns the error that unwinds to `attempt`.
    pub fn leave(&mut self, remote: &Arc<Remote>, (store, action, charges): Request) -> PyErr {
        self.may_hold_slots = matches!(action, Action::Hold(_));
        let (mut orders, mut override_text) = Default::default();
        let action = match action {
            Action::Take => Action::Take,
            Action::Peek => Action::Peek,
            Action::Reset => Action::Reset,
            Action::Hold(holder) => Action::Hold(holder),
            Action::Each(borrowed) => {
                orders = borrowed.into();
                Action::Each(&[])
            }
            Action::Override(borrowed) => {
                override_text = borrowed.into();
                Action::Override("")
            }
        };
        let charges = charges
            .iter()
            .map(|charge| (charge.rules.to_vec(), charge.key, charge.tokens))
            .collect();
        self.parcel = Some(Parcel {
            remote: remote.clone(),
            store: store.clone(),
            action,
            orders,
            override_text,
            charges,
        });
        WouldWait::new_err(())
    }
}

/// Runs the errands, in one round trip for each store.
#[pyfunction]
pub fn run_errands(py: Python<'_>, errands: Vec<Bound<'_, Errand>>) -> PyResult<()> {
    let mut parcels = Vec::with_capacity(errands.len());
    for errand in &errands {
        parcels.extend(errand.try_borrow_mut()?.parcel.take().map(|parcel| (parcel, errand)));
    }
    parcels.sort_by_key(|(parcel, _)| Arc::as_ptr(&parcel.remote));
    for group in parcels.chunk_by(|one, other| Arc::ptr_eq(&one.0.remote, &other.0.remote)) {
        let charges: Vec<Vec<Charge>> = group.iter().map(|(parcel, _)| parcel.charges()).collect();
        let requests = group
            .iter()
            .zip(&charges)
            .map(|((parcel, _), charges)| (&parcel.store, parcel.action(), &charges[..]));
        let (remote, requests): (_, Vec<Request>) = (&group[0].0.remote, requests.collect());
        let answers = run_io(py, &*remote.server, || Store::apply_together(remote, &requests))?;
        for ((_, errand), answer) in group.iter().zip(answers) {
            errand.try_borrow_mut()?.answer = Some(answer);
        }
    }
    Ok(())
}

impl Parcel {
    fn action(&self) -> Action<'_> {
        match self.action {
            Action::Each(_) => Action::Each(&self.orders),
            Action::Override(_) => Action::Override(&self.override_text),
            action => action,
        }
    }

    fn charges(&self) -> Vec<Charge<'_>> {
        self.charges
            .iter()
            .map(|(rules, key, tokens)| Charge { rules, key: *key, tokens: *tokens })
            .collect()
    }
}
