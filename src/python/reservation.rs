//! `Reservation`.

use pyo3::exceptions::{PyException, PyRuntimeError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{PyTraverseError, PyVisit};

use super::args::whole;
use super::decision::Decision;
use super::errand::WouldWait;
use super::store::PyStore;
use crate::claim::Claim;
use crate::store::{Action, Charge, leases};
use crate::waiting::line;

pyo3::create_exception!(
    sluicegate,
    RateLimitExceeded,
    PyException,
    "A reservation did not fit. `decision` says why."
);

/// Tokens that were taken before their true cost is known, and the slots that go with them.
#[pyclass(module = "sluicegate")]
pub struct Reservation {
    store: PyStore,
    claim: Claim,
}

impl Reservation {
    pub fn take(py: Python<'_>, store: &PyStore, mut claim: Claim) -> PyResult<Self> {
        let action = Action::Hold(leases::holder());
        match Claim::take(&mut [&mut claim], &store.store, action, store.asking(py))? {
            true => Ok(Reservation::of(py, store, claim)),
            false => Err(exceeded(py, &claim)),
        }
    }

    /// For a claim that the store has granted.
    pub fn of(py: Python<'_>, store: &PyStore, claim: Claim) -> Self {
        Reservation { store: store.clone_ref(py), claim }
    }

    fn send(&mut self, py: Python<'_>, leaving: bool) -> PyResult<()> {
        send_orders(py, &self.store, &mut [&mut self.claim], leaving)
    }
}

/// The error for a claim that was refused.
pub fn exceeded(py: Python<'_>, claim: &Claim) -> PyErr {
    let decision = Decision::new(claim.rules(), &claim.outcomes);
    let error = RateLimitExceeded::new_err(format!("rate limit exceeded: {}", decision.rule()));
    error.value(py).setattr("decision", decision).err().unwrap_or(error)
}

/// Tells the store what is due on `claims`, in one call.
pub fn send_orders(
    py: Python<'_>,
    store: &PyStore,
    claims: &mut [&mut Claim],
    leaving: bool,
) -> PyResult<()> {
    let result = Claim::send(claims, leaving, |action: Action, charges: &[Charge]| {
        let outcomes = store.asking(py)(action, charges)?;
        charges.iter().for_each(|charge| line::nudge(&store.store, charge.key));
        Ok(outcomes)
    });
    if result.as_ref().is_err_and(|error: &PyErr| !error.is_instance_of::<WouldWait>(py)) {
        claims.iter_mut().for_each(|claim| claim.sent(leaving));
    }
    result
}

pub fn settle(claim: &mut Claim, actual: u64) -> PyResult<()> {
    claim.settle(actual).map_err(|earlier| {
        PyRuntimeError::new_err(format!("this reservation was already settled, at {earlier}"))
    })
}

#[pymethods]
impl Reservation {
    /// Books the true cost: a debt if it is more than was reserved, and else a refund.
    fn settle(&mut self, actual: &Bound<'_, PyAny>) -> PyResult<()> {
        settle(&mut self.claim, whole("actual", actual)?)?;
        self.send(actual.py(), false)
    }

    /// Frees the concurrency slots, as leaving a `with` block does.
    pub fn release(&mut self, py: Python<'_>) -> PyResult<()> {
        self.send(py, true)
    }

    /// How things stood just after the tokens were taken.
    #[getter]
    fn decision(&self) -> Decision {
        Decision::new(self.claim.rules(), &self.claim.outcomes)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&mut self, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.release(_exception.py())
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.store.traverse(visit)
    }
}
