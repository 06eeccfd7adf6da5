//! A limiter's admissions, and `Reservation`.

use pyo3::exceptions::{PyException, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit};

use super::args::whole;
use super::clock::Clocks;
use super::decision::Decision;
use super::task::{self, Driver, Object, Polled, Work};
use crate::admission::{Admission, Machine};
use crate::clock::NEVER;

pyo3::create_exception!(
    sluicegate,
    RateLimitExceeded,
    PyException,
    "A reservation did not fit. `decision` says why."
);

pub fn exceeded(py: Python<'_>, decision: Decision) -> PyErr {
    let error = RateLimitExceeded::new_err(format!("rate limit exceeded: {}", decision.rule()));
    error.value(py).setattr("decision", decision).err().unwrap_or(error)
}

pub fn already_settled(earlier: u64) -> PyErr {
    PyRuntimeError::new_err(format!("this reservation was already settled, at {earlier}"))
}

/// What the caller is given when an admission of one claim is done.
#[derive(Clone, Copy, PartialEq)]
pub enum Returns {
    Nothing,
    Bool,
    Decision,
    /// Or `None`, if the key has no override.
    DecisionOfOverride,
    /// A bool, but a cost that can never fit raises.
    Acquired,
    /// The same, but a refusal raises too.
    Entered,
    Reservation,
}

impl Returns {
    /// The result, or a `Task` that has it.
    pub fn start(
        self,
        py: Python<'_>,
        admission: Admission,
        clocks: Clocks,
    ) -> PyResult<Object<'_>> {
        task::start(py, Admitting { admission, clocks, returns: self })
    }
}

/// Sends what `flush` gave, if anything. Returns `None`, or a `Task`.
pub fn send<'py>(
    py: Python<'py>,
    due: Option<Admission>,
    clocks: &Clocks,
) -> PyResult<Object<'py>> {
    match due {
        Some(due) => Returns::Nothing.start(py, due, clocks.clone_ref(py)),
        None => Ok(py.None().into_bound(py)),
    }
}

struct Admitting {
    admission: Admission,
    clocks: Clocks,
    returns: Returns,
}

impl Admitting {
    fn result<'py>(&mut self, py: Python<'py>, is_admitted: bool) -> PyResult<Object<'py>> {
        let Some(claim) = self.admission.claims().first() else {
            return Ok(py.None().into_bound(py));
        };
        let decision = || Decision::new(claim.rules(), &claim.outcomes);
        let never_fits = || claim.outcomes.iter().any(|outcome| outcome.retry_after == NEVER);
        match self.returns {
            Returns::Nothing => Ok(py.None().into_bound(py)),
            Returns::Decision => decision().into_bound_py_any(py),
            Returns::DecisionOfOverride => {
                claim.is_overridden().then(decision).into_bound_py_any(py)
            }
            Returns::Acquired | Returns::Entered if never_fits() => {
                let (cost, decision) = (claim.tokens, decision());
                let why = format!("a cost of {cost} can never fit under {:?}", decision.rule());
                Err(PyValueError::new_err(why))
            }
            Returns::Entered | Returns::Reservation if !is_admitted => {
                Err(exceeded(py, decision()))
            }
            Returns::Bool | Returns::Acquired | Returns::Entered => {
                is_admitted.into_bound_py_any(py)
            }
            Returns::Reservation => {
                let admission = std::mem::take(&mut self.admission);
                Reservation { admission, clocks: self.clocks.clone_ref(py) }.into_bound_py_any(py)
            }
        }
    }
}

impl Work for Admitting {
    fn poll<'py>(
        &mut self,
        py: Python<'py>,
        driver: &mut Driver,
        _: Option<Object<'py>>,
    ) -> PyResult<Polled<Object<'py>>> {
        driver.poll(py, &mut self.admission, &self.clocks)?.then(|fits| self.result(py, fits))
    }

    fn cancel(&mut self, _: Python<'_>) -> PyResult<()> {
        self.returns = Returns::Nothing;
        self.admission.cancel();
        Ok(())
    }

    fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.clocks.traverse(visit)
    }
}

/// Tokens that were taken before their true cost is known, and the slots that go with them.
#[pyclass(module = "sluicegate")]
pub struct Reservation {
    /// It has one claim, which is charged.
    admission: Admission,
    clocks: Clocks,
}

#[pymethods]
impl Reservation {
    /// Books the true cost: a debt if it is more than was reserved, and else a refund.
    fn settle(this: &Bound<'_, Self>, actual: &Bound<'_, PyAny>) -> PyResult<()> {
        let started = this.try_borrow_mut()?._start_settling(actual)?;
        task::finish(started).map(drop)
    }

    /// Frees the concurrency slots, as leaving a `with` block does.
    pub fn release(this: &Bound<'_, Self>) -> PyResult<()> {
        let started = this.try_borrow_mut()?._start_releasing(this.py())?;
        task::finish(started).map(drop)
    }

    fn _start_settling<'py>(&mut self, actual: &Object<'py>) -> PyResult<Object<'py>> {
        let budget = self.admission.claims()[0].budget.clone();
        self.admission.settle(&budget, whole("actual", actual)?).map_err(already_settled)?;
        send(actual.py(), self.admission.flush(false), &self.clocks)
    }

    fn _start_releasing<'py>(&mut self, py: Python<'py>) -> PyResult<Object<'py>> {
        send(py, self.admission.flush(true), &self.clocks)
    }

    /// How things stood just after the tokens were taken.
    #[getter]
    pub fn decision(&self) -> Decision {
        let claim = &self.admission.claims()[0];
        Decision::new(claim.rules(), &claim.outcomes)
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(this: &Bound<'_, Self>, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        Reservation::release(this)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.clocks.traverse(&visit)
    }
}
